"""Datasets with YOLO text labels: described by a data.yaml or a Darknet .data."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import msgspec

from yoloship.artefact.options import read_names
from yoloship.data.faults import Fault, FaultKind
from yoloship.data.formats.finder import locate
from yoloship.data.formats.layout import (
    canonical_split,
    class_names,
    files_below,
    numbered_lines,
    opening,
)
from yoloship.data.formats.listing import MAX_SETTINGS_BYTES, Entry, Listing, Reader
from yoloship.data.formats.yolo_labels import YoloLabels, label_files, label_folder
from yoloship.errors import DataError
from yoloship.extras import explain_missing_extras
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
    task: str = ""  # `segment` or `obb`: long lines are polygons, whatever they look like


def is_data_yaml(file: Path) -> bool:
    """Tells a dataset's YAML from a model's or a recipe's, even if it does not parse."""
    text = opening(file, MAX_SETTINGS_BYTES)
    keys = set(re.findall(r"""(?m)(?:^|[{,])[ \t]*["']?(\w+)["']?[ \t]*:""", text))
    return bool(keys & {"train", "val", "valid", "names"}) and "backbone" not in keys


def open_yaml(file: Path, images: Path | None) -> Listing:
    settings, folder = _read_yaml(file), file.parent
    root = locate(settings.path, folder) if settings.path else None
    homes = (root, folder) if root else (folder,)
    written = {split: getattr(settings, split) for split in _SPLITS}
    if not written["test"] and (folder / "test/images").is_dir():
        written["test"] = "test/images"  # older Roboflow exports do not mention it
    polygons = settings.task in ("segment", "obb")
    labels = YoloLabels(homes[0], images, bool(settings.kpt_shape), polygons)
    readers, faults = _named_readers(written, file, homes, labels, images)
    return Listing(
        "YOLO",
        _yaml_names(settings, file),
        readers,
        homes[0],
        faults,
        fractions=True,
        selective=True,
        settings=file,
    )


def open_darknet(file: Path, images: Path | None) -> Listing:
    settings: dict[str, str] = {}
    for line, text in numbered_lines(file, MAX_SETTINGS_BYTES):
        key, equals, value = text.partition("=")
        if equals:  # of a repeated key, the first wins
            settings.setdefault(canonical_split(key), re.split(r"\s#", value)[0].strip())
        elif text[0] != ";":
            raise DataError(f"{file}:{line}: expected 'key = value', not '{text[:60]}'.")
    listed = _names_file(settings["names"], file) if settings.get("names") else None
    names = class_names(listed, settings.get("classes"), file)
    written = {split: settings.get(split, "") for split in _SPLITS}
    labels = YoloLabels(file.parent, images)
    readers, faults = _named_readers(written, file, (file.parent,), labels, images)
    return Listing(
        "Darknet",
        names,
        readers,
        file.parent,
        faults,
        fractions=True,
        selective=True,
        settings=file,
    )


def names_in_yaml(file: Path) -> tuple[str, ...]:
    return _yaml_names(_read_yaml(file), file)


def _read_yaml(file: Path) -> _DataYaml:
    with explain_missing_extras():
        from yoloship.artefact.foreign_yaml import read_yaml_tree
    # As text, so that classes called `no` or `007` keep their names.
    found, _ = read_yaml_tree(file, DataError, MAX_SETTINGS_BYTES, text_only=True)
    if not isinstance(found, dict):
        raise DataError(f"{file}: expected the keys train, val and names.")
    keys = {canonical_split(key): v for key, v in found.items() if v not in _YAML_NULLS}
    try:
        return msgspec.convert(keys, _DataYaml, strict=False, str_keys=True)
    except msgspec.ValidationError as error:
        raise DataError(f"{file}: {error}.") from error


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
        return read_names(found, DataError)
    raise DataError(f"{file}: the names file '{written}' is not found.")


def _named_readers(
    written: dict[str, str] | dict[str, str | list[str]],
    file: Path,
    homes: tuple[Path, ...],
    labels: YoloLabels,
    images: Path | None,
) -> tuple[dict[str, Reader], list[Fault]]:
    """A reader for each split that a settings file gives folders or lists for."""

    def read(split: str, places: list[str], faults: list[Fault]) -> Iterator[Entry]:
        for place in dict.fromkeys(places):
            found = locate(place, *homes)
            if found and found.is_file():
                yield from labels.from_list(found, split, faults)
            elif images and (folder := _labels_of(place, homes) or found):
                yield from labels.from_labels(label_files(folder), split, faults)
            elif found:
                members = files_below(found, IMAGE_SUFFIXES)
                if not members and label_files(label_folder(found) or found):
                    cause = f"{split}: '{place[:200]}' has labels but no images"
                    faults.append(Fault(FaultKind.WRONG_LABEL, file, None, cause))
                yield from labels.from_images(members, split, faults)
            else:
                cause = f"{split}: '{place[:200]}' is not found. If the images moved, give --images"
                faults.append(Fault(FaultKind.WRONG_LABEL, file, None, cause))

    readers: dict[str, Reader] = {
        split: partial(read, split, [places] if isinstance(places, str) else places)
        for split, places in written.items()
        if places
    }
    if not readers:
        raise DataError(f"{file}: names no images for any of {', '.join(_SPLITS)}.")
    test = written["test"]
    # Exports name a test split that they do not have, and nothing but --split test reads it.
    optional = isinstance(test, str) and test and len(readers) > 1
    if optional and not (locate(str(test), *homes) or (images and _labels_of(str(test), homes))):
        del readers["test"]
        return readers, [
            Fault(FaultKind.UNUSED_FILE, file, None, f"test: '{test[:200]}' is not found")
        ]
    return readers, []


def _labels_of(image_folder: str, homes: tuple[Path, ...]) -> Path | None:
    twin = re.sub(r"(?i)^(.*[\\/]|)images(?=[\\/]|$)", r"\1labels", image_folder)
    return locate(twin, *homes, elsewhere=False)
