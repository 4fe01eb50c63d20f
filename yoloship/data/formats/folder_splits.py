"""Decide which folders are splits. `train` is also a vehicle, so a name alone is not enough."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path

from yoloship.data.formats.layout import (
    WHOLE,
    dataset_root,
    folded,
    is_common_name,
    own_words,
    split_in,
)
from yoloship.errors import DataError

_Parts = tuple[str, ...]


def folder_splits(
    files: Iterable[Path], root: Path, classes: Collection[str], legacy: bool = False
) -> dict[str, str]:
    """The split of each folder that holds one of the files, by its `os.path.dirname`."""
    below = {folder: folder[len(str(root)) :] for folder in map(os.path.dirname, files)}
    if legacy or len(below) == 1:
        return {folder: split_in(path) or WHOLE for folder, path in below.items()}
    parts = {folder: Path(path.lstrip(os.sep)).parts for folder, path in below.items()}
    siblings: dict[_Parts, set[str]] = defaultdict(set)
    for path in parts.values():
        for depth, name in enumerate(path):
            siblings[path[:depth]].add(name)
    class_words = set(map(_words, classes))
    levels = {
        (parent, inside): _splits_among(names, class_words, inside)
        for parent, names in siblings.items()
        for inside in (False, True)
    }
    splits = {}
    for folder, path in parts.items():
        split = None
        for depth, name in enumerate(path):
            level = levels[path[:depth], split is not None]
            # `training/{train,val}` divides again; `val/{bus,train}` does not.
            if name in level and (split is None or len(set(level.values())) > 1):
                split = level[name]
        splits[folder] = split or WHOLE
    return splits


def splits_of_files(files: list[Path], root: Path) -> dict[Path, str]:
    """For files that each label many images: the split in their name, or else their folder's."""
    by_folder = folder_splits(files, root, ())
    splits = {file: split_in(file.stem) or by_folder[str(file.parent)] for file in files}
    seen: dict[tuple[Path, str], Path] = {}
    for file, split in splits.items():
        # Side by side, they are as likely two versions as two parts.
        if (other := seen.setdefault((dataset_root(file.parent), split), file)) != file:
            raise DataError(f"{other} and {file} are for the same split. Name one of them.")
    return splits


def _splits_among(names: set[str], class_words: set[_Parts], inside: bool) -> dict[str, str]:
    """Those of some sibling folders that are splits. `inside` a split, it takes more."""
    named = {name: split for name in names if (split := split_in(name))}
    if len(names) > 1 and all(_words(name) in class_words for name in named):
        return {}
    if not inside and len(named) == len(names) and len(set(named.values())) > 1:
        return named
    # `pets_val` is a split beside `pets_train`; `test_tubes` has no such partner.
    partners = defaultdict(set)
    for name, split in named.items():
        partners[own_words(name)].add(split)
    named = {
        name: split
        for name, split in named.items()
        if is_common_name(name) or len(partners[own_words(name)]) > 1
    }
    return {} if set(named.values()) == {"train"} and len(named) < len(names) else named


def _words(name: str) -> _Parts:
    return tuple(re.findall(r"[^\W_]+", folded(name)))
