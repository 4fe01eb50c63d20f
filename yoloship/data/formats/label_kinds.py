"""Tell from its content whether a file holds labels, and in which format."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from yoloship.data.formats import coco, cvat, labelme, lines
from yoloship.data.formats.layout import opening
from yoloship.data.formats.listing import MAX_LABEL_BYTES, Listing

LABEL_SUFFIXES = (".json", ".txt", ".xml")
_YOLO_LINE = re.compile(r"(?m)^[ \t]*\d[\d.]*([ \t,;]+[-+\d.e]+){4}")


class BatchFormat(NamedTuple):
    """A format in which one file labels many images."""

    format: str
    suffix: str
    recognise: Callable[[Path], bool]
    open: Callable[[list[Path], Path, Path | None], Listing]  # files, root, --images


class ImageLabels(NamedTuple):
    """A file for the one image of its name."""

    format: str
    has_objects: bool


BATCH_FORMATS = (
    BatchFormat("CVAT", ".xml", cvat.is_cvat, cvat.open_cvat),
    BatchFormat("annotation lines", ".txt", lines.starts_with_boxes, lines.open_batches),
    BatchFormat("COCO", ".json", coco.is_coco, coco.open_batches),
)


def label_kind(file: Path) -> ImageLabels | BatchFormat | None:
    """None for a file that holds no labels, such as a README or a class list."""
    suffix, text = file.suffix.lower(), opening(file, MAX_LABEL_BYTES)
    if suffix == ".xml" and re.search(r"<annotation[\s>]", text):
        return ImageLabels("VOC", "<object" in text)
    if suffix == ".json" and labelme.is_labelme(file):
        return ImageLabels("LabelMe", '"points"' in text)
    if suffix == ".txt" and (_YOLO_LINE.search(text) or not text.strip()):
        return ImageLabels("YOLO", bool(text.strip()))
    return next((f for f in BATCH_FORMATS if f.suffix == suffix and f.recognise(file)), None)
