"""Turn a reader's entries into samples: measure each image, then check all boxes at once."""

from array import array
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain, pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from yoloship.data.faults import Fault, FaultKind, unreadable
from yoloship.data.formats.listing import Entry, Listing
from yoloship.data.headers import measure_image
from yoloship.data.ledger import Ledger
from yoloship.data.records import Sample, Split
from yoloship.errors import ImageError

ROUNDING = 1e-5  # share of a side that six written decimals can explain; clipped without a report
# Past these shares the cause is the dataset's layout or convention, not a slip here and there.
MAX_UNUSABLE_SHARE = 0.5
MAX_MISPLACED_SHARE = 0.25
MIN_MISPLACED_COUNT = 5
MAX_COORDINATE = 1e100  # any more counts as infinite, since areas would overflow
_PLACE, _CLASS, _BOX, _AREA, _CROWD, _DIFFICULT, _COLUMNS = 0, 1, slice(2, 6), 6, 7, 8, 9

Table = NDArray[np.float64]  # (boxes, _COLUMNS): every `Row` of a split
_Finding = tuple[FaultKind, NDArray[np.bool_], str]  # the rows with a fault, and its cause


def read_split(
    source: Listing, name: str, origin: Path, ledger: Ledger
) -> tuple[Split, list[Fault]]:
    """The usable samples and every fault. `origin` takes the faults of the split as a whole."""
    faults: list[Fault] = []
    entries = tqdm(
        ledger.recorded(source.readers[name](faults)),
        f"Reading {name}",
        unit=" images",
        delay=2,
        leave=False,
        disable=None,
    )
    images, table, owner = _measured(entries, faults)
    sizes = np.array([entry.size for entry in images], np.float64).reshape(-1, 2)
    limits = np.tile(sizes[owner], 2)
    if source.fractions:
        table[:, _BOX] *= limits
    repaired, kept, findings = _repair(table, owner, limits, len(source.names))
    for kind, rows, cause in findings:
        for row in np.flatnonzero(rows):
            entry = images[owner[row]]
            line, which = source.locate(entry.file, int(table[row, _PLACE]))
            words = cause.format(
                box="box " + ", ".join(f"{edge:g}" for edge in table[row, _BOX]),
                image="{:g}x{:g} image".format(*sizes[owner[row]]),
                class_id=f"{table[row, _CLASS]:g}",
            )
            faults.append(Fault(kind, entry.file, line, which + words))
    samples = _samples(images, repaired[kept], owner[kept], source.score_as_published)
    if source.score_as_published and not any(fault.fatal for fault in faults):
        changed = np.unique(owner[~kept | (repaired[:, _BOX] != table[:, _BOX]).any(1)])
        rows = np.isin(owner, changed)
        originals = _samples(
            [images[i] for i in changed], table[rows], changed.searchsorted(owner[rows]), True
        )
        for index, original in zip(changed, originals, strict=True):
            samples[index] = replace(samples[index], published=original)
    if problem := _fault_of_whole(faults, len(images), repaired[kept], len(table)):
        faults.append(Fault(FaultKind.WRONG_LABEL, origin, None, f"split '{name}' {problem}"))
    return Split(name, source.names, samples), faults


def _measured(
    entries: Iterable[Entry], faults: list[Fault]
) -> tuple[list[Entry], Table, NDArray[np.intp]]:
    """The entries with a usable image and its true size, their rows, and each row's entry."""
    images, counts, values = [], [], array("d")
    seen: dict[str, tuple[Path, int]] = {}
    for entry in entries:
        labels = entry.file, hash(tuple(row[_CLASS:_AREA] for row in entry.rows))
        if (earlier := seen.setdefault(str(entry.image), labels)) is not labels:
            same = earlier[1] == labels[1]
            cause = "is listed again" if same else f"has other labels too, in {earlier[0]}"
            kind = FaultKind.REPEATED_IMAGE if same else FaultKind.WRONG_LABEL
            faults.append(Fault(kind, entry.file, None, f"{entry.image} {cause}"))
            continue
        try:
            size, signature = measure_image(entry.image)
        except ImageError as error:
            faults.append(unreadable(FaultKind.UNUSABLE_IMAGE, entry.image, error))
            continue
        if entry.size and entry.size != size:
            faults.append(
                Fault(FaultKind.UNUSABLE_IMAGE, entry.file, None, _size_conflict(entry, size))
            )
            continue
        values.extend(chain.from_iterable(entry.rows))
        counts.append(len(entry.rows))
        images.append(Entry(entry.image, entry.file, size=size, signature=signature))
    table = np.array(values).reshape(-1, _COLUMNS)
    return images, table, np.repeat(np.arange(len(images)), counts)


def _size_conflict(entry: Entry, size: tuple[int, int]) -> str:
    assert entry.size
    cause = "labelled at {}x{}, but {} is {}x{}".format(*entry.size, entry.image.name, *size)
    if entry.size == size[::-1]:
        cause += " upright; the labelling tool may have ignored its EXIF rotation"
    return cause


def _repair(
    table: Table, owner: NDArray[np.intp], limits: NDArray[np.float64], class_count: int
) -> tuple[Table, NDArray[np.bool_], list[_Finding]]:
    """The table with ordered, clipped boxes; the rows to keep; and the rows of each fault."""
    boxes, classes = table[:, _BOX], table[:, _CLASS]
    no_number = np.asarray(~(np.abs(boxes) < MAX_COORDINATE).all(1))
    no_class = ~((classes >= 0) & (classes < class_count) & (classes == np.floor(classes)))
    valid = ~no_number & ~no_class
    boxes = np.where(valid[:, None], boxes, 0)
    low, high = np.minimum(boxes[:, :2], boxes[:, 2:]), np.maximum(boxes[:, :2], boxes[:, 2:])
    ordered = np.hstack([low, high])
    clipped = ordered.clip(0, limits)
    empty = valid & (low == high).any(1)
    outside = valid & ~empty & (clipped[:, :2] == clipped[:, 2:]).any(1)
    usable = valid & ~empty & ~outside
    repeated = usable & _repeats(np.column_stack([owner, classes, table[:, _CROWD], ordered]))
    kept = usable & ~repeated
    overhanging = kept & (np.abs(ordered - clipped) > ROUNDING * limits).any(1)
    repaired = table.copy()
    repaired[:, _BOX] = clipped
    findings: list[_Finding] = [
        (FaultKind.WRONG_LABEL, no_number, "{box} needs four finite numbers"),
        (
            FaultKind.WRONG_LABEL,
            no_class,
            f"class {{class_id}} is not one of 0 to {class_count - 1}",
        ),
        (FaultKind.EMPTY_BOX, empty, "{box} has no area"),
        (FaultKind.OUTSIDE_BOX, outside, "{box} lies outside the {image}"),
        (FaultKind.REPEATED_BOX, repeated, "{box} repeats an earlier one"),
        (
            FaultKind.SWAPPED_CORNERS,
            kept & (ordered != boxes).any(1),
            "{box} ends before it starts",
        ),
        (FaultKind.OVERHANGING_BOX, overhanging, "{box} crosses the edge of the {image}"),
    ]
    return repaired, kept, findings


def _repeats(keys: NDArray[np.float64]) -> NDArray[np.bool_]:
    """True for each row that equals an earlier one."""
    whole_rows = np.ascontiguousarray(keys).view(f"V{keys.itemsize * keys.shape[1]}").ravel()
    repeats = np.ones(len(keys), bool)
    repeats[np.unique(whole_rows, return_index=True)[1]] = False
    return repeats


def _samples(
    images: list[Entry], table: Table, owner: NDArray[np.intp], with_area: bool
) -> list[Sample]:
    """Samples whose arrays are read-only slices of a few shared ones."""
    xyxy = table[:, _BOX].copy()
    area = np.where(np.isnan(table[:, _AREA]), (xyxy[:, 2:] - xyxy[:, :2]).prod(1), table[:, _AREA])
    class_id = table[:, _CLASS].astype(np.int32)
    crowd, difficult = table[:, _CROWD] != 0, table[:, _DIFFICULT] != 0
    for column in (xyxy, area, class_id, crowd, difficult):
        column.flags.writeable = False
    with_difficult = difficult.any()
    bounds = pairwise(owner.searchsorted(np.arange(len(images) + 1)).tolist())
    samples = []
    for entry, (start, stop) in zip(images, bounds, strict=True):
        assert entry.size
        rows = slice(start, stop)
        samples.append(
            Sample(
                entry.image,
                *entry.size,
                xyxy[rows],
                class_id[rows],
                crowd[rows],
                difficult[rows] if with_difficult else None,
                area[rows] if with_area else None,
                signature=entry.signature,
            )
        )
    return samples


def _fault_of_whole(faults: list[Fault], images: int, kept: Table, written: int) -> str | None:
    unusable = [fault for fault in faults if fault.kind is FaultKind.UNUSABLE_IMAGE]
    if len(unusable) > MAX_UNUSABLE_SHARE * (images + len(unusable)):
        return (
            f"cannot use {len(unusable):,} of its {images + len(unusable):,} images; first "
            f"{unusable[0]}. If the images lie apart from the labels, give --images"
        )
    if any(fault.fatal for fault in faults):
        return None
    misplaced = [f for f in faults if f.kind in (FaultKind.SWAPPED_CORNERS, FaultKind.OUTSIDE_BOX)]
    if len(misplaced) >= max(MIN_MISPLACED_COUNT, MAX_MISPLACED_SHARE * written):
        return (
            f"has {len(misplaced):,} of {written:,} boxes inside out or off their image, so its "
            f"numbers follow another convention; first {misplaced[0]}"
        )
    if (kept[:, _CROWD] != 0).all():
        first = f"; first {faults[0]}" if faults else ""
        return f"has no labelled object in its {images:,} images{first}"
    if kept[:, _BOX].max() <= 1:
        return "has every box within the first pixel: this format needs pixels, not fractions"
    return None
