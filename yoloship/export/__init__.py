"""The ONNX writer, the engine builder, and the parity check that every export must pass."""

from typing import TYPE_CHECKING

from yoloship.extras import lazy_names

if TYPE_CHECKING:
    from yoloship.export.api import export
    from yoloship.export.verify.api import parity

__all__ = ["export", "parity"]
__getattr__ = lazy_names(export="yoloship.export.api", parity="yoloship.export.verify.api")
