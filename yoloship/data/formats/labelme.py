"""LabelMe: a JSON file an image. Each shape with an area gives its enclosing box."""

import math
import os
from collections import defaultdict
from functools import partial
from pathlib import Path

import msgspec

from yoloship.data.faults import Fault, FaultKind, unreadable
from yoloship.data.formats.annotations import Annotation, classes_of, read_annotations
from yoloship.data.formats.finder import ImageFinder
from yoloship.data.formats.folder_splits import folder_splits
from yoloship.data.formats.layout import dataset_root, files_below, opening
from yoloship.data.formats.listing import Listing, Reader, stated_size
from yoloship.data.formats.shapes import around_points
from yoloship.errors import DataError
from yoloship.files import read_text

MAX_BYTES = 256 << 20  # a file may embed its picture
_RECOGNISED_WITHIN = 1 << 20
_WITHOUT_AREA = ("point", "points", "line", "linestrip")
_NOT_CLASSES = ("__ignore__", "_background_")


class _Shape(msgspec.Struct):
    label: str
    points: list[list[float]]
    shape_type: str | None = None  # old files have only polygons


class _File(msgspec.Struct, rename="camel"):
    shapes: list[_Shape]
    image_path: str | None = None
    image_width: float | None = None
    image_height: float | None = None


def is_labelme(file: Path) -> bool:
    text = opening(file, _RECOGNISED_WITHIN)
    keys = ('"imagepath"', '"imagedata"', '"points"')
    return sum(key in text for key in keys) + ('"shapes"' in text) >= 2


def open_labelme(folder: Path, images: Path | None) -> Listing | None:
    annotations = [_parse(file) for file in files_below(folder, [".json"]) if is_labelme(file)]
    if not annotations:
        return None
    root = dataset_root(folder)
    names = tuple(name for name in classes_of(annotations, folder) if name not in _NOT_CLASSES)
    split_of = folder_splits((each.file for each in annotations), root, names)
    splits = defaultdict(list)
    for each in annotations:
        splits[split_of[os.path.dirname(each.file)]].append(each)  # noqa: PTH120
    finder = ImageFinder(root, images)
    readers: dict[str, Reader] = {
        split: partial(read_annotations, members, names, root, finder, _place_of_shape)
        for split, members in splits.items()
    }
    return Listing("LabelMe", names, readers, root, locate=_place_of_shape)


def _place_of_shape(file: Path, place: int) -> tuple[int | None, str]:
    return None, f"shapes[{place}]: "


def _parse(file: Path) -> Annotation:
    try:
        content = msgspec.json.decode(
            read_text(file, DataError, MAX_BYTES), type=_File, strict=False
        )
    except (DataError, msgspec.DecodeError, RecursionError) as error:
        return Annotation(file, faults=[unreadable(FaultKind.WRONG_LABEL, file, error)])
    size = stated_size(content.image_width, content.image_height)
    annotation = Annotation(file, content.image_path or "", size)
    for place, shape in enumerate(content.shapes):
        name = shape.label.strip()
        if shape.shape_type in _WITHOUT_AREA or name in _NOT_CLASSES:
            cause = f"shapes[{place}]: the {shape.shape_type or 'polygon'} '{name}' is no object"
            annotation.faults.append(Fault(FaultKind.NOT_A_BOX, file, None, cause))
            continue
        box = around_points(shape.points)
        if shape.shape_type == "circle" and list(map(len, shape.points)) == [2, 2]:
            (x, y), radius = shape.points[0], math.dist(*shape.points)  # centre, then rim
            box = x - radius, y - radius, x + radius, y + radius
        annotation.objects.append((place, name, False, *box))
    return annotation
