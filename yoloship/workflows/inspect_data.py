"""Describe a dataset before training on it: splits, classes, box sizes, anchors and faults."""

from collections import Counter
from dataclasses import asdict, dataclass
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from yoloship.artefact.manifest import Canvas, Size
from yoloship.artefact.options import default_canvas
from yoloship.data.anchors import GOOD_COVERAGE, anchor_coverage, box_sizes, fit_anchors
from yoloship.data.copies import originals
from yoloship.data.faults import Fault, FaultKind, summarise
from yoloship.data.load import open_dataset
from yoloship.data.records import Split
from yoloship.data.sheet import draw_sheet
from yoloship.errors import DataError
from yoloship.files import PathLike
from yoloship.media.draw import save_picture
from yoloship.model.architectures import P5_ANCHORS, TINY_ANCHORS
from yoloship.runtime.images import IMAGE_SUFFIXES
from yoloship.text import printable, table

PERCENTILES = (0, 5, 50, 95, 100)
SHOWN_ALIKE = 3  # of a folder's files with one harmless fault; the JSON has all
_COUNTED = (FaultKind.UNUSED_FILE, FaultKind.SIXTH_COLUMN, FaultKind.COPIED_IMAGE)
BUILT_IN_ANCHORS = {"yolov7-tiny": TINY_ANCHORS, "yolov7": P5_ANCHORS}


@dataclass(frozen=True)
class SplitSummary:
    images: int
    backgrounds: int  # images without a box
    boxes: int
    crowds: int
    difficult: int
    boxes_by_class: list[int]


@dataclass(frozen=True)
class BoxSummary:
    """The boxes of the training split, letterboxed onto the canvas."""

    split: str
    canvas: str
    percentiles: tuple[int, ...]
    width: list[float]  # pixels, at each percentile
    height: list[float]
    anchor_coverage: dict[str, float]  # by model, and for the `fitted` anchors
    fitted_anchors: list[list[list[float]]]  # level, anchor, (width, height)


@dataclass(frozen=True)
class DataReport:
    path: Path
    format: str
    names: tuple[str, ...]
    splits: dict[str, SplitSummary]
    boxes: BoxSummary | None  # None: no split has a box
    shared_images: int  # of `val` that are in `train` too, by content
    faults: list[Fault]
    sheet: Path | None

    @property
    def usable(self) -> bool:
        """False if a fault would stop a run on one of the splits."""
        return not any(fault.fatal for fault in self.faults)

    def to_dict(self) -> dict[str, Any]:
        return {
            "kind": "dataset",
            "path": str(self.path),
            "format": self.format,
            "names": list(self.names),
            "splits": {name: asdict(summary) for name, summary in self.splits.items()},
            "boxes": asdict(self.boxes) if self.boxes else None,
            "shared_images": self.shared_images,
            "usable": self.usable,
            "faults": [fault.to_dict() for fault in self.faults],
            "sheet": str(self.sheet) if self.sheet else None,
        }

    def __str__(self) -> str:
        shared = self.shared_images
        counts = ("images", "backgrounds", "boxes", "crowds", "difficult")
        by_split = [[name, *(getattr(s, c) for c in counts)] for name, s in self.splits.items()]
        columns = [summary.boxes_by_class for summary in self.splits.values()]
        by_class = [list(row) for row in zip(self.names, *columns, strict=True)]
        sections = [
            f"{self.path}: {self.format} dataset, {len(self.names)} classes",
            table(["split", *counts], by_split),
            table(["class", *self.splits], by_class),
            _describe_boxes(self.boxes) if self.boxes else "",
            f"{shared:,} images are in both train and val." if shared else "",
            _describe_faults(self.faults),
            f"Labelled samples: {self.sheet}" if self.sheet else "--out draws labelled samples.",
        ]
        return printable("\n\n".join(filter(None, sections)))


def inspect_data(
    path: PathLike,
    images: PathLike | None = None,
    *,
    size: Size | None = None,
    out: PathLike | None = None,
) -> DataReport:
    """Read every split and report on it, faults included. `out` gets a sheet of samples.

    `out` is a picture's path, or a folder for `samples.jpg`.
    """
    canvas = default_canvas(len(P5_ANCHORS)) if size is None else Canvas.parse(size)
    dataset = open_dataset(path, images)
    order = sorted(dataset.split_names, key=lambda name: (name != "train", name != "val", name))
    splits = {name: dataset.read(name)[0] for name in order}
    # Splits may overlap, as `train` and `trainval` do.
    faults = dict.fromkeys([*dataset.faults, *(f for name in order for f in dataset.read(name)[1])])
    faults |= dict.fromkeys(dataset.unaccounted)
    shared = {
        (first, second): originals(splits[second].samples, splits[first].samples)
        for first, second in combinations([n for n in ("train", "val", "test") if n in splits], 2)
    }
    faults |= {
        Fault(FaultKind.COPIED_IMAGE, copy, None, f"is a copy of {original}"): None
        for copies in shared.values()
        for copy, original in copies.items()
        if copy != original
    }
    labelled = next((split for split in splits.values() if len(box_sizes(split, canvas))), None)
    sheet = None
    if out is not None and labelled:
        sheet = (
            Path(out) if Path(out).suffix.lower() in IMAGE_SUFFIXES else Path(out, "samples.jpg")
        )
        pictures = (sample.path for split in splits.values() for sample in split.samples)
        if sheet.exists() and any(map(sheet.samefile, pictures)):
            raise DataError(f"{sheet} is one of the dataset's images. Choose another --out.")
        save_picture(draw_sheet(labelled), sheet)
    return DataReport(
        dataset.path,
        dataset.format,
        dataset.names,
        {name: _summarise_split(split) for name, split in splits.items()},
        _summarise_boxes(labelled, canvas) if labelled else None,
        len(shared.get(("train", "val"), ())),
        sorted(faults, key=lambda fault: (fault.fatal, str(fault.file), fault.line or 0)),
        sheet,
    )


def _summarise_split(split: Split) -> SplitSummary:
    samples = split.samples
    class_id = np.concatenate([np.empty(0, np.int32), *(sample.class_id for sample in samples)])
    return SplitSummary(
        images=len(samples),
        backgrounds=sum(not len(sample.xyxy) for sample in samples),
        boxes=len(class_id),
        crowds=sum(int(np.count_nonzero(sample.crowd)) for sample in samples),
        difficult=sum(int(s.difficult.sum()) for s in samples if s.difficult is not None),
        boxes_by_class=np.bincount(class_id, minlength=len(split.names)).tolist(),
    )


def _summarise_boxes(split: Split, canvas: Canvas) -> BoxSummary:
    width, height = np.percentile(box_sizes(split, canvas), PERCENTILES, axis=0).T.round(1).tolist()
    fitted = fit_anchors(split, canvas, "letterbox", P5_ANCHORS).tolist()
    coverage = {
        name: anchor_coverage(split, canvas, "letterbox", anchors)
        for name, anchors in {**BUILT_IN_ANCHORS, "fitted": fitted}.items()
    }
    return BoxSummary(split.name, str(canvas), PERCENTILES, width, height, coverage, fitted)


def _describe_boxes(boxes: BoxSummary) -> str:
    coverage = boxes.anchor_coverage
    pairs = (f"{w:.0f},{h:.0f}" for level in boxes.fitted_anchors for w, h in level)
    lines = [
        f"Box sizes of '{boxes.split}' at {boxes.canvas}, in pixels",
        table(
            ["percentile", *map(str, boxes.percentiles)],
            [["width", *boxes.width], ["height", *boxes.height]],
        ),
        "",
        "Boxes that fit an anchor: " + ", ".join(f"{n} {s:.1%}" for n, s in coverage.items()),
        "Fitted anchors: " + ", ".join(pairs),
    ]
    if coverage["fitted"] < GOOD_COVERAGE:
        lines.append("Even fitted anchors miss many boxes: try a larger --size.")
    elif min(coverage.values()) < GOOD_COVERAGE:
        lines.append("Built-in anchors cover this data poorly, so training will refit them.")
    return "\n".join(lines)


def _describe_faults(faults: list[Fault]) -> str:
    if not faults:
        return "No faults."
    lines = []
    alike = Counter[tuple[FaultKind, Path]]()
    for fault in faults:
        alike[key := (fault.kind, fault.file.parent)] += 1
        if fault.kind not in _COUNTED or alike[key] <= SHOWN_ALIKE:
            lines.append(f"{fault} [{fault.kind.value}]")
    if hidden := len(faults) - len(lines):
        lines.append(f"and {hidden:,} more like those; --json lists all")
    totals = [line.partition("; first")[0] for line in summarise(faults)]
    return "\n".join([*lines, f"Faults: {'; '.join(totals)}"])
