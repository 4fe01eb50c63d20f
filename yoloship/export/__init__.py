"""The ONNX writer, the engine builder, and the parity check that every export must pass."""

from typing import TYPE_CHECKING

from yoloship.extras import lazy_names

if TYPE_CHECKING:
    from yoloship.export.exporter import export
    from yoloship.export.verify import parity

__all__ = ["export", "parity"]
__getattr__ = lazy_names(export="yoloship.export.exporter", parity="yoloship.export.verify")
