"""PASCAL VOC: an XML file an image, with splits from ImageSets/Main or from folder names."""

import re
from collections import defaultdict
from functools import partial
from pathlib import Path
from xml.etree.ElementTree import Element

from yoloship.data.faults import Fault, FaultKind
from yoloship.data.formats.annotations import Annotation, classes_of, read_annotations
from yoloship.data.formats.finder import ImageFinder
from yoloship.data.formats.folder_splits import folder_splits
from yoloship.data.formats.layout import (
    canonical_split,
    children,
    dataset_root,
    files_below,
    line_of_match,
    numbered_lines,
    opening,
)
from yoloship.data.formats.listing import (
    MAX_LABEL_BYTES,
    MAX_LIST_BYTES,
    Listing,
    Reader,
    stated_size,
)
from yoloship.data.formats.shapes import around_rotated, degrees_in
from yoloship.data.formats.xml_files import number, parse_xml
from yoloship.errors import DataError
from yoloship.runtime.images import IMAGE_SUFFIXES

_EDGES = ("xmin", "ymin", "xmax", "ymax")


def open_voc(folder: Path, images: Path | None, legacy: bool) -> Listing | None:
    # Without a names file, the classes are known only when every file has been read.
    parsed = (_parse(file) for file in files_below(folder, [".xml"]))
    annotations = [annotation for annotation in parsed if annotation]
    if not any(annotation.objects or annotation.filename for annotation in annotations):
        for annotation in annotations:
            text = opening(annotation.file, MAX_LABEL_BYTES) if annotation.faults else ""
            if re.search(r"<annotation(?!s)", text):
                raise DataError(f"{annotation.faults[0]}.")
        return None
    root = dataset_root(folder)
    names = classes_of(annotations, folder)
    faults: list[Fault] = []
    finder = ImageFinder(root, images)
    split_of = folder_splits((each.file for each in annotations), root, names, legacy)
    readers: dict[str, Reader] = {
        split: partial(read_annotations, members, names, root, finder, _line_of_object)
        for split, members in _splits(annotations, root, split_of, faults).items()
    }
    listed = any(_listed_top(Path(home), root) for home in split_of)
    return Listing("VOC", names, readers, root, faults, _line_of_object, selective=listed)


def _parse(file: Path) -> Annotation | None:
    """None for XML of another kind."""
    annotation = Annotation(file)
    if isinstance(top := parse_xml(file, MAX_LABEL_BYTES), Fault):
        annotation.faults.append(top)
        return annotation
    if top.tag != "annotation":
        return None
    annotation.filename = top.findtext("filename", "").strip()
    if (size := top.find("size")) is not None:
        annotation.size = stated_size(*(number(size.findtext(s)) for s in ("width", "height")))
    # Direct children only: a <part> inside an object has a name and a box of its own.
    for place, thing in enumerate(top.findall("object")):
        name, box = thing.findtext("name", "").strip(), thing.find("bndbox")
        if name and box is not None:
            difficult = thing.findtext("difficult", "").strip().lower() in ("1", "true")
            left, upper, right, lower = [number(box.findtext(edge)) for edge in _EDGES]
            edges = around_rotated((left, upper, right, lower), _rotation(thing))
            annotation.objects.append((place, name, difficult, *edges))
        else:
            cause = "an <object> needs a <name> and a <bndbox>"
            annotation.faults.append(_wrong_object(file, place, cause))
    return annotation


def _rotation(thing: Element) -> float:
    """CVAT writes a rotated box upright, with its angle as an attribute."""
    attributes = thing.find("attributes")
    for attribute in () if attributes is None else attributes:
        if attribute.findtext("name") == "rotation":
            return degrees_in(attribute.findtext("value"))
    return 0


def _line_of_object(file: Path, place: int) -> tuple[int | None, str]:
    return line_of_match(file, r"(?is)<!--.*?(?:-->|\Z)|(<object[\s>/])", place), ""


def _wrong_object(file: Path, place: int, cause: str) -> Fault:
    return Fault(FaultKind.WRONG_LABEL, file, _line_of_object(file, place)[0], cause)


def _splits(
    annotations: list[Annotation], root: Path, split_of: dict[str, str], faults: list[Fault]
) -> dict[str, list[Annotation]]:
    """Group by the lists in each year's ImageSets/Main, or else by folder name."""
    by_folder = defaultdict(list)
    for annotation in annotations:
        by_folder[annotation.file.parent].append(annotation)
    by_year: dict[Path, dict[str, Annotation]] = defaultdict(dict)
    splits: dict[str, list[Annotation]] = defaultdict(list)
    for folder, members in by_folder.items():
        if top := _listed_top(folder, root):
            below = "" if folder == top else folder.relative_to(top).as_posix() + "/"
            by_year[top.parent].update({below + each.file.stem: each for each in members})
        else:
            splits[split_of[str(folder)]] += members
    for year, by_id in by_year.items():
        unlisted = dict(by_id)
        for file in _split_lists(year):
            for line, text in numbered_lines(file, MAX_LIST_BYTES):
                key = text.replace("\\", "/")
                if key not in by_id and Path(key).suffix.lower() in {*IMAGE_SUFFIXES, ".xml"}:
                    key = Path(key).stem
                if key in by_id:
                    splits[canonical_split(file.stem)].append(by_id[key])
                    unlisted.pop(key, None)
                else:
                    faults.append(
                        Fault(FaultKind.UNUSABLE_IMAGE, file, line, f"'{text}' has no XML")
                    )
        cause = "no list in ImageSets/Main names it"
        faults += [
            Fault(FaultKind.UNUSED_FILE, each.file, None, cause) for each in unlisted.values()
        ]
    if not splits:
        raise DataError(f"{root}: the lists in ImageSets/Main name none of the XML files.")
    return splits


def _listed_top(folder: Path, root: Path) -> Path | None:
    """The `Annotations` folder around `folder`, if ImageSets/Main lies beside it."""
    top = next((up for up in (folder, *folder.parents) if dataset_root(up) != up), None)
    return top if top and top.is_relative_to(root) and _split_lists(top.parent) else None


def _split_lists(year: Path) -> list[Path]:
    """The lists that are not empty. Those like `dog_train.txt` are for classification."""
    folders = [main for sets in children(year, "imagesets") for main in children(sets, "main")]
    lists = [file for folder in folders for file in children(folder, r"[^_]+\.txt")]
    return [file for file in lists if file.stat().st_size]
