"""Class numbers mean what the nearest class list says. Lists that differ are merged by name."""

import os
from collections.abc import Iterable, Iterator
from functools import cache, partial
from pathlib import Path

from yoloship.artefact.options import read_names
from yoloship.data.faults import Fault, FaultKind
from yoloship.data.formats.layout import children, names_files
from yoloship.data.formats.listing import Entry, Reader, Row
from yoloship.data.formats.yolo import names_in_yaml
from yoloship.errors import DataError

Names = tuple[str, ...]


def names_in(folder: Path) -> Names | None:
    """The classes that a folder's names files list, or else its data.yaml."""
    lists = {read_names(file, DataError): file for file in names_files(folder)}
    if len(lists) > 1:
        first, second, *_ = lists.values()
        raise DataError(f"{first} and {second.name} list different classes.")
    yamls = map(names_in_yaml, children(folder, r"data(set)?\.ya?ml"))
    return next(iter(lists), None) or next(yamls, None)


def merge_class_lists(
    readers: dict[str, Reader], homes: Iterable[Path], root: Path, first: Names
) -> tuple[Names, dict[str, Reader]]:
    """All classes, starting with `first`, and readers that number them so.

    `homes` are the folders with labels. Each takes the nearest list on the way up to `root`.
    """

    @cache
    def nearest(folder: Path) -> Names | None:
        inside = folder != root and folder.is_relative_to(root)
        return names_in(folder) or (nearest(folder.parent) if inside else None)

    lists = {home: nearest(home) for home in homes}
    distinct = dict.fromkeys([first, *filter(None, lists.values())])
    longest = max(distinct, key=len)
    if all(own == longest[: len(own)] for own in distinct):  # a list that grew over time
        return longest, readers
    known = set(first)
    names = (*first, *dict.fromkeys(n for own in distinct for n in own if n not in known))
    index = {name: number for number, name in enumerate(names)}
    numbers = {
        str(home): {number: index[name] for number, name in enumerate(own)}
        for home, own in lists.items()
        if own
    }
    return names, {split: partial(_renumbered, read, numbers) for split, read in readers.items()}


def _renumbered(
    read: Reader, numbers: dict[str, dict[int, int]], faults: list[Fault]
) -> Iterator[Entry]:
    for entry in read(faults):
        own = numbers.get(os.path.dirname(entry.file), {})  # noqa: PTH120
        rows: list[Row] = []
        for row in entry.rows:
            if row[1] in own:
                rows.append((row[0], own[int(row[1])], *row[2:]))
                continue
            cause = f"class {row[1]:g} is not one of its class list's 0 to {len(own) - 1}"
            if not own:
                cause = "the dataset's class lists disagree, and this folder has none. Copy one in"
            faults.append(Fault(FaultKind.WRONG_LABEL, entry.file, int(row[0]), cause))
        entry.rows = rows
        yield entry
