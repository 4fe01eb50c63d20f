"""What a format's reader hands over for checking."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path

from yoloship.data.faults import Fault

MAX_LABEL_BYTES = 8 << 20  # one image's labels
MAX_LABEL_LINES = 50_000
MAX_SETTINGS_BYTES = 4 << 20  # a data.yaml or .data
MAX_LIST_BYTES = 2 << 30  # a file that covers a whole split
MAX_CLASSES = 100_000

# place in the file, class, left, top, right, bottom, area (NaN: the box's), crowd, difficult
Row = tuple[float, float, float, float, float, float, float, float, float]
# Turns a row's place into a line number, if there is one, and words that precede the cause.
Locator = Callable[[Path, int], tuple[int | None, str]]


def place_is_line(file: Path, place: int) -> tuple[int | None, str]:
    return place, ""


@dataclass(slots=True)
class Entry:
    """One image and its labels, as written."""

    image: Path
    file: Path  # where the labels are
    rows: list[Row] = field(default_factory=list)
    size: tuple[int, int] | None = None  # the width and height that the labels state
    signature: int = 0  # once the image is measured


def stated_size(width: float | None, height: float | None) -> tuple[int, int] | None:
    """Tools that do not know the size write 0 or nothing."""
    if width and height and 0 < width < math.inf and 0 < height < math.inf:
        return round(width), round(height)
    return None


# Yields a split's entries, and appends what it cannot read to the list.
Reader = Callable[[list[Fault]], Iterable[Entry]]


def joined(parts: Iterable[tuple[str, Reader]]) -> dict[str, Reader]:
    """One reader for each split, from those of its parts."""
    by_split: dict[str, list[Reader]] = {}
    for split, reader in parts:
        by_split.setdefault(split, []).append(reader)

    def read(readers: list[Reader], faults: list[Fault]) -> Iterable[Entry]:
        return chain.from_iterable(reader(faults) for reader in readers)

    return {split: partial(read, readers) for split, readers in by_split.items()}


@dataclass(frozen=True)
class Listing:
    """A dataset whose classes and splits are known and whose labels are yet to be checked."""

    format: str
    names: tuple[str, ...]
    readers: dict[str, Reader]  # by split
    root: Path  # the folder that its files are sought in
    faults: list[Fault] = field(default_factory=list)  # those that belong to no one split
    locate: Locator = place_is_line
    fractions: bool = False  # coordinates are shares of the image's sides, not pixels
    score_as_published: bool = False
    selective: bool = False  # lists or a settings file say which images belong to it
    settings: Path | None = None  # the file that names its classes and splits
