"""Recognise a dataset's format and open it."""

import os
import re
from dataclasses import replace
from pathlib import Path

from yoloship.data.dataset import Dataset
from yoloship.data.faults import Fault, FaultKind
from yoloship.data.formats import coco, cvat, labelme, lines, voc, yolo, yolo_folders
from yoloship.data.formats.label_kinds import BATCH_FORMATS
from yoloship.data.formats.layout import (
    IMAGE_FOLDERS,
    LABEL_FOLDERS,
    children,
    dataset_root,
    files_below,
    files_by_split,
    split_in,
)
from yoloship.data.formats.listing import MAX_CLASSES, Listing
from yoloship.errors import DataError
from yoloship.files import PathLike
from yoloship.runtime.images import IMAGE_SUFFIXES, find_images

_SPLIT_LIST = r"(.*[_-])?(train|val|valid|validation|test|trainval)\d*\.txt"
_YAML_SUFFIXES = (".yaml", ".yml")
_EXPECTED = (
    "Give a data.yaml, a Darknet .data, a COCO .json, a CVAT .xml, a .txt that lists images, or a "
    "folder with one of those or with VOC, LabelMe or YOLO labels. Unpack an archive first."
)


def open_dataset(
    path: PathLike, images: PathLike | None = None, *, seed: int = 0, legacy: bool = False
) -> Dataset:
    """Open labelled images in any format. Labels are read and checked when a split is asked for.

    `images` is the images' folder, where it lies apart from the labels. `seed` chooses the
    held-out part of data that has no validation split. `legacy` chooses images and classes as
    0.1.0 did, which only a run begun with it needs.
    """
    data, folder = _existing(path), _image_folder(images)
    if not (source := _recognise(data, folder, legacy)):
        raise DataError(f"{data}: found no labels. {_EXPECTED}")
    if (count := len(source.names)) > MAX_CLASSES:
        raise DataError(f"{data}: {count:,} classes is over the limit of {MAX_CLASSES:,}.")
    return Dataset(data, _without_empty_splits(source, data), seed, folder, legacy)


def image_paths(path: PathLike, images: PathLike | None = None) -> list[Path]:
    """The pictures of a dataset (`val` if it has one), of a plain folder, or a single one."""
    data, folder = _existing(path), _image_folder(images)
    if data.is_file() and data.suffix.lower() in IMAGE_SUFFIXES:
        return [data]
    found: list[Path] = []
    if source := _recognise(data, folder):
        # Only pictures are wanted, so faults in the labels do not matter.
        for split in sorted(source.readers, key=lambda name: name != "val"):
            if found := list(dict.fromkeys(entry.image for entry in source.readers[split]([]))):
                break
    if not found and (folder or data.is_dir()):
        found = list(find_images(folder or data))
    if not found:
        raise DataError(f"{data}: found no images. If they lie apart, give --images.")
    return found


def looks_like_dataset(path: PathLike) -> bool:
    """True for what `open_dataset` is meant for, False for a model's file. Reads no labels."""
    data = Path(path).expanduser()
    if data.suffix.lower() in _YAML_SUFFIXES and data.is_file():
        return yolo.is_data_yaml(data)
    if data.suffix.lower() == ".xml" and data.is_file():
        return cvat.is_cvat(data)
    return data.is_dir() or data.suffix.lower() in (".data", ".json", ".txt")


def _without_empty_splits(source: Listing, data: Path) -> Listing:
    """A `val` or `test` with nothing in it, not even a fault, is as good as absent."""
    for name in ("val", "test"):
        if name in source.readers and len(source.readers) > 1:
            faults: list[Fault] = []
            try:
                empty = next(iter(source.readers[name](faults)), None) is None and not faults
            except DataError:  # raised again if the split is used
                continue
            if empty:
                readers = {split: read for split, read in source.readers.items() if split != name}
                note = Fault(FaultKind.UNUSED_FILE, data, None, f"split '{name}' is empty")
                source = replace(source, readers=readers, faults=[*source.faults, note])
    return source


def _existing(path: PathLike) -> Path:
    # Not resolved: labels lie beside a link to the images, not beside its target.
    absolute = Path(os.path.abspath(Path(path).expanduser()))  # noqa: PTH100
    if not absolute.exists():
        raise DataError(f"{path}: no such file or folder.")
    return absolute


def _image_folder(images: PathLike | None) -> Path | None:
    folder = None if images is None else _existing(images)
    if folder and not folder.is_dir():
        raise DataError(f"{images}: --images must be a folder.")
    return folder


def _recognise(data: Path, images: Path | None, legacy: bool = False) -> Listing | None:
    if data.is_dir():
        return _recognise_folder(_unwrapped(data), images, legacy)
    suffix = data.suffix.lower()
    if suffix in _YAML_SUFFIXES:
        return yolo.open_yaml(data, images)
    if suffix == ".data":
        return yolo.open_darknet(data, images)
    if suffix == ".json":
        return coco.open_coco([data], dataset_root(data.parent), images, legacy)
    if suffix == ".xml" and cvat.is_cvat(data):
        return cvat.open_cvat([data], dataset_root(data.parent), images)
    if suffix == ".txt" and lines.names_images(data):
        return _open_lists([data, *_companions(data)], images, legacy)
    return None


def _unwrapped(folder: Path) -> Path:
    """Unpacking `pets.zip` often gives `pets/pets`."""
    match children(folder, "(?!__macosx$).*"):
        case [only] if only.is_dir() and not only.is_symlink() and not split_in(only.name):
            if only.name.lower() not in (*IMAGE_FOLDERS, *LABEL_FOLDERS):
                return _unwrapped(only)
    return folder


def _recognise_folder(folder: Path, images: Path | None, legacy: bool) -> Listing | None:
    """A file that describes the dataset comes before a guess from the files present."""
    yamls = list(filter(yolo.is_data_yaml, children(folder, r".*\.ya?ml")))
    usual = [file for file in yamls if file.stem.lower() == "data"]
    if described := usual or yamls or children(folder, r".*\.data"):
        if len(described) > 1:
            choices = " or ".join(file.name for file in described)
            raise DataError(f"{folder}: holds several datasets. Name one: {choices}.")
        return _recognise(described[0], images)
    if files := coco.find_coco_files(folder):
        if not legacy and (more := coco.find_other_batches(folder, files)):
            return coco.open_batches([*files, *more], dataset_root(folder), images)
        return coco.open_coco(files, dataset_root(folder), images, legacy)
    lists = list(filter(lines.names_images, children(folder, _SPLIT_LIST)))
    if any(map(lines.holds_boxes, lists)):
        return _open_lists(lists, images, legacy)
    if source := voc.open_voc(folder, images, legacy):
        return source
    if lists:
        return _open_lists(lists, images, legacy)
    return (
        yolo_folders.open_folders(folder, images, legacy)
        or labelme.open_labelme(folder, images)
        or _open_batches(folder, images)
    )


def _open_batches(folder: Path, images: Path | None) -> Listing | None:
    """Files at any depth that each label many images."""
    for kind in BATCH_FORMATS:
        if files := list(filter(kind.recognise, files_below(folder, [kind.suffix]))):
            return kind.open(files, dataset_root(folder), images)
    return None


def _companions(file: Path) -> list[Path]:
    """`2007_val.txt` and `2007_test.txt` for `2007_train.txt`."""
    if split_in(file.stem) != "train":
        return []
    before, _, after = map(re.escape, file.name.lower().rpartition("train"))
    return children(file.parent, f"{before}(val|valid|test){after}")


def _open_lists(files: list[Path], images: Path | None, legacy: bool) -> Listing:
    lists, root = files_by_split(files), files[0].parent
    if any(map(lines.holds_boxes, files)):
        return lines.open_lines(lists, root, images)
    return yolo_folders.open_lists(lists, root, images, legacy)
