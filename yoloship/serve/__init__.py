"""The HTTP server: plain image posts, the Open Inference Protocol v2, and a page to try it."""

from typing import TYPE_CHECKING

from yoloship.extras import lazy_names

if TYPE_CHECKING:
    from yoloship.serve.server import serve, serving

__all__ = ["serve", "serving"]
__getattr__ = lazy_names(serve="yoloship.serve.server", serving="yoloship.serve.server")
