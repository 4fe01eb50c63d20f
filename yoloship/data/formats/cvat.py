"""CVAT for images 1.1: one XML file for many images. A shape gives its enclosing box."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element

from yoloship.data.faults import Fault, FaultKind
from yoloship.data.formats.finder import ImageFinder, finder_near
from yoloship.data.formats.folder_splits import splits_of_files
from yoloship.data.formats.layout import (
    WHOLE,
    line_of_match,
    opening,
    split_in,
)
from yoloship.data.formats.listing import MAX_LIST_BYTES, Entry, Listing, Reader, Row, stated_size
from yoloship.data.formats.shapes import Box, around_points, around_rotated
from yoloship.data.formats.xml_files import number, parse_xml
from yoloship.errors import DataError

_RECOGNISED_WITHIN = 1 << 16
_WITH_AREA = ("box", "ellipse", "mask", "polygon")


class _Image(NamedTuple):
    file: Path
    place: int
    element: Element
    finder: ImageFinder


def is_cvat(file: Path) -> bool:
    text = opening(file, _RECOGNISED_WITHIN)
    return bool(re.search(r"<annotations[\s>]", text) and re.search(r"<meta>|<image\s", text))


def open_cvat(files: list[Path], root: Path, images: Path | None) -> Listing:
    names: dict[str, None] = {}
    splits: dict[str, list[_Image]] = defaultdict(list)
    for file, split in splits_of_files(files, root).items():
        top = parse_xml(file, MAX_LIST_BYTES)
        if isinstance(top, Fault):
            raise DataError(f"{top}.")
        if top.find("track") is not None:
            raise DataError(f"{file}: holds a video's tracks. Export it as 'CVAT for images'.")
        # A label with a parent is a joint of a skeleton.
        labels = [e for e in top.iterfind("meta/*/labels/label") if e.find("parent") is None]
        used = {e.get("label", "") for e in top.iterfind("image/*") if e.tag in _WITH_AREA}
        listed = [*(label.findtext("name", "") for label in labels), *sorted(used)]
        names |= dict.fromkeys(filter(None, map(str.strip, listed)))
        finder = finder_near(file, root, images)
        for place, element in enumerate(top.iterfind("image")):
            subset = split_in(element.get("subset", "")) or split
            splits[subset].append(_Image(file, place, element, finder))
    readers: dict[str, Reader] = {
        split: partial(_entries, members, tuple(names), split)
        for split, members in (splits or {WHOLE: []}).items()
    }
    return Listing("CVAT", tuple(names), readers, root, locate=_line_of_image)


def _line_of_image(file: Path, place: int) -> tuple[int | None, str]:
    return line_of_match(file, r"(?s)<!--.*?(?:-->|\Z)|(<image[\s>/])", place), ""


def _entries(
    images: list[_Image], names: tuple[str, ...], split: str, faults: list[Fault]
) -> Iterator[Entry]:
    index = {name: number for number, name in enumerate(names)}
    for file, place, element, finder in images:
        rows: list[Row] = []
        for shape in element:
            name = shape.get("label", "").strip()
            if shape.tag not in _WITH_AREA:
                kind, cause = FaultKind.NOT_A_BOX, f"the <{shape.tag}> '{name}' is no object"
            elif not name:
                kind, cause = FaultKind.WRONG_LABEL, f"a <{shape.tag}> needs a label"
            else:
                rows.append((place, index[name], *_box(shape), math.nan, 0, 0))
                continue
            faults.append(Fault(kind, file, _line_of_image(file, place)[0], cause))
        written, subset = element.get("name", ""), element.get("subset", "")
        # A project's export has a folder for each subset, which the names leave out.
        if subset and finder.holds_folder(subset):
            written = f"{subset}/{written}"
        if image := finder.find(written, file, None, faults, split):
            size = stated_size(number(element.get("width")), number(element.get("height")))
            yield Entry(image, file, rows, size)


def _box(shape: Element) -> Box:
    def numbers(*keys: str) -> list[float]:
        return [number(shape.get(key)) for key in keys]

    degrees = number(shape.get("rotation", "0"))
    if shape.tag == "box":
        left, top, right, bottom = numbers("xtl", "ytl", "xbr", "ybr")
        return around_rotated((left, top, right, bottom), degrees)
    if shape.tag == "ellipse":
        x, y, a, b = numbers("cx", "cy", "rx", "ry")
        return around_rotated((x - a, y - b, x + a, y + b), degrees, ellipse=True)
    if shape.tag == "mask":
        left, top, width, height = numbers("left", "top", "width", "height")
        return left, top, left + width, top + height
    points = shape.get("points", "").split(";")
    return around_points([list(map(number, point.split(","))) for point in points])
