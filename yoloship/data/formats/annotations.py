"""What VOC and LabelMe share: a file for each image, whose objects give their class by name."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from yoloship.artefact.options import read_names
from yoloship.data.faults import Fault, FaultKind
from yoloship.data.formats.finder import ImageFinder
from yoloship.data.formats.layout import dataset_root, names_files
from yoloship.data.formats.listing import Entry, Locator, Row
from yoloship.errors import DataError


@dataclass(slots=True)
class Annotation:
    file: Path
    filename: str = ""
    size: tuple[int, int] | None = None
    # Place, class name, difficult and the four edges.
    objects: list[tuple[int, str, bool, float, float, float, float]] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)


def classes_of(annotations: list[Annotation], folder: Path) -> tuple[str, ...]:
    """Those of a names file, or else the names in use, sorted."""
    if listed := names_files(*dict.fromkeys((folder, dataset_root(folder)))):
        return read_names(listed[0], DataError)
    return tuple(sorted({name for each in annotations for _, name, *_ in each.objects}))


def read_annotations(
    annotations: list[Annotation],
    names: tuple[str, ...],
    root: Path,
    finder: ImageFinder,
    locate: Locator,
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
                line, which = locate(file, place)
                cause = f"{which}class '{name}' is not in the names file"
                faults.append(Fault(FaultKind.WRONG_LABEL, file, line, cause))
        if image := finder.only(_images(annotation, root, finder), file.name, file, None, faults):
            yield Entry(image, file, rows, annotation.size)


def _images(annotation: Annotation, root: Path, finder: ImageFinder) -> list[Path]:
    """The label file's own name comes first: the name inside goes stale when files are renamed."""
    file = annotation.file
    written = str(file)[len(str(root)) + 1 :]
    found = finder.twins(written)
    if len(found) == 1 or not annotation.filename:
        return found
    name = re.split(r"[\\/]", annotation.filename)[-1]
    if same_name := [image for image in found if image.name == name]:
        return same_name
    renamed = finder.twins(written[: -len(file.name)] + name, file.suffix)
    # A picture with a label file of its own is not this one's.
    return [i for i in renamed if not file.with_name(i.stem + file.suffix).exists()] or found
