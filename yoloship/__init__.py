"""Train YOLO detectors, export them with proof of parity, and run them fast."""

from typing import TYPE_CHECKING

from yoloship.errors import YoloshipError
from yoloship.extras import lazy_names

if TYPE_CHECKING:
    from yoloship.media.draw import annotate
    from yoloship.media.stream import Result, stream
    from yoloship.runtime.detections import Detections
    from yoloship.runtime.detector import Detector

__version__ = "0.1.0"
__all__ = ["Detections", "Detector", "Result", "YoloshipError", "annotate", "stream"]

__getattr__ = lazy_names(
    Detections="yoloship.runtime.detections",
    Detector="yoloship.runtime.detector",
    Result="yoloship.media.stream",
    annotate="yoloship.media.draw",
    stream="yoloship.media.stream",
)
