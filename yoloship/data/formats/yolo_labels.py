"""YOLO text labels: pair each image with its file, and parse the lines."""

import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from yoloship.data.faults import Fault, FaultKind, unreadable
from yoloship.data.formats.finder import Finder, ImageFinder
from yoloship.data.formats.layout import (
    IMAGE_FOLDERS,
    NAMES_FILE,
    children,
    files_below,
    folded,
    numbered_lines,
)
from yoloship.data.formats.listing import (
    MAX_LABEL_BYTES,
    MAX_LABEL_LINES,
    MAX_LIST_BYTES,
    Entry,
    Row,
)
from yoloship.data.formats.shapes import may_be_landmarks
from yoloship.errors import DataError
from yoloship.runtime.images import IMAGE_SUFFIXES

OVERSHOOT = 0.05  # a value this far past 0 or 1 is a loose box; further is another unit
_NOT_A_LABEL = re.compile(rf"{NAMES_FILE}|readme\b.*|(licen[sc]e|source|train|val|valid|test)\.txt")
JUDGED_LINES = 100  # of a folder's long lines, to tell polygons from landmarks
_POSE_ADVICE = "If key points follow the box, give `kpt_shape` in a data.yaml"

_LongLine = tuple[Path, int, list[float]]  # file, line and the values after the class
_Pair = tuple[Path, Path | None]  # an image and its label file


def label_files(folder: Path) -> list[Path]:
    return [file for file in files_below(folder, [".txt"]) if _is_label(file.name)]


def label_folder(image_folder: Path) -> Path | None:
    """The path with its last `images` component turned into `labels`, if that exists."""
    for top in (image_folder, *image_folder.parents):
        if top.name.lower() in IMAGE_FOLDERS:
            twins = [up / image_folder.relative_to(top) for up in children(top.parent, "labels")]
            return next(filter(os.path.isdir, twins), None)
    return None


class YoloLabels:
    """Reads the splits of one dataset. Its labels lie below `root` or beside their images."""

    def __init__(
        self, root: Path, images: Path | None, keypoints: bool = False, polygons: bool = False
    ) -> None:
        self._declared = keypoints or polygons  # what long lines mean
        self._root, self._apart, self._keypoints = root, images is not None, keypoints
        self._images, self._labels = ImageFinder(root, images), Finder(root, [".txt"])

    def from_list(self, file: Path, split: str, faults: list[Fault]) -> Iterator[Entry]:
        """The images that a text file names, one a line."""
        lines = numbered_lines(file, MAX_LIST_BYTES)
        found = (self._images.find(text.strip('"'), file, n, faults, split) for n, text in lines)
        return self._entries(self._pair(list(filter(None, found)), split, faults), faults)

    def from_images(self, images: list[Path], split: str, faults: list[Fault]) -> Iterator[Entry]:
        """All the images of some folders, so that a label file left over has lost its image."""
        return self._entries(self._pair(images, split, faults, complete=True), faults)

    def from_labels(self, labels: list[Path], split: str, faults: list[Fault]) -> Iterator[Entry]:
        """Label files whose images lie apart, perhaps among those of other splits."""
        pairs: list[_Pair] = []
        for label in labels:
            found = self._images.twins(os.path.relpath(label, self._root), split=split)
            if image := self._images.only(found, label.name, label, None, faults):
                pairs.append((image, label))
        for folder, count in Counter(image.parent for image, _ in pairs).items():
            images = [
                file for file in children(folder, ".*") if file.suffix.lower() in IMAGE_SUFFIXES
            ]
            bare = [image for image in images if not self._labels.matches(image.name)]
            # Backgrounds only in a folder that is this split's alone and mostly labelled.
            if len(bare) <= count == len(images) - len(bare):
                pairs += [(image, None) for image in bare]
            else:
                faults += [
                    Fault(FaultKind.UNUSED_FILE, image, None, "no label file") for image in bare
                ]
        return self._entries(pairs, faults)

    def _pair(
        self, images: list[Path], split: str, faults: list[Fault], complete: bool = False
    ) -> list[_Pair]:
        by_folder: dict[str, dict[str, Path]] = {}
        pairs: list[_Pair] = []
        for image in [] if self._apart else images:
            folder, name = os.path.split(image)
            if folder not in by_folder:
                by_folder[folder] = _labels_by_stem(Path(folder))
            stem, labels = name.rpartition(".")[0], by_folder[folder]
            pairs.append((image, labels.get(stem) or labels.get(folded(stem))))
        if not any(label for _, label in pairs):
            return self._pair_by_name(images, split, faults)
        if complete:
            present = {label for labels in by_folder.values() for label in labels.values()}
            for orphan in sorted(present - {label for _, label in pairs}):
                if _is_label(orphan.name):
                    faults.append(
                        Fault(FaultKind.UNUSED_FILE, orphan, None, "no image has this name")
                    )
        return pairs

    def _pair_by_name(self, images: list[Path], split: str, faults: list[Fault]) -> list[_Pair]:
        """For labels in neither of the usual places."""
        pairs: list[_Pair] = []
        owners: dict[Path, Path] = {}
        for image in images:
            found = self._labels.twins(os.path.relpath(image, self._images.root), split=split)
            if len(found) > 1:
                cause = f"its labels could be {found[0]} or {found[1]}"
                faults.append(Fault(FaultKind.WRONG_LABEL, image, None, cause))
            elif found and (owner := owners.setdefault(found[0], image)) != image:
                cause = f"could belong to {owner} or {image}"
                faults.append(Fault(FaultKind.WRONG_LABEL, found[0], None, cause))
            else:
                pairs.append((image, found[0] if found else None))
        return pairs

    def _entries(self, pairs: Iterable[_Pair], faults: list[Fault]) -> Iterator[Entry]:
        by_folder: dict[Path, list[_LongLine]] = defaultdict(list)
        for image, label in pairs:
            if label:
                long: list[_LongLine] = []
                yield Entry(image, label, read_label_file(label, faults, self._keypoints, long))
                if long and not self._declared:
                    judged = by_folder[label.parent]
                    judged += long[: JUDGED_LINES - len(judged)]
            else:
                faults.append(Fault(FaultKind.NO_LABEL_FILE, image, None, "no label file"))
                yield Entry(image, image)
        for judged in by_folder.values():
            if may_be_landmarks([values for *_, values in judged]):
                cause = (
                    "the long lines in this folder could be polygons, or boxes with points. "
                    f"{_POSE_ADVICE}; for polygons, give `task: segment`"
                )
                faults.append(Fault(FaultKind.WRONG_LABEL, *judged[0][:2], cause))


def _is_label(name: str) -> bool:
    return not _NOT_A_LABEL.fullmatch(name.lower())


def _labels_by_stem(image_folder: Path) -> dict[str, Path]:
    """The labels for a folder's images, by stem as written and folded.

    Whatever its name, a file named like an image is that image's: `test.txt` for `test.jpg`.
    """
    folders = filter(None, (image_folder, label_folder(image_folder)))  # the later one wins
    files = [file for folder in folders for file in children(folder, r".*\.txt")]
    labels = {file.name[:-4]: file for file in files}
    return {folded(stem): file for stem, file in labels.items()} | labels


def read_label_file(
    file: Path, faults: list[Fault], keypoints: bool = False, long: list[_LongLine] | None = None
) -> list[Row]:
    """Rows in fractions of the image. Each line is a box or a polygon, whatever the others are.

    The lines that were read as polygons are appended to `long`.
    """
    rows = []
    sixth = None
    try:
        for line, text in numbered_lines(file, MAX_LABEL_BYTES):
            if line > MAX_LABEL_LINES:
                raise DataError(f"{file}: over the limit of {MAX_LABEL_LINES:,} lines.")
            try:
                class_id, *values = _numbers(text)
                if keypoints:
                    del values[4:]
                elif len(values) == 5:
                    _check_sixth_column(values)
                    sixth, values = sixth or line, values[:4]
                rows.append(_row(line, class_id, values))
                if len(values) > 4 and long is not None:
                    long.append((file, line, values))
            except ValueError as error:
                faults.append(Fault(FaultKind.WRONG_LABEL, file, line, f"'{text[:60]}': {error}"))
    except DataError as error:
        faults.append(unreadable(FaultKind.WRONG_LABEL, file, error))
    if sixth:
        faults.append(Fault(FaultKind.SIXTH_COLUMN, file, sixth, "taken for a score or a track id"))
    return rows


def _numbers(text: str) -> list[float]:
    try:
        return list(map(float, text.split()))
    except ValueError:
        return _loosely_written(text)


def _check_sixth_column(values: list[float]) -> None:
    first, last = values[0], values[4]
    if first.is_integer():  # no box has its centre on the image's edge
        raise ValueError("6 values, and the second looks like a track id. Move it to the end")
    if not (0 <= last <= 1 or (last.is_integer() and last >= -1)):
        raise ValueError(
            "6 values, and the last is neither a score nor a track id. "
            "Write a rotated box as its four corners"
        )


def _row(line: int, class_id: float, values: list[float]) -> Row:
    advice = f". {_POSE_ADVICE}" if len(values) > 4 else ""
    if len(values) < 4 or len(values) % 2:
        raise ValueError(
            f"{len(values) + 1} values. Write the class, then centre x, centre y, width and "
            f"height, or a polygon's x y pairs{advice}"
        )
    if min(values) < -OVERSHOOT or max(values) > 1 + OVERSHOOT or math.isnan(sum(values)):
        raise ValueError(f"coordinates must be fractions of the image, 0 to 1, not pixels{advice}")
    if len(values) > 4:
        xs, ys = values[::2], values[1::2]
        return line, class_id, min(xs), min(ys), max(xs), max(ys), math.nan, 0, 0
    x, y, width, height = values
    left, top, right, bottom = x - width / 2, y - height / 2, x + width / 2, y + height / 2
    return line, class_id, left, top, right, bottom, math.nan, 0, 0


def _loosely_written(text: str) -> list[float]:
    """Numbers parted by commas or semicolons, or with decimal commas, before any comment."""
    words = [word.strip(",") for word in text.partition("#")[0].replace(";", " ").split()]
    words = words[0].split(",") if len(words) == 1 else words
    try:
        numbers = [float(word.replace(",", ".")) for word in words if word]
    except ValueError:
        numbers = []
    if not numbers:
        raise ValueError("every value must be a number, the class included")
    return numbers
