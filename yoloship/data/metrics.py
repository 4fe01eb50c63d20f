"""COCO's figures for detections on a split, equal to those of pycocotools."""

from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from yoloship.data import matching
from yoloship.data.matching import OperatingPoint, Scored
from yoloship.data.records import Sample, Split
from yoloship.extras import explain_missing_extras
from yoloship.runtime.detections import Detections
from yoloship.text import printable, table

with explain_missing_extras():
    from faster_coco_eval import COCO, COCOeval_faster

RECALLS = np.linspace(0, 1, 101)  # where precision is sampled
# In the order of pycocotools' `stats`.
COCO_FIGURES = (
    *("ap", "ap50", "ap75", "ap_small", "ap_medium", "ap_large"),
    *("ar1", "ar10", "ar100", "ar_small", "ar_medium", "ar_large"),
)
_IOU_50, _IOU_75 = 0, 5  # among the thresholds 0.5, 0.55 ... 0.95
# A truth outside every size range is ignored yet matched by plain IoU: VOC's `difficult`.
_IGNORED_AREA = -1.0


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
    ar100: float
    ar_small: float | None
    ar_medium: float | None
    ar_large: float | None
    images: int
    names: tuple[str, ...]
    _precision: NDArray[np.float64] = field(repr=False)  # (IoUs, RECALLS, classes); -1: no object
    _scored: Scored = field(repr=False)

    @cached_property
    def per_class(self) -> list[ClassMetrics]:
        counted = [sample.class_id[~matching.ignored_truths(sample)] for sample, _ in self._scored]
        objects = np.bincount(np.concatenate(counted), minlength=len(self.names))
        by_iou = self._precision.mean(1).T
        return [
            ClassMetrics(name, int(count), *map(_known, (ap.mean(), ap[_IOU_50], ap[_IOU_75])))
            for name, count, ap in zip(self.names, objects, by_iou, strict=True)
        ]

    @cached_property
    def pr_curves(self) -> dict[str, NDArray[np.float64]]:
        """Precision at each of `RECALLS` at IoU 0.5, for the classes that have objects."""
        curves = zip(self.names, self._precision[_IOU_50].T, strict=True)
        return {name: curve for name, curve in curves if curve[0] >= 0}

    @cached_property
    def best_f1(self) -> OperatingPoint:
        """The confidence threshold with the best F1 at IoU 0.5."""
        return matching.best_f1(self._scored)

    @cached_property
    def confusion(self) -> NDArray[np.int64]:
        """Counts by (true, detected) class at `best_f1.conf`; the last index is the background."""
        return matching.confusion_matrix(self._scored, len(self.names), self.best_f1.conf)

    def __str__(self) -> str:
        rows = [(c.name, c.ap, c.ap50, c.ap75) for c in self.per_class if c.objects]
        rows.append((f"all, {self.images} images", self.ap, self.ap50, self.ap75))
        return printable(table(["", "AP", "AP50", "AP75"], rows, decimals=4))

    def to_dict(self) -> dict[str, Any]:
        """Plain data, as `yoloship eval --json` prints it: all but the curves and the matrix."""
        return {
            **{figure: getattr(self, figure) for figure in COCO_FIGURES},
            "images": self.images,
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
        truths = _coco([_truths(sample) for sample, _ in scored], len(names))
        detections = _coco([_detections(found) for _, found in scored], len(names))
        evaluation = COCOeval_faster(truths, detections, "bbox", print_function=lambda *_: None)
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
        figures: dict[str, Any] = {
            # Without any object even the overall figures are unknown; they count as 0.
            name: _known(value) if "_" in name else max(float(value), 0.0)
            for name, value in zip(COCO_FIGURES, evaluation.stats, strict=False)
        }
        precision = np.array(evaluation.eval["precision"][..., 0, -1])  # all sizes, 100 boxes
        return Metrics(
            **figures, images=len(scored), names=names, _precision=precision, _scored=scored
        )


# A field's name and its value for each box of an image.
_Columns = dict[str, NDArray[Any]]


def _truths(sample: Sample) -> _Columns:
    columns = _box_columns(sample.xyxy, sample.class_id)
    if sample.area is not None:
        columns["area"] = sample.area
    if sample.difficult is not None:
        columns["area"] = np.where(sample.difficult, _IGNORED_AREA, columns["area"])
    return {**columns, "iscrowd": sample.crowd.astype(int)}


def _detections(found: Detections) -> _Columns:
    return {**_box_columns(found.xyxy.astype(np.float64), found.class_id), "score": found.score}


def _box_columns(xyxy: NDArray[np.float64], class_id: NDArray[np.int32]) -> _Columns:
    sides = xyxy[:, 2:] - xyxy[:, :2]
    return {"bbox": np.hstack([xyxy[:, :2], sides]), "area": sides.prod(1), "category_id": class_id}


def _coco(images: list[_Columns], class_count: int) -> COCO:
    columns = {key: np.concatenate([image[key] for image in images]) for key in images[0]}
    columns["image_id"] = np.repeat(np.arange(len(images)), [len(i["area"]) for i in images])
    columns["id"] = np.arange(len(columns["area"])) + 1  # COCO's matching reads 0 as "no match"
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return COCO(
        {
            "images": [{"id": index} for index in range(len(images))],
            "categories": [{"id": index} for index in range(class_count)],
            "annotations": [dict(zip(columns, row, strict=True)) for row in rows],
        }
    )


def _known(figure: float) -> float | None:
    """COCO writes -1 where there is nothing to find."""
    return float(figure) if figure >= 0 else None
