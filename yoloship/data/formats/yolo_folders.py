"""YOLO text labels that no settings file describes: lists of images, or just folders."""

import os
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path

from yoloship.data.formats.class_lists import Names, merge_class_lists, names_in
from yoloship.data.formats.folder_splits import folder_splits
from yoloship.data.formats.layout import (
    IMAGE_FOLDERS,
    WHOLE,
    children,
    classes_in_use,
    dataset_root,
    files_below,
)
from yoloship.data.formats.listing import Listing, Reader
from yoloship.data.formats.yolo_labels import YoloLabels, label_files, label_folder, read_label_file
from yoloship.runtime.images import IMAGE_SUFFIXES


def open_lists(lists: dict[str, Path], root: Path, images: Path | None, legacy: bool) -> Listing:
    """Lists of images, by split, that no settings file describes."""
    labels = YoloLabels(root, images)
    readers: dict[str, Reader] = {
        split: partial(labels.from_list, file, split) for split, file in lists.items()
    }
    homes = _homes(label_files(root))
    source = _listing(readers, root, homes, _first_names(root, homes), legacy)
    return replace(source, selective=True)


def open_folders(folder: Path, images: Path | None, legacy: bool) -> Listing | None:
    """Images and labels that no file describes; folder names give the splits."""
    twin = None if images else label_folder(folder)
    files = label_files(twin or folder)
    if not any(read_label_file(file, []) for file in files):
        # With every line wrong it is a dataset still, if the files lie where labels do.
        stems = {image.stem for image in files_below(images or folder, IMAGE_SUFFIXES)}
        if not any(file.stem in stems for file in files):
            return None
    if not images and dataset_root(folder) != folder:
        images = next(iter(children(folder.parent, *IMAGE_FOLDERS)), None)
    members = [] if images else files_below(folder, IMAGE_SUFFIXES)
    labels = YoloLabels(folder, images)
    read = labels.from_images if members else labels.from_labels
    homes = _homes(files)
    names = _first_names(folder, homes)
    split_of = folder_splits(members or files, folder, names or (), legacy)
    groups = defaultdict(list)
    for member in members or files:
        groups[split_of[os.path.dirname(member)]].append(member)  # noqa: PTH120
    if members and not legacy and WHOLE in groups and groups.keys() & {"train", "trainval"}:
        # Unlabelled pictures outside the splits, such as a plot, are not backgrounds.
        stems = {file.stem for file in files}
        labelled = {image.parent for image in groups[WHOLE] if image.stem in stems}
        groups[WHOLE] = [image for image in groups[WHOLE] if image.parent in labelled]
    readers: dict[str, Reader] = {
        name: partial(read, each, name) for name, each in groups.items() if each
    }
    return _listing(readers, folder, homes, names, legacy)


def _homes(labels: list[Path]) -> list[Path]:
    return list(map(Path, dict.fromkeys(map(os.path.dirname, labels))))


def _first_names(root: Path, homes: list[Path]) -> Names | None:
    """The first class list near the labels."""
    above = [root.parent]
    if dataset_root(root.parent) != root.parent or root.name.lower() in IMAGE_FOLDERS:
        above.append(root.parent.parent)
    between = [up for home in homes for up in home.parents if up.is_relative_to(root)]
    folders = [root, *homes, *(home.parent for home in homes), *between, *above]
    return next(filter(None, map(names_in, dict.fromkeys(folders))), None)


def _listing(
    readers: dict[str, Reader], root: Path, homes: list[Path], names: Names | None, legacy: bool
) -> Listing:
    """Without names, the classes in use are numbered."""
    if names is None:
        used = (row[1] for read in readers.values() for entry in read([]) for row in entry.rows)
        names = classes_in_use(used, root)
    elif not legacy:
        names, readers = merge_class_lists(readers, homes, root, names)
    return Listing("YOLO", names, readers, root, fractions=True)
