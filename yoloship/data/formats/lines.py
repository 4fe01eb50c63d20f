"""bubbliiiing's annotation lines: an image's path, then `left,top,right,bottom,class` a box."""

import math
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from yoloship.artefact.options import read_names
from yoloship.data.faults import Fault, FaultKind
from yoloship.data.formats.class_lists import merge_class_lists, names_in
from yoloship.data.formats.finder import ImageFinder, finder_near
from yoloship.data.formats.folder_splits import splits_of_files
from yoloship.data.formats.layout import (
    classes_in_use,
    names_files,
    numbered_lines,
    opening,
)
from yoloship.data.formats.listing import MAX_LIST_BYTES, Entry, Listing, Reader, Row, joined
from yoloship.errors import DataError
from yoloship.runtime.images import IMAGE_SUFFIXES

SUFFIX = "|".join(map(re.escape, IMAGE_SUFFIXES))
# The suffix ends the path, which may therefore hold spaces.
_LINE = re.compile(rf'(?i)"?(.*?(?:{SUFFIX}))"?(?:\s+(.*))?')
_BOXES = re.compile(rf'(?:{SUFFIX})"?[ \t]+[-\d.]+(?:[ \t]*,[ \t]*[-\d.]+){{4}}')
_RECOGNISED_WITHIN = 1 << 20  # bytes


def starts_with_boxes(file: Path) -> bool:
    """Like `holds_boxes`, for a file that may be anything."""
    return bool(_BOXES.search(opening(file, _RECOGNISED_WITHIN)))


def names_images(file: Path) -> bool:
    """True for annotation lines and for a plain list of images."""
    return any(_LINE.fullmatch(text) for _, text in numbered_lines(file, MAX_LIST_BYTES))


def holds_boxes(file: Path) -> bool:
    lines = numbered_lines(file, MAX_LIST_BYTES)
    matches = (_LINE.fullmatch(text) for _, text in lines if "," in text)
    return any(match and "," in (match[2] or "") for match in matches)


def open_lines(lists: dict[str, Path], root: Path, images: Path | None) -> Listing:
    finder = ImageFinder(root, images)
    readers: dict[str, Reader] = {
        split: partial(_entries, file, split, finder) for split, file in lists.items()
    }
    return Listing(
        "annotation lines", _names(list(lists.values()), root), readers, root, selective=True
    )


def open_batches(files: list[Path], root: Path, images: Path | None) -> Listing:
    """Files anywhere below `root`, each with its images, and perhaps its classes, beside it."""
    readers = joined(
        (split, partial(_entries, file, split, finder_near(file, root, images)))
        for file, split in splits_of_files(files, root).items()
    )
    homes = [file.parent for file in files]
    first = next(filter(None, map(names_in, homes)), None) or _names(files, root)
    names, readers = merge_class_lists(readers, homes, root, first)
    return Listing("annotation lines", names, readers, root)


def _names(lists: list[Path], root: Path) -> tuple[str, ...]:
    # That tool keeps its users' class lists in one folder with those of VOC and COCO.
    files = names_files(root) or names_files(root / "model_data")
    choices = {read_names(file, DataError): file for file in files}
    if len(choices) == 1:
        return next(iter(choices))
    used = [row[1] for file in lists for *_, rows in _lines(file, []) for row in rows]
    if not choices:
        return classes_in_use(used, root)
    fitting = [names for names in choices if len(names) - 1 == max(used, default=0)]
    if len(fitting) != 1:
        raise DataError(
            f"{root}: the class names could be in any of {', '.join(map(str, choices.values()))}. "
            f"Copy the right file to {root / 'classes.txt'}."
        )
    return fitting[0]


def _entries(file: Path, split: str, finder: ImageFinder, faults: list[Fault]) -> Iterator[Entry]:
    for line, written, rows in _lines(file, faults):
        if image := finder.find(written, file, line, faults, split):
            yield Entry(image, file, rows)


def _lines(file: Path, faults: list[Fault]) -> Iterator[tuple[int, str, list[Row]]]:
    for line, text in numbered_lines(file, MAX_LIST_BYTES):
        if not (match := _LINE.fullmatch(text)):
            cause = f"'{text[:60]}' does not start with an image's path"
            faults.append(Fault(FaultKind.WRONG_LABEL, file, line, cause))
            continue
        rows: list[Row] = []
        for box in ",".join(part.strip() for part in (match[2] or "").split(",")).split():
            try:
                left, top, right, bottom, class_id = map(float, box.split(","))
                rows.append((line, class_id, left, top, right, bottom, math.nan, 0, 0))
            except ValueError:
                cause = f"'{box[:60]}' is not left,top,right,bottom,class"
                faults.append(Fault(FaultKind.WRONG_LABEL, file, line, cause))
        yield line, match[1], rows
