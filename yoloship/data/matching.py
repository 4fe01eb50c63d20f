"""Pair detections with truths at IoU 0.5, for the figures that COCO's evaluation does not give."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from yoloship.data.records import Sample
from yoloship.runtime.detections import Detections

MATCH_IOU = 0.5
UNMATCHED, IGNORED = -1, -2

Scored = list[tuple[Sample, Detections]]  # detections best first


@dataclass(frozen=True)
class OperatingPoint:
    """What keeping the detections with a score above `conf` gives, over all classes."""

    conf: float
    f1: float
    precision: float
    recall: float


def ignored_truths(sample: Sample) -> NDArray[np.bool_]:
    return sample.crowd if sample.difficult is None else sample.crowd | sample.difficult


def best_f1(images: Scored) -> OperatingPoint:
    matches = np.concatenate([_match(*image, across_classes=False) for image in images])
    scores = np.concatenate([found.score for _, found in images])[matches != IGNORED]
    order = np.argsort(-scores, kind="stable")
    scores, hits = scores[order], np.cumsum(matches[matches != IGNORED][order] >= 0)
    if not hits.any():
        return OperatingPoint(0.0, 0.0, 0.0, 0.0)
    truths = sum(int((~ignored_truths(sample)).sum()) for sample, _ in images)
    below = np.append(scores[1:], np.float32(0))
    # No threshold can part equal scores.
    f1 = np.where(scores > below, 2 * hits / (np.arange(1, len(hits) + 1) + truths), 0)
    last = int(f1.argmax())
    middle = (scores[last] + below[last]) / np.float32(2)
    conf = middle if middle < scores[last] else below[last]
    precision, recall = hits[last] / (last + 1), hits[last] / truths
    return OperatingPoint(float(conf), float(f1[last]), float(precision), float(recall))


def confusion_matrix(images: Scored, class_count: int, conf: float) -> NDArray[np.int64]:
    """Counts by (true class, detected class); the last row and column are the background."""
    counts = np.zeros((class_count + 1, class_count + 1), np.int64)
    for sample, all_found in images:
        found = all_found[all_found.score > conf]
        matches = _match(sample, found, across_classes=True)
        true_class = np.append(sample.class_id, class_count)  # UNMATCHED indexes the background
        counted = matches != IGNORED
        np.add.at(counts, (true_class[matches[counted]], found.class_id[counted]), 1)
        missed = ~ignored_truths(sample)
        missed[matches[matches >= 0]] = False
        np.add.at(counts[:, class_count], sample.class_id[missed], 1)
    return counts


def _match(sample: Sample, found: Detections, *, across_classes: bool) -> NDArray[np.intp]:
    """Each detection's truth, by COCO's rule: best score first, to the best free truth.

    With `across_classes`, those left over may then take a truth of another class.
    """
    overlap = _overlaps(sample, found)
    near, ignored = overlap >= MATCH_IOU, ignored_truths(sample)
    same_class = found.class_id[:, None] == sample.class_id
    matches = np.full(len(found), UNMATCHED)
    free = np.ones(len(ignored), bool)
    for allowed in [near & same_class, near & ~ignored][: 1 + across_classes]:
        for row in np.flatnonzero(allowed.any(1) & (matches == UNMATCHED)):
            # Any truth that counts comes before any that is ignored.
            preference = np.where(allowed[row] & free, overlap[row] + ~ignored, 0)
            if preference[truth := preference.argmax()]:
                matches[row] = IGNORED if ignored[truth] else truth
                free[truth] = sample.crowd[truth]
    return matches


def _overlaps(sample: Sample, found: Detections) -> NDArray[np.float64]:
    """(detections, truths) IoU; against a crowd, the share of the detection inside it."""
    boxes, truths = found.xyxy.astype(np.float64)[:, None], sample.xyxy
    sides = np.minimum(boxes[..., 2:], truths[:, 2:]) - np.maximum(boxes[..., :2], truths[:, :2])
    shared = sides.clip(0).prod(-1)
    box_area, truth_area = ((xyxy[..., 2:] - xyxy[..., :2]).prod(-1) for xyxy in (boxes, truths))
    union = np.where(sample.crowd, box_area, box_area + truth_area - shared)
    return np.divide(shared, union, out=np.zeros_like(shared), where=union > 0)
