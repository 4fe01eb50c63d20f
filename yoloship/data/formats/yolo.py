"""Datasets with YOLO text labels: described by a data.yaml, a Darknet .data, or their folders."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import msgspec

from yoloship.data.faults import Fault, Kind
from yoloship.data.formats.finder import locate
from yoloship.data.formats.layout import (
    IMAGE_FOLDERS,
    canonical_split,
    children,
    class_names,
    classes_in_use,
    dataset_root,
    files_below,
    names_files,
    numbered_lines,
    read_names,
    split_of_file,
)
from yoloship.data.formats.source import MAX_SETTINGS_BYTES, Entry, Reader, Source
from yoloship.data.formats.yolo_labels import YoloLabels, label_files, label_folder, read_label_file
from yoloship.errors import DataError
from yoloship.extras import require
from yoloship.files import read_text
from yoloship.runtime.images import IMAGE_SUFFIXES

_SPLITS = ("train", "val", "test")
_YAML_NULLS = ("", "~", "null", "Null", "NULL")


class _DataYaml(msgspec.Struct):
    """Other keys are ignored; above all `download`, which other tools run as a command."""

    path: str = ""
    train: str | list[str] = []
    val: str | list[str] = []
    test: str | list[str] = []
    nc: str | None = None
    names: str | list[str] | dict[int, str] = []
    kpt_shape: list[str] = []  # a pose dataset: keypoints follow each box


def is_data_yaml(file: Path) -> bool:
    """Tells a dataset's YAML from a model's or a recipe's, even if it does not parse."""
    text = read_text(file, DataError, MAX_SETTINGS_BYTES).lower()
    keys = set(re.findall(r"""(?m)(?:^|[{,])[ \t]*["']?(\w+)["']?[ \t]*:""", text))
    return bool(keys & {"train", "val", "valid", "names"}) and not keys & {"backbone", "head"}


def open_yaml(file: Path, images: Path | None) -> Source:
    settings, folder = _read_yaml(file), file.parent
    root = locate(settings.path, folder) if settings.path else None
    homes = (root, folder) if root else (folder,)
    written = {split: getattr(settings, split) for split in _SPLITS}
    if not written["test"] and (folder / "test/images").is_dir():
        written["test"] = "test/images"  # older Roboflow exports do not mention it
    labels = YoloLabels(homes[0], images, bool(settings.kpt_shape))
    readers = _named_readers(written, file, homes, labels, images)
    return Source("YOLO", _yaml_names(settings, file), readers, fractions=True)


def open_darknet(file: Path, images: Path | None) -> Source:
    settings = {}
    for line, text in numbered_lines(file, MAX_SETTINGS_BYTES):
        key, equals, value = text.partition("=")
        if equals:
            settings[canonical_split(key)] = re.split(r"\s#", value)[0].strip()
        elif text[0] != ";":
            raise DataError(f"{file}:{line}: expected 'key = value', not '{text[:60]}'.")
    listed = _names_file(settings["names"], file) if settings.get("names") else None
    names = class_names(listed, settings.get("classes"), file)
    written = {split: settings.get(split, "") for split in _SPLITS}
    labels = YoloLabels(file.parent, images)
    readers = _named_readers(written, file, (file.parent,), labels, images)
    return Source("Darknet", names, readers, fractions=True)


def open_lists(lists: dict[str, Path], root: Path, images: Path | None) -> Source:
    """Lists of images, by split, that no settings file describes."""
    labels = YoloLabels(root, images)
    readers: dict[str, Reader] = {
        split: partial(labels.from_list, file, split) for split, file in lists.items()
    }
    return _unnamed_source(readers, root, label_files(root))


def open_folders(folder: Path, images: Path | None) -> Source | None:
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


def _read_yaml(file: Path) -> _DataYaml:
    yaml = require("yaml")
    try:
        # BaseLoader builds nothing but text, so classes called `no` or `007` keep their names.
        found = yaml.load(read_text(file, DataError, MAX_SETTINGS_BYTES), yaml.BaseLoader)
        if not isinstance(found, dict):
            raise DataError(f"{file}: expected the keys train, val and names.")
        keys = {canonical_split(key): v for key, v in found.items() if v not in _YAML_NULLS}
        return msgspec.convert(keys, _DataYaml, strict=False, str_keys=True)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{file}:{mark.line + 1}" if mark else file
        raise DataError(f"{place}: broken YAML ({getattr(error, 'problem', error)}).") from error
    except msgspec.ValidationError as error:
        raise DataError(f"{file}: {error}.") from error
    except RecursionError as error:
        raise DataError(f"{file}: nested too deeply for a dataset's YAML.") from error


def _yaml_names(settings: _DataYaml, file: Path) -> tuple[str, ...]:
    names = settings.names
    if isinstance(names, str):
        return class_names(_names_file(names, file), settings.nc, file)
    if isinstance(names, dict):
        if gaps := set(range(len(names))) - set(names):
            raise DataError(f"{file}: `names` has no class {min(gaps)}; number them from 0.")
        names = [names[index] for index in range(len(names))]
    return class_names(tuple(names), settings.nc, file)


def _names_file(written: str, file: Path) -> tuple[str, ...]:
    if found := locate(written, file.parent):
        return read_names(found)
    raise DataError(f"{file}: the names file '{written}' is not found.")


def _named_readers(
    written: dict[str, str] | dict[str, str | list[str]],
    file: Path,
    homes: tuple[Path, ...],
    labels: YoloLabels,
    images: Path | None,
) -> dict[str, Reader]:
    """A reader for each split that a settings file gives folders or lists for."""

    def read(split: str, places: list[str], faults: list[Fault]) -> Iterator[Entry]:
        for place in places:
            found = locate(place, *homes)
            if found and found.is_file():
                yield from labels.from_list(found, split, faults)
            elif images and (folder := _labels_of(place, homes) or found):
                yield from labels.from_labels(label_files(folder), split, faults)
            elif found:
                yield from labels.from_images(files_below(found, IMAGE_SUFFIXES), split, faults)
            else:
                cause = f"{split}: '{place}' is not found. If the images moved, give --images"
                faults.append(Fault(Kind.WRONG_LABEL, file, None, cause))

    readers: dict[str, Reader] = {
        split: partial(read, split, [places] if isinstance(places, str) else places)
        for split, places in written.items()
        if places
    }
    if not readers:
        raise DataError(f"{file}: names no images for any of {', '.join(_SPLITS)}.")
    return readers


def _labels_of(image_folder: str, homes: tuple[Path, ...]) -> Path | None:
    twin = re.sub(r"(?i)^(.*[\\/]|)images(?=[\\/]|$)", r"\1labels", image_folder)
    return locate(twin, *homes, elsewhere=False)


def _unnamed_source(readers: dict[str, Reader], root: Path, labels: list[Path]) -> Source:
    """Takes the names from a file near the labels, or else numbers the classes in use."""
    above = [root.parent]
    if dataset_root(root.parent) != root.parent or root.name.lower() in IMAGE_FOLDERS:
        above.append(root.parent.parent)
    for folder in dict.fromkeys([root, *(label.parent for label in labels), *above]):
        if found := names_files(folder):
            if len({read_names(file) for file in found}) > 1:
                raise DataError(f"{found[0]} and {found[1].name} list different classes.")
            return Source("YOLO", read_names(found[0]), readers, fractions=True)
        for file in children(folder, r"data(set)?\.ya?ml"):
            return Source("YOLO", _yaml_names(_read_yaml(file), file), readers, fractions=True)
    used = (row[1] for read in readers.values() for entry in read([]) for row in entry.rows)
    return Source("YOLO", classes_in_use(used, root), readers, fractions=True)
