"""COCO JSON: one file a split. A class's index is the rank of its category id."""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

from yoloship.data.faults import Fault, FaultKind
from yoloship.data.formats.finder import ImageFinder, finder_near, holds_images
from yoloship.data.formats.folder_splits import splits_of_files
from yoloship.data.formats.layout import (
    children,
    dataset_root,
    files_below,
    files_by_split,
    line_of_match,
    opening,
    split_in,
)
from yoloship.data.formats.listing import (
    MAX_LIST_BYTES,
    Entry,
    Listing,
    Reader,
    Row,
    joined,
    stated_size,
)
from yoloship.data.formats.shapes import around_rotated, degrees_in
from yoloship.errors import DataError
from yoloship.files import read_text

# Files of the COCO download that are for other tasks.
_OTHER_TASKS = ("captions", "image_info", "panoptic", "person_keypoints", "stuff")
_RECOGNISED_WITHIN = 16 << 20  # bytes

_Id = int | str
_Parsed = TypeVar("_Parsed")


class _Category(Struct):
    id: _Id
    name: str | int
    supercategory: object = None


class _Image(Struct, gc=False):
    id: _Id
    file_name: str
    width: float | None = None
    height: float | None = None


class _Annotation(Struct, gc=False):
    image_id: _Id
    category_id: _Id
    bbox: tuple[float, ...] | None = None  # left, top, width, height
    area: float | None = None
    iscrowd: int | bool | None = None
    attributes: msgspec.Raw = msgspec.Raw()  # any JSON; CVAT keeps a box's rotation there


class _Use(Struct, gc=False):
    category_id: _Id


class _Uses(Struct):
    annotations: list[_Use] = []


class _Header(Struct):
    categories: list[_Category]


class _Labels(Struct):
    """Masks, by far the largest part of a file, are skipped without being built."""

    images: list[_Image]
    annotations: list[_Annotation] = []


def find_coco_files(folder: Path) -> list[Path]:
    """The label files in a folder, its `annotations` folder and its split folders."""
    splits = [child for child in children(folder, r"[^.]*") if split_in(child.name)]
    homes = [folder, *splits]
    homes += [below for home in homes for below in children(home, "annotations?|labels")]
    files = [file for home in homes for file in children(home, r".*\.json")]
    return [file for file in files if is_coco(file)]


def find_other_batches(folder: Path, found: list[Path]) -> list[Path]:
    """Label files further down that have images of their own, unlike a backup."""
    homes = {dataset_root(file.parent) for file in found}
    others = [f for f in files_below(folder, [".json"]) if dataset_root(f.parent) not in homes]
    return [file for file in others if is_coco(file) and holds_images(dataset_root(file.parent))]


def open_coco(files: list[Path], root: Path, images: Path | None, legacy: bool) -> Listing:
    """Files for one split each, as `find_coco_files` gives."""
    finder = ImageFinder(root, images)
    parts = {file: (split, finder) for split, file in files_by_split(files).items()}
    return _listing(parts, root, legacy)


def open_batches(files: list[Path], root: Path, images: Path | None) -> Listing:
    """Files anywhere below `root`, which may each have their images around them."""
    parts = {
        file: (split, finder_near(file, root, images))
        for file, split in splits_of_files(files, root).items()
    }
    return _listing(parts, root, legacy=False)


def _listing(parts: dict[Path, tuple[str, ImageFinder]], root: Path, legacy: bool) -> Listing:
    headers = {file: _decode(file, _Header).categories for file in parts}
    categories = {file: _names_by_id(header, file) for file, header in headers.items()}
    classes = categories if legacy else _without_parents(categories, headers)
    names = _shared_names(list(classes.values()))
    index = {name: rank for rank, name in reversed(list(enumerate(names)))}
    readers: list[tuple[str, Reader]] = []
    for file, (split, finder) in parts.items():
        # Files that were written one by one may number the same classes differently.
        class_of = {key: index[name] for key, name in categories[file].items() if name in index}
        if tuple(classes[file].values()) == names:
            class_of |= {key: rank for rank, key in enumerate(classes[file])}
        readers.append((split, partial(_entries, file, split, class_of, finder)))
    return Listing(
        "COCO", names, joined(readers), root, locate=_place_of_annotation, score_as_published=True
    )


def _without_parents(
    categories: dict[Path, dict[str, str]], headers: dict[Path, list[_Category]]
) -> dict[Path, dict[str, str]]:
    """Roboflow lists its project as a category above the others. It is a class only if used."""
    classes = {}
    for file, header in headers.items():
        tops = [each for each in header if each.supercategory == "none"]
        below = [each for each in header if each.supercategory != "none"]
        parents = {str(t.id) for t in tops if any(b.supercategory == t.name for b in below)}
        if parents:
            used = {str(each.category_id) for each in _decode(file, _Uses).annotations}
            own = {name for key, name in categories[file].items() if key not in parents}
            parents = {key for key in parents if key not in used or categories[file][key] in own}
        classes[file] = {k: name for k, name in categories[file].items() if k not in parents}
    return classes


def is_coco(file: Path) -> bool:
    if file.name.startswith(_OTHER_TASKS):
        return False
    text = opening(file, _RECOGNISED_WITHIN)
    # Either of its two long lists may come first.
    lists = (('"images"', '"file_name"'), ('"annotations"', '"image_id"'))
    return any(name in text and key in text for name, key in lists)


def _decode(file: Path, form: type[_Parsed]) -> _Parsed:
    try:
        text = read_text(file, DataError, MAX_LIST_BYTES)
        return msgspec.json.decode(text, type=form, strict=False)
    except (msgspec.DecodeError, RecursionError) as error:
        raise DataError(f"{file}: not COCO labels: {error}.") from error


def _order(identifier: _Id) -> tuple[bool, int, str]:
    """Numbers by value, also when they are written as text."""
    text = str(identifier)
    numeric = text.removeprefix("-").isdecimal() and len(text) < 100
    return not numeric, int(text) if numeric else 0, text


def _names_by_id(categories: list[_Category], file: Path) -> dict[str, str]:
    """Names by id, in the order of the ids."""
    names: dict[str, str] = {}
    for category in sorted(categories, key=lambda each: _order(each.id)):
        if names.setdefault(str(category.id), str(category.name)) != str(category.name):
            raise DataError(f"{file}: two categories have the id {category.id}.")
    if not names:
        raise DataError(f"{file}: lists no categories.")
    return names


def _shared_names(categories: list[dict[str, str]]) -> tuple[str, ...]:
    names = list(max(categories, key=len).values())
    known = set(names)
    return (*names, *dict.fromkeys(n for own in categories for n in own.values() if n not in known))


def _place_of_annotation(file: Path, place: int) -> tuple[int | None, str]:
    """Most files are one long line, so the position in the array is given too."""
    return line_of_match(file, r'("image_id")\s*:', place), f"annotations[{place}]: "


def _rotation(attributes: msgspec.Raw) -> float:
    try:
        return degrees_in(msgspec.json.decode(attributes, type=dict).get("rotation"))
    except msgspec.DecodeError:
        return 0


def _entries(
    file: Path, split: str, class_of: dict[str, int], finder: ImageFinder, faults: list[Fault]
) -> Iterator[Entry]:
    labels = _decode(file, _Labels)
    images: dict[str, _Image] = {}
    # In the order of their ids, which is how COCO's evaluation breaks ties between scores.
    for image in sorted(labels.images, key=lambda each: _order(each.id)):
        if images.setdefault(str(image.id), image) != image:
            faults.append(
                Fault(FaultKind.WRONG_LABEL, file, None, f"two images have id {image.id}")
            )
    rows: dict[str, list[Row]] = defaultdict(list)
    for place, each in enumerate(labels.annotations):
        image_id, class_id = str(each.image_id), class_of.get(str(each.category_id))
        if image_id not in images:
            cause = f"no image has the id {image_id}"
        elif class_id is None:
            cause = f"no category has the id {each.category_id}"
        elif each.bbox is None or len(each.bbox) != 4:
            cause = "needs a bbox of left, top, width and height"
        else:
            left, top, width, height = each.bbox
            area, crowd = math.nan if each.area is None else each.area, bool(each.iscrowd)
            box = left, top, left + width, top + height
            if each.attributes:
                box = around_rotated(box, _rotation(each.attributes))
            rows[image_id].append((place, class_id, *box, area, crowd, 0))
            continue
        line, which = _place_of_annotation(file, place)
        faults.append(Fault(FaultKind.WRONG_LABEL, file, line, which + cause))
    for image_id, image in images.items():
        if path := finder.find(image.file_name, file, None, faults, split):
            yield Entry(path, file, rows.pop(image_id, []), stated_size(image.width, image.height))
