"""COCO's figures for detections on a split, equal to those of pycocotools."""

from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from yoloship.data import matching
from yoloship.data.matching import AREAS, HIT, IGNORED, IOUS, Matches, OperatingPoint, Scored
from yoloship.data.records import Split
from yoloship.runtime.detections import Detections
from yoloship.text import printable, table

RECALLS = np.linspace(0, 1, 101)  # where precision is sampled
# In the order of pycocotools' `stats`.
COCO_FIGURES = (
    *("ap", "ap50", "ap75", "ap_small", "ap_medium", "ap_large"),
    *("ar1", "ar10", "ar100", "ar_small", "ar_medium", "ar_large"),
)
IOU_50, IOU_75 = 0, 5  # among the thresholds 0.5, 0.55 ... 0.95
COCO_CAP = 100  # detections of one class that are scored in one image
CAP_PER_LABEL = 2  # where it rises: room for a wrong box beside each right one


@dataclass(frozen=True)
class ClassMetrics:
    name: str
    objects: int
    ap: float | None  # None: the split has no object of this class
    ap50: float | None
    ap75: float | None


@dataclass(frozen=True, eq=False)
class Metrics:
    """Figures from 0 to 1. One for a size range that holds no object is None."""

    ap: float
    ap50: float
    ap75: float
    ap_small: float | None
    ap_medium: float | None
    ap_large: float | None
    ar1: float
    ar10: float
    ar100: float  # at `detection_cap`, as are all but `ar1` and `ar10`
    ar_small: float | None
    ar_medium: float | None
    ar_large: float | None
    images: int
    names: tuple[str, ...]
    detection_cap: int
    matches: Matches = field(repr=False)
    _precision: NDArray[np.float64] = field(repr=False)  # (IoUs, RECALLS, classes); -1: no object
    _scored: Scored = field(repr=False)

    @cached_property
    def per_class(self) -> list[ClassMetrics]:
        truths = self.matches.truths
        objects = np.bincount(truths.class_id[truths.counted[0]], minlength=len(self.names))
        by_iou = self._precision.mean(1).T
        return [
            ClassMetrics(name, int(count), *map(_known, (ap.mean(), ap[IOU_50], ap[IOU_75])))
            for name, count, ap in zip(self.names, objects, by_iou, strict=True)
        ]

    @cached_property
    def pr_curves(self) -> dict[str, NDArray[np.float64]]:
        """Precision at each of `RECALLS` at IoU 0.5, for the classes that have objects."""
        curves = zip(self.names, self._precision[IOU_50].T, strict=True)
        return {name: curve for name, curve in curves if curve[0] >= 0}

    @cached_property
    def best_f1(self) -> OperatingPoint:
        """The confidence threshold with the best F1 at IoU 0.5."""
        return matching.best_f1(self.matches)

    @cached_property
    def confusion(self) -> NDArray[np.int64]:
        """Counts by (true, detected) class at `best_f1.conf`; the last index is the background."""
        conf = self.best_f1.conf
        return matching.confusion_matrix(self._scored, self.matches, len(self.names), conf)

    def __str__(self) -> str:
        rows = [(c.name, c.ap, c.ap50, c.ap75) for c in self.per_class if c.objects]
        rows.append((f"all, {self.images} images", self.ap, self.ap50, self.ap75))
        text = table(["", "AP", "AP50", "AP75"], rows, decimals=4)
        return printable("\n".join([text, *cap_notes(self.detection_cap)]))

    def to_dict(self) -> dict[str, Any]:
        """Plain data, as `yoloship eval --json` prints it: all but the curves and the matrix."""
        return {
            **{figure: getattr(self, figure) for figure in COCO_FIGURES},
            "images": self.images,
            "detection_cap": self.detection_cap,
            "best_f1": asdict(self.best_f1),
            "per_class": [asdict(each) for each in self.per_class],
        }


class Evaluator:
    """Collects the detections of each image of a split. An image never added has none."""

    def __init__(self, split: Split) -> None:
        self._split = split
        self._found: dict[int, Detections] = {}

    def add(self, sample_index: int, found: Detections) -> None:
        """Set an image's detections, whose class ids are the split's; those of -1 are dropped."""
        if not 0 <= sample_index < len(self._split.samples):
            raise IndexError(f"Split '{self._split.name}' has no sample {sample_index}.")
        if (found.class_id >= len(self._split.names)).any():
            raise ValueError("Class ids must be the split's: map them with `match_classes`.")
        order = np.argsort(-found.score, kind="stable")
        self._found[sample_index] = found[order[found.class_id[order] >= 0]]

    def result(self) -> Metrics:
        names = self._split.names
        nothing = Detections(
            np.empty((0, 4), np.float32),
            np.empty(0, np.float32),
            np.empty(0, np.int32),
            names,
            0,
            0,
        )
        scored = [
            (sample.published or sample, self._found.get(index, nothing))
            for index, sample in enumerate(self._split.samples)
        ]
        matches, cap = matching.match(scored), detection_cap(self._split)
        precision, ap, recall = _accumulate(matches, len(names), cap)
        by_iou = precision.mean(1)
        means = (ap[0], by_iou[IOU_50], by_iou[IOU_75], *ap[1:], *recall[0], *recall[1:, -1])
        figures: dict[str, Any] = {
            # Without any object even the overall figures are unknown; they count as 0.
            name: _mean(values) if "_" in name else _mean(values) or 0.0
            for name, values in zip(COCO_FIGURES, means, strict=True)
        }
        return Metrics(
            **figures,
            images=len(scored),
            names=names,
            detection_cap=cap,
            matches=matches,
            _precision=precision,
            _scored=scored,
        )


def detection_cap(split: Split) -> int:
    """COCO's, unless an image has more labels: even a perfect detector would then miss some."""
    counts = (np.count_nonzero(~(each.published or each).crowd) for each in split.samples)
    most = int(max(counts, default=0))
    return COCO_CAP if most <= COCO_CAP else CAP_PER_LABEL * most


def cap_notes(cap: int) -> list[str]:
    """What to tell the reader of a figure that is not COCO's own; nothing if it is."""
    note = (
        f"An image has {cap // CAP_PER_LABEL:,} labels, so up to {cap:,} boxes of a class are "
        f"scored in each image, not COCO's {COCO_CAP}."
    )
    return [note] if cap > COCO_CAP else []


def best_from_here(precision: NDArray[np.float64]) -> NDArray[np.float64]:
    """COCO's smoothing, along the last axis: the best precision at this recall or a higher one."""
    return np.maximum.accumulate(precision[..., ::-1], axis=-1)[..., ::-1]


def _accumulate(matches: Matches, class_count: int, cap: int) -> tuple[NDArray[np.float64], ...]:
    """Precision (IOUS, RECALLS, classes), AP (AREAS, classes) and recall (AREAS, 3, classes).

    Recall is at 1, 10 and `cap` detections. Where there is no object, each is -1.
    """
    precision = np.full((len(IOUS), len(RECALLS), class_count), -1.0)
    ap = np.full((len(AREAS), class_count), -1.0)
    recall = np.full((len(AREAS), 3, class_count), -1.0)
    truths, rows_of_class = matches.truths, matches.by_class(class_count, cap)
    for area, counted in enumerate(truths.counted):
        objects = np.bincount(truths.class_id[counted], minlength=class_count)
        for class_id in np.flatnonzero(objects):
            rows, count = rows_of_class[class_id], objects[class_id]
            outcomes = matches.outcome[area].take(rows, 1)
            curves = np.array([_curve(outcome, count) for outcome in outcomes])
            ap[area, class_id] = curves.mean()
            if area == 0:
                precision[..., class_id] = curves
            hits, rank = (outcomes == HIT).mean(0), matches.rank[rows]
            recall[area, :, class_id] = [hits[rank < most].sum() / count for most in (1, 10, cap)]
    return precision, ap, recall


def _curve(outcome: NDArray[np.int8], objects: int) -> NDArray[np.float64]:
    """Precision at each of `RECALLS`, for detections that are best first."""
    judged = np.flatnonzero(outcome[outcome != IGNORED] == HIT) + 1  # up to each hit
    right = np.arange(1, len(judged) + 1)
    return np.append(best_from_here(right / judged), 0)[np.searchsorted(right / objects, RECALLS)]


def _mean(figures: NDArray[np.float64]) -> float | None:
    known = figures[figures >= 0]
    return float(known.mean()) if len(known) else None


def _known(figure: float) -> float | None:
    """COCO writes -1 where there is nothing to find."""
    return float(figure) if figure >= 0 else None
