"""Tell from its content whether a file holds labels, and in which format."""

import re
from pathlib import Path
from typing import NamedTuple

from yoloship.data.formats import coco, cvat, labelme, lines
from yoloship.data.formats.layout import opening
from yoloship.data.formats.listing import MAX_LABEL_BYTES, MAX_LIST_BYTES
from yoloship.errors import DataError
from yoloship.files import read_text

LABEL_SUFFIXES = (".json", ".txt", ".xml")
_YOLO_LINE = re.compile(r"(?m)^[ \t]*\d[\d.]*([ \t,;]+[-+\d.e]+){4}")
_IMAGE_NAME = {
    "COCO": r'"file_name"\s*:\s*"([^"]*)"',
    "CVAT": r'<image\s[^>]*?\bname="([^"]*)"',
    "annotation lines": rf"(?im)^(.*?(?:{lines.SUFFIX}))",
}


class LabelKind(NamedTuple):
    format: str
    has_objects: bool = True
    images: list[str] | None = None  # file names; None if it is for the one image of its name


def label_kind(file: Path, read_names_of_images: bool) -> LabelKind | None:
    """None for a file that holds no labels, such as a README or a class list."""
    suffix, text = file.suffix.lower(), opening(file, MAX_LABEL_BYTES)
    if suffix == ".xml" and re.search(r"<annotation[\s>]", text):
        return LabelKind("VOC", "<object" in text)
    if suffix == ".json" and labelme.is_labelme(file):
        return LabelKind("LabelMe", '"points"' in text)
    if suffix == ".txt" and (_YOLO_LINE.search(text) or not text.strip()):
        return LabelKind("YOLO", bool(text.strip()))
    if suffix == ".xml" and cvat.is_cvat(file):
        name = "CVAT"
    elif suffix == ".json" and coco.is_coco(file):
        name = "COCO"
    elif suffix == ".txt" and lines.starts_with_boxes(file):
        name = "annotation lines"
    else:
        return None
    try:
        content = read_text(file, DataError, MAX_LIST_BYTES) if read_names_of_images else ""
    except DataError:
        content = text
    written = re.findall(_IMAGE_NAME[name], content)
    return LabelKind(name, images=[re.split(r"[\\/]", path)[-1] for path in written])
