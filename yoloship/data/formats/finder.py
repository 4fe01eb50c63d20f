"""Find a dataset's files after it was moved, unzipped elsewhere or written on another system."""

# Strings and os.path throughout: pathlib costs several times as much for each of 100,000 files.
# ruff: noqa: PTH100, PTH110, PTH111, PTH112, PTH113, PTH118, PTH120

import os
import re
from collections import defaultdict
from collections.abc import Collection
from functools import cache, cached_property, lru_cache, partial
from itertools import chain, groupby
from pathlib import Path

from yoloship.data.faults import Fault, FaultKind
from yoloship.data.formats.layout import (
    IMAGE_FOLDERS,
    LABEL_FOLDERS,
    children,
    dataset_root,
    folded,
    own_words,
    split_in,
    walk,
)
from yoloship.runtime.images import IMAGE_SUFFIXES

MAX_TAIL_PARTS = 32
# Folders that hold a dataset's lists or settings, and lie beside its images.
_SETTINGS_FOLDER = re.compile(r"cfgs?|configs?|data|lists?|splits?|imagesets|annotations?|labels")

_File = tuple[Path, str, str]  # folder, its lower-case path below the root, file name
_Place = tuple[str, ...]  # a folder's path without the words that any dataset has


def locate(written: str, *homes: Path, elsewhere: bool = True) -> Path | None:
    """A file or folder that a settings file in `homes[-1]` names.

    It is sought as written, then by ever shorter tails of the path, and last from the folders
    above, where other tools are usually run. The working directory plays no part.
    """
    as_written = os.path.expanduser(written.replace("\\", "/"))
    parts = [part for part in as_written.split("/") if part not in ("", ".", "..")][
        -MAX_TAIL_PARTS:
    ]
    split = split_in("/".join(parts[-2:]))
    # With `cam1` present, a lost `cam1/images` is lost, not moved to `images`.
    present = [any(os.path.isdir(home / part) for home in homes) for part in parts]
    tails = ["/".join(parts[n:]) for n in range(len(parts)) if not (n and present[n - 1])]
    # A lost `valid/images` must not turn into the `images` of every split.
    tails = [tail for tail in tails if not split or split_in(tail) == split]
    # Roboflow writes ../train/images for the folder beside the file.
    roboflow = re.fullmatch(r"\.\./(train|valid|test)/images/?", as_written)
    attempts = [*tails, as_written] if roboflow else [as_written, *tails]
    candidates = [home / attempt for attempt in attempts for home in homes]
    if elsewhere:
        candidates += [
            base / as_written for base in _bases_above(homes[-1], _first_part(as_written))
        ]
    found = chain(
        filter(os.path.exists, candidates),
        (path for tail in tails for home in homes for path in _in_any_case(home, tail)),
    )
    return next((Path(os.path.normpath(path)) for path in found), None)


def _bases_above(home: Path, first: str) -> list[Path]:
    """The folders above `home` from which a path that starts with `first` may be written."""
    if first == "..":
        return [home.parent]
    if not first or os.path.exists(home / first):
        return []
    if first.lower() in IMAGE_FOLDERS or (split_in(first) and not own_words(first)):
        # Every dataset has these, so those above are as likely another's.
        return [home.parent] if _holds_settings(home) else []
    return list(home.parents)


def _first_part(path: str) -> str:
    return path.removeprefix("./").partition("/")[0]


def _holds_settings(folder: Path) -> bool:
    return bool(_SETTINGS_FOLDER.fullmatch(folder.name.lower()))


@lru_cache(maxsize=4096)
def _place(folders: str) -> _Place:
    # The year of `val2017` is no name, but the number of `cameras/2` is.
    names = [(name, own_words(name)) for name in folders.split("/")]
    return tuple(own for name, own in names if own and not (own.isdigit() and split_in(name)))


def _splits_named(folders: str) -> tuple[str, ...]:
    return tuple(split for split, _ in groupby(filter(None, map(split_in, folders.split("/")))))


def _side_by_side(first: str, second: str) -> bool:
    """True for `boxes/a` and `scans/a`: a tree of labels and one of images, freely named."""
    ours, theirs = first.split("/"), second.split("/")
    if len(ours) != len(theirs) or {*ours, *theirs} & {*IMAGE_FOLDERS, *LABEL_FOLDERS}:
        return False
    differing = [pair for pair in zip(ours, theirs, strict=True) if pair[0] != pair[1]]
    return len(differing) == 1 and len({re.sub(r"\d", "", name) for name in differing[0]}) == 2


def _in_any_case(home: Path, tail: str) -> list[Path]:
    found = [home]
    for part in folded(tail).split("/"):
        found = [child for folder in found for child in children(folder, re.escape(part))]
    return found


class Finder:
    """Looks files up by name below a folder, but never in a folder that is another's."""

    def __init__(self, root: Path, suffixes: Collection[str] = IMAGE_SUFFIXES) -> None:
        self.root, self._suffixes = root, tuple(suffixes)
        self._splits: set[str | None] = set()  # those with a folder of their own
        self._places: dict[str, set[_Place]] = defaultdict(set)  # by the suffix of files there
        self._fits = cache(self._folders_fit)

    @cached_property
    def _index(self) -> dict[str, list[_File]]:
        """The files by lower-case `stem` and by `folder/stem`."""
        index = defaultdict(list)
        for folder, files in walk(self.root):
            parent = Path(folder)
            below = folded(parent.relative_to(self.root).as_posix())
            prefix, split = folded(parent.name) + "/", split_in(below)
            self._splits.add(split)
            for suffix in {name[name.rfind(".") :] for name in files}:
                self._places[suffix.lower()].add(_place(below))
            for name in files:
                if (lower := folded(name)).endswith(self._suffixes):
                    stem, file = lower.rpartition(".")[0], (parent, below, name)
                    index[stem].append(file)
                    index[prefix + stem].append(file)
        return index

    def holds_folder(self, name: str) -> bool:
        return name.lower() in self._folder_names

    @cached_property
    def _folder_names(self) -> set[str]:
        return {n for files in self._index.values() for file in files for n in file[1].split("/")}

    def twins(self, path: str, suffix: str = "", split: str | None = None) -> list[Path]:
        """The images for a label file's path, or the labels for an image's.

        `suffix` is that file's, if `path` ends in another.
        """
        return self.matches(path, split, (suffix or path[path.rfind(".") :]).lower())

    def _folders_fit(self, written: str, below: str, twin_suffix: str) -> bool:
        """Whether a file in `below` can be the one meant for the folder `written`."""
        ours, theirs = _splits_named(written), _splits_named(below)
        # `val/train` is not `train/train`. A written path may have more folders above.
        if ours and theirs and (ours if twin_suffix else ours[-len(theirs) :]) != theirs:
            return False
        ours, theirs = _place(written), _place(below)
        if ours == theirs:
            return True
        if twin_suffix and theirs and theirs in self._places[twin_suffix]:
            return False  # that folder has labels, or images, of its own
        held = set[_Place]().union(*(self._places[suffix] for suffix in self._suffixes))
        if own := next((ours[n:] for n in range(len(ours)) if ours[n:] in held), None):
            return theirs == own  # the folder is here, so the file is in it or is lost
        common = min(len(ours), len(theirs))
        if not common or ours[-common:] == theirs[-common:]:
            return True
        # `pets/labels` and `pets/images/indoors`, or `boxes` and `scans`.
        nested = ours[:common] == theirs[:common]
        return bool(twin_suffix) and (nested or _side_by_side(written, below))

    def matches(self, written: str, split: str | None = None, twin_suffix: str = "") -> list[Path]:
        """The files that fit best, whatever their suffix. More than one is an ambiguity."""
        folders, _, name = written.replace("\\", "/").rpartition("/")
        folders, lower = folded(folders), folded(name)
        stem = lower.rpartition(".")[0] if re.search(r"\.[a-z]{3,4}$", lower) else lower
        found: list[_File] = []
        for key in (f"{folders.rpartition('/')[2]}/{stem}", stem):
            files = self._index.get(key, [])
            if found := [file for file in files if self._fits(folders, file[1], twin_suffix)]:
                break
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
        self._bases_above = cache(partial(_bases_above, root))

    def find(
        self, written: str, file: Path, line: int | None, faults: list[Fault], split: str
    ) -> Path | None:
        """The image that `file` names, or None and a fault."""
        direct = written.replace("\\", "/")
        if not self._apart:
            bases = [os.path.dirname(file), str(self.root)]
            if "/" in direct:  # relative to where the other tool ran
                bases += map(str, self._bases_above(_first_part(direct)))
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


def holds_images(folder: Path) -> bool:
    suffixes = tuple(IMAGE_SUFFIXES)
    return any(name.lower().endswith(suffixes) for _, files in walk(folder) for name in files)


def finder_near(file: Path, root: Path, images: Path | None) -> ImageFinder:
    """For one of several label files: it keeps to its folder, or to that one's twin in `images`."""
    twins = [
        twin / file.parent.relative_to(up)
        for up in file.parent.parents
        if dataset_root(up) != up and up.is_relative_to(root)
        for twin in children(up.parent, *IMAGE_FOLDERS)
    ]
    return ImageFinder(
        next(filter(holds_images, [*twins, dataset_root(file.parent)]), root), images
    )
