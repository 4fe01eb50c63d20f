"""YOLO text labels that no settings file describes: lists of images, or just folders."""

from collections import defaultdict
from functools import partial
from pathlib import Path

from yoloship.artefact.options import read_names
from yoloship.data.formats.layout import (
    IMAGE_FOLDERS,
    children,
    classes_in_use,
    dataset_root,
    files_below,
    names_files,
    split_of_file,
)
from yoloship.data.formats.listing import Listing, Reader
from yoloship.data.formats.yolo import names_in_yaml
from yoloship.data.formats.yolo_labels import YoloLabels, label_files, label_folder, read_label_file
from yoloship.errors import DataError
from yoloship.runtime.images import IMAGE_SUFFIXES


def open_lists(lists: dict[str, Path], root: Path, images: Path | None) -> Listing:
    """Lists of images, by split, that no settings file describes."""
    labels = YoloLabels(root, images)
    readers: dict[str, Reader] = {
        split: partial(labels.from_list, file, split) for split, file in lists.items()
    }
    return _unnamed_source(readers, root, label_files(root))


def open_folders(folder: Path, images: Path | None) -> Listing | None:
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
    groups = defaultdict(list)
    for member in members or files:
        groups[split_of_file(member, folder)].append(member)
    readers: dict[str, Reader] = {name: partial(read, each, name) for name, each in groups.items()}
    return _unnamed_source(readers, folder, files)


def _unnamed_source(readers: dict[str, Reader], root: Path, labels: list[Path]) -> Listing:
    """Takes the names from a file near the labels, or else numbers the classes in use."""
    above = [root.parent]
    if dataset_root(root.parent) != root.parent or root.name.lower() in IMAGE_FOLDERS:
        above.append(root.parent.parent)
    homes = dict.fromkeys(label.parent for label in labels)
    for folder in dict.fromkeys([root, *homes, *(home.parent for home in homes), *above]):
        if found := names_files(folder):
            if len({read_names(file, DataError) for file in found}) > 1:
                raise DataError(f"{found[0]} and {found[1].name} list different classes.")
            return Listing("YOLO", read_names(found[0], DataError), readers, fractions=True)
        for file in children(folder, r"data(set)?\.ya?ml"):
            return Listing("YOLO", names_in_yaml(file), readers, fractions=True)
    used = (row[1] for read in readers.values() for entry in read([]) for row in entry.rows)
    return Listing("YOLO", classes_in_use(used, root), readers, fractions=True)
