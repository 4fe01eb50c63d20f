"""PASCAL VOC: an XML file an image, with splits from ImageSets/Main or from folder names."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

from yoloship.artefact.options import read_names
from yoloship.data.faults import Fault, FaultKind, unreadable
from yoloship.data.formats.finder import ImageFinder
from yoloship.data.formats.layout import (
    canonical_split,
    children,
    dataset_root,
    files_below,
    line_of_match,
    names_files,
    numbered_lines,
    opening,
    split_of_file,
)
from yoloship.data.formats.listing import (
    MAX_LABEL_BYTES,
    MAX_LIST_BYTES,
    Entry,
    Listing,
    Row,
    stated_size,
)
from yoloship.errors import DataError
from yoloship.files import read_text
from yoloship.runtime.images import IMAGE_SUFFIXES

_EDGES = ("xmin", "ymin", "xmax", "ymax")


@dataclass(slots=True)
class _Annotation:
    file: Path
    filename: str = ""
    size: tuple[int, int] | None = None
    # Place, class name, difficult and the four edges.
    objects: list[tuple[int, str, bool, float, float, float, float]] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)


def open_voc(folder: Path, images: Path | None) -> Listing | None:
    # Without a names file, the classes are known only when every file has been read.
    parsed = (_parse(file) for file in files_below(folder, [".xml"]))
    annotations = [annotation for annotation in parsed if annotation]
    if not any(annotation.objects or annotation.filename for annotation in annotations):
        for annotation in annotations:
            if annotation.faults and "<annotation" in opening(annotation.file, MAX_LABEL_BYTES):
                raise DataError(f"{annotation.faults[0]}.")
        return None
    root = dataset_root(folder)
    listed = names_files(*dict.fromkeys((folder, root)))
    used = {name for annotation in annotations for _, name, *_ in annotation.objects}
    names = read_names(listed[0], DataError) if listed else tuple(sorted(used))
    faults: list[Fault] = []
    finder = ImageFinder(root, images)
    readers = {
        split: partial(_entries, members, names, root, finder)
        for split, members in _splits(annotations, root, faults).items()
    }
    return Listing("VOC", names, dict(readers), faults, _line_of_object)


def _parse(file: Path) -> _Annotation | None:
    """None for XML of another kind."""
    annotation = _Annotation(file)
    try:
        text = read_text(file, DataError, MAX_LABEL_BYTES)
        if "<!ENTITY" in text:  # no labelling tool writes one, and they expand without bound
            raise DataError(f"{file}: XML entity declarations are not supported.")
        top = ElementTree.fromstring(text.lstrip())
    except DataError as error:
        annotation.faults.append(unreadable(FaultKind.WRONG_LABEL, file, error))
        return annotation
    except ElementTree.ParseError as error:
        line = error.position[0] + text[: len(text) - len(text.lstrip())].count("\n")
        cause = f"broken XML ({str(error).partition(':')[0]})"
        annotation.faults.append(Fault(FaultKind.WRONG_LABEL, file, line, cause))
        return annotation
    for element in top.iter():
        if not element.tag.islower() or element.tag[0] == "{":
            element.tag = element.tag.rpartition("}")[2].lower()  # without its namespace
    if top.tag != "annotation":
        return None
    annotation.filename = top.findtext("filename", "").strip()
    if (size := top.find("size")) is not None:
        annotation.size = stated_size(*(_number(size.findtext(s)) for s in ("width", "height")))
    # Direct children only: a <part> inside an object has a name and a box of its own.
    for place, thing in enumerate(top.findall("object")):
        name, box = thing.findtext("name", "").strip(), thing.find("bndbox")
        if name and box is not None:
            difficult = thing.findtext("difficult", "").strip().lower() in ("1", "true")
            left, upper, right, lower = [_number(box.findtext(edge)) for edge in _EDGES]
            annotation.objects.append((place, name, difficult, left, upper, right, lower))
        else:
            cause = "an <object> needs a <name> and a <bndbox>"
            annotation.faults.append(_wrong_object(file, place, cause))
    return annotation


def _number(text: str | None) -> float:
    try:
        return float(text or "")
    except ValueError:
        return math.nan  # reported with the other box faults


def _line_of_object(file: Path, place: int) -> tuple[int | None, str]:
    return line_of_match(file, r"(?is)<!--.*?(?:-->|\Z)|(<object[\s>/])", place), ""


def _wrong_object(file: Path, place: int, cause: str) -> Fault:
    return Fault(FaultKind.WRONG_LABEL, file, _line_of_object(file, place)[0], cause)


def _splits(
    annotations: list[_Annotation], root: Path, faults: list[Fault]
) -> dict[str, list[_Annotation]]:
    """Group by the lists in each year's ImageSets/Main, or else by folder name."""
    by_folder = defaultdict(list)
    for annotation in annotations:
        by_folder[annotation.file.parent].append(annotation)
    by_year: dict[Path, dict[str, _Annotation]] = defaultdict(dict)
    splits: dict[str, list[_Annotation]] = defaultdict(list)
    for folder, members in by_folder.items():
        top = next((up for up in (folder, *folder.parents) if dataset_root(up) != up), None)
        if top and top.is_relative_to(root) and _split_lists(top.parent):
            below = "" if folder == top else folder.relative_to(top).as_posix() + "/"
            by_year[top.parent].update({below + each.file.stem: each for each in members})
        else:
            splits[split_of_file(members[0].file, root)] += members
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


def _split_lists(year: Path) -> list[Path]:
    """The lists that are not empty. Those like `dog_train.txt` are for classification."""
    folders = [main for sets in children(year, "imagesets") for main in children(sets, "main")]
    lists = [file for folder in folders for file in children(folder, r"[^_]+\.txt")]
    return [file for file in lists if file.stat().st_size]


def _entries(
    annotations: list[_Annotation],
    names: tuple[str, ...],
    root: Path,
    finder: ImageFinder,
    faults: list[Fault],
) -> Iterator[Entry]:
    index = {name: number for number, name in enumerate(names)}
    for annotation in annotations:
        file = annotation.file
        faults += annotation.faults
        rows: list[Row] = []
        for place, name, difficult, left, top, right, bottom in annotation.objects:
            if name in index:
                rows.append((place, index[name], left, top, right, bottom, math.nan, 0, difficult))
            else:
                faults.append(
                    _wrong_object(file, place, f"class '{name}' is not in the names file")
                )
        # The XML's own name comes first: <filename> goes stale when files are renamed.
        written = str(file)[len(str(root)) + 1 :]
        found = finder.matches(written)
        if len(found) != 1 and annotation.filename:
            renamed = written[: -len(file.name)] + re.split(r"[\\/]", annotation.filename)[-1]
            found = finder.matches(renamed) or found
        if image := finder.only(found, file.name, file, None, faults):
            yield Entry(image, file, rows, annotation.size)
