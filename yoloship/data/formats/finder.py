"""Find a dataset's files after it was moved, unzipped elsewhere or written on another system."""

# Strings and os.path throughout: pathlib costs several times as much for each of 100,000 files.
# ruff: noqa: PTH100, PTH111, PTH113, PTH118, PTH120

import os
import re
from collections import defaultdict
from collections.abc import Collection
from functools import cached_property
from itertools import chain
from pathlib import Path

from yoloship.data.faults import Fault, FaultKind
from yoloship.data.formats.layout import (
    IMAGE_FOLDERS,
    LABEL_FOLDERS,
    children,
    folded,
    split_in,
    walk,
)
from yoloship.runtime.images import IMAGE_SUFFIXES

MAX_TAIL_PARTS = 32

_File = tuple[Path, str, str]  # folder, its lower-case path below the root, file name


def locate(written: str, *homes: Path, elsewhere: bool = True) -> Path | None:
    """A file or folder that a settings file in `homes[-1]` names.

    It is sought as written, then by ever shorter tails of the path, and last from where
    other tools are usually run: the folder above and the working directory.
    """
    as_written = os.path.expanduser(written.replace("\\", "/"))
    parts = [part for part in as_written.split("/") if part not in ("", ".", "..")][
        -MAX_TAIL_PARTS:
    ]
    split = split_in("/".join(parts[-2:]))
    tails = ["/".join(parts[start:]) for start in range(len(parts))]
    # A lost `valid/images` must not turn into the `images` of every split.
    tails = [tail for tail in tails if not split or split_in(tail) == split]
    # Roboflow writes ../train/images for the folder beside the file.
    roboflow = re.fullmatch(r"\.\./(train|valid|test)/images/?", as_written)
    attempts = [*tails, as_written] if roboflow else [as_written, *tails]
    candidates = [home / attempt for attempt in attempts for home in homes]
    if elsewhere:
        candidates += [homes[-1].parent / as_written, Path.cwd() / as_written]
    found = chain(
        filter(os.path.exists, candidates),
        (path for tail in tails for home in homes for path in _in_any_case(home, tail)),
    )
    return next((Path(os.path.normpath(path)) for path in found), None)


def _in_any_case(home: Path, tail: str) -> list[Path]:
    found = [home]
    for part in folded(tail).split("/"):
        found = [child for folder in found for child in children(folder, re.escape(part))]
    return found


class Finder:
    """Looks files up by name below a folder; the folders in a written path break ties."""

    def __init__(self, root: Path, suffixes: Collection[str] = IMAGE_SUFFIXES) -> None:
        self.root, self._suffixes = root, tuple(suffixes)
        self._splits: set[str | None] = set()  # those with a folder of their own

    @cached_property
    def _index(self) -> dict[str, list[_File]]:
        """The files by lower-case `stem` and by `folder/stem`."""
        index = defaultdict(list)
        for folder, files in walk(self.root):
            parent = Path(folder)
            below = folded(parent.relative_to(self.root).as_posix())
            prefix, split = folded(parent.name) + "/", split_in(below)
            self._splits.add(split)
            for name in files:
                if (lower := folded(name)).endswith(self._suffixes):
                    stem, file = lower.rpartition(".")[0], (parent, below, name)
                    index[stem].append(file)
                    index[prefix + stem].append(file)
        return index

    def matches(self, written: str, split: str | None = None) -> list[Path]:
        """The files that fit best, whatever their suffix. More than one is an ambiguity."""
        folders, _, name = written.replace("\\", "/").rpartition("/")
        folders, lower = folded(folders), folded(name)
        stem = lower.rpartition(".")[0] if re.search(r"\.[a-z]{3,4}$", lower) else lower
        found = self._index.get(f"{folders.rpartition('/')[2]}/{stem}") or self._index.get(stem, [])
        named = split_in("/".join(folders.split("/")[-3:]))
        if split := named or (split if split in self._splits else None):
            # Splits often number their files alike, so never borrow a file from another one.
            found = [file for file in found if split_in(file[1]) in (split, None)]
        if len(found) > 1:
            words = set(folders.split("/")) - {*IMAGE_FOLDERS, *LABEL_FOLDERS}
            ranks = [
                (
                    len(words.intersection(below.split("/"))),
                    split_in(below) == split,
                    parent.name.lower() in IMAGE_FOLDERS,  # not VOC's masks
                    file_name == name,
                    file_name.rpartition(".")[0] == name.rpartition(".")[0],
                )
                for parent, below, file_name in found
            ]
            best = max(ranks)
            found = [file for file, rank in zip(found, ranks, strict=True) if rank == best]
        return [parent / file_name for parent, _, file_name in found]


class ImageFinder(Finder):
    """Finds the images that a label or list file names: in `images` if given, else near it."""

    def __init__(self, root: Path, images: Path | None) -> None:
        super().__init__(images or root)
        self._apart = images is not None

    def find(
        self, written: str, file: Path, line: int | None, faults: list[Fault], split: str
    ) -> Path | None:
        """The image that `file` names, or None and a fault."""
        direct = written.replace("\\", "/")
        if not self._apart:
            bases = [os.path.dirname(file), str(self.root)]
            if "/" in direct:  # relative to where the other tool ran
                bases += [os.path.dirname(self.root), os.curdir]
            for base in bases:
                if os.path.isfile(path := os.path.join(base, direct)):
                    return Path(os.path.abspath(path))
        return self.only(self.matches(written, split), written, file, line, faults)

    def only(
        self, found: list[Path], written: str, file: Path, line: int | None, faults: list[Fault]
    ) -> Path | None:
        if len(found) == 1:
            return found[0]
        cause = f"could be {found[0]} or {found[1]}" if found else f"is not below {self.root}"
        faults.append(
            Fault(FaultKind.UNUSABLE_IMAGE, file, line, f"the image for '{written}' {cause}")
        )
        return None
