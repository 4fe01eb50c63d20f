"""Pair detections with labels by COCO's rule. Memory follows the boxes, never classes x images."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from yoloship.data.records import Sample
from yoloship.runtime.detections import Detections

IOUS = np.linspace(0.5, 0.95, 10)
# All, small, medium and large, in square pixels. Both ends are included.
AREAS = np.array([(0, 1e10), (0, 32**2), (32**2, 96**2), (96**2, 1e10)])
WRONG, HIT, IGNORED = 0, 1, 2
NO_TRUTH = -1
MAX_PAIRS = 1 << 19  # of a detection and a label, compared at once
MAX_IN_TURN = 1 << 13  # detections served at once, each at every size and threshold

Scored = list[tuple[Sample, Detections]]  # detections best first
Indices = NDArray[np.intp]


@dataclass(frozen=True, eq=False)
class Truths:
    """The labels of all the images, one image after another."""

    image: Indices  # (T,)
    class_id: NDArray[np.int32]  # (T,)
    crowd: NDArray[np.bool_]  # (T,)
    counted: NDArray[np.bool_]  # (AREAS, T) in the size range, and neither crowd nor difficult


@dataclass(frozen=True, eq=False)
class Matches:
    """What became of each detection. They run image after image, best first in each."""

    image: Indices  # (D,)
    class_id: NDArray[np.int32]  # (D,)
    score: NDArray[np.float32]  # (D,)
    rank: Indices  # (D,) among those of its image and class, from 0
    outcome: NDArray[np.int8]  # (AREAS, IOUS, D) WRONG, HIT or IGNORED
    truth: Indices  # (D,) the row of `truths` that it took at IoU 0.5, or NO_TRUTH
    truths: Truths

    def by_class(self, class_count: int, cap: int) -> list[Indices]:
        """Each class's detections, best first, of which an image gives at most `cap`."""
        kept = np.flatnonzero(self.rank < cap)
        kept = kept[np.lexsort((-self.score[kept], self.class_id[kept]))]
        return np.split(kept, np.searchsorted(self.class_id[kept], np.arange(1, class_count)))


@dataclass(frozen=True)
class OperatingPoint:
    """What keeping the detections with a score above `conf` gives, over all classes."""

    conf: float
    f1: float
    precision: float
    recall: float


class _Pairs(NamedTuple):
    """Detections and labels that overlap enough to match."""

    detection: Indices
    truth: Indices
    iou: NDArray[np.float64]


def counted_labels(sample: Sample) -> NDArray[np.bool_]:
    return ~(sample.crowd if sample.difficult is None else sample.crowd | sample.difficult)


def match(images: Scored) -> Matches:
    """Best score first, each detection takes the free label of its class that it overlaps most."""
    truths, found = _truths([sample for sample, _ in images]), [boxes for _, boxes in images]
    image = np.repeat(np.arange(len(found)), list(map(len, found)))
    class_id = np.concatenate([boxes.class_id for boxes in found])
    group = image << 32 | class_id
    rank = _ranks(group)
    in_range = _in_ranges(np.concatenate([_areas(boxes.xyxy) for boxes in found]))
    # One that takes no label is wrong only in its own size range.
    outcome = np.where(in_range, np.int8(WRONG), np.int8(IGNORED))[:, None].repeat(len(IOUS), 1)
    truth = np.full(len(image), NO_TRUTH)
    pairs = _near_pairs(images, across_classes=False)
    for rows, taken in _take_in_turns(pairs, group, truths.counted, truths.crowd, IOUS):
        counted = truths.counted[np.arange(len(AREAS))[:, None, None], taken]
        matched = np.where(counted, HIT, IGNORED)
        outcome[..., rows] = np.where(taken == NO_TRUTH, outcome[..., rows], matched)
        truth[rows] = taken[0, 0]
    score = np.concatenate([boxes.score for boxes in found])
    return Matches(image, class_id, score, rank, outcome, truth, truths)


def best_f1(matches: Matches) -> OperatingPoint:
    outcome = matches.outcome[0, 0]
    scores = matches.score[outcome != IGNORED]
    order = np.argsort(-scores, kind="stable")
    scores, hits = scores[order], np.cumsum(outcome[outcome != IGNORED][order] == HIT)
    if not hits.any():
        return OperatingPoint(0.0, 0.0, 0.0, 0.0)
    truths = int(matches.truths.counted[0].sum())
    below = np.append(scores[1:], np.float32(0))
    # No threshold can part equal scores.
    f1 = np.where(scores > below, 2 * hits / (np.arange(1, len(hits) + 1) + truths), 0)
    last = int(f1.argmax())
    middle = (scores[last] + below[last]) / np.float32(2)
    conf = middle if middle < scores[last] else below[last]
    precision, recall = hits[last] / (last + 1), hits[last] / truths
    return OperatingPoint(float(conf), float(f1[last]), float(precision), float(recall))


def confusion_matrix(
    images: Scored, matches: Matches, class_count: int, conf: float
) -> NDArray[np.int64]:
    """Counts by (true class, detected class); the last row and column are the background.

    A detection that no label of its own class is left for may take one of another class.
    """
    truths, truth = matches.truths, matches.truth.copy()
    shown = (matches.score > conf) & (matches.outcome[0, 0] != IGNORED)
    missed = truths.counted[0].copy()
    missed[truth[shown & (truth != NO_TRUTH)]] = False
    pairs = _near_pairs(images, across_classes=True)
    left_over = (shown & (truth == NO_TRUTH))[pairs.detection] & missed[pairs.truth]
    pairs = _Pairs(pairs.detection[left_over], pairs.truth[left_over], pairs.iou[left_over])
    turns = _take_in_turns(pairs, matches.image, truths.counted[:1], truths.crowd, IOUS[:1])
    for rows, taken in turns:
        truth[rows] = taken[0, 0]
        missed[taken[taken != NO_TRUTH]] = False
    counts = np.zeros((class_count + 1, class_count + 1), np.int64)
    true_class = np.append(truths.class_id, class_count)  # NO_TRUTH indexes the background
    np.add.at(counts, (true_class[truth[shown]], matches.class_id[shown]), 1)
    np.add.at(counts[:, class_count], truths.class_id[missed], 1)
    return counts


def _truths(samples: list[Sample]) -> Truths:
    areas = [_areas(each.xyxy) if each.area is None else each.area for each in samples]
    return Truths(
        image=np.repeat(np.arange(len(samples)), list(map(len, areas))),
        class_id=np.concatenate([sample.class_id for sample in samples]),
        crowd=np.concatenate([sample.crowd for sample in samples]),
        counted=_in_ranges(np.concatenate(areas)) & np.concatenate([*map(counted_labels, samples)]),
    )


def _near_pairs(images: Scored, *, across_classes: bool) -> _Pairs:
    parts = [_Pairs(np.empty(0, np.intp), np.empty(0, np.intp), np.empty(0))]
    first_detection = first_truth = 0
    for sample, found in images:
        step = max(1, MAX_PAIRS // max(1, len(sample.xyxy)))
        for start in range(0, len(found), step):
            boxes, classes = found.xyxy[start : start + step], found.class_id[start : start + step]
            # Comparing left and right edges first leaves few pairs for the full formula.
            possible = (boxes[:, :1] < sample.xyxy[:, 2]) & (boxes[:, 2:3] > sample.xyxy[:, 0])
            if not across_classes:
                possible &= classes[:, None] == sample.class_id
            row, truth = np.nonzero(possible)
            iou = _overlaps(boxes[row], sample.xyxy[truth], sample.crowd[truth])
            near = iou >= IOUS[0]
            rows = first_detection + start + row[near]
            parts.append(_Pairs(rows, first_truth + truth[near], iou[near]))
        first_detection += len(found)
        first_truth += len(sample.xyxy)
    return _Pairs(*map(np.concatenate, zip(*parts, strict=True)))


def _take_in_turns(
    pairs: _Pairs,
    group: Indices,
    counted: NDArray[np.bool_],
    crowd: NDArray[np.bool_],
    thresholds: NDArray[np.float64],
) -> Iterator[tuple[Indices, Indices]]:
    """Yield detections, and the (size ranges, thresholds, detections) labels that they take.

    Only those of one `group` compete, so each turn serves the next detection of every group.
    """
    if not len(pairs.iou):
        return
    detections, of_pair = np.unique(pairs.detection, return_inverse=True)
    turn = _ranks(group[detections])[of_pair] << 32 | of_pair // MAX_IN_TURN
    # A detection's last pair is its best. Of equal overlaps, pycocotools takes the later label.
    order = np.lexsort((pairs.truth, pairs.iou, pairs.detection, turn))
    free = np.ones((len(counted), len(thresholds), len(crowd)), bool)
    for part in np.split(order, np.flatnonzero(np.diff(turn[order])) + 1):
        rows, starts = np.unique(pairs.detection[part], return_index=True)
        truth = pairs.truth[part]
        allowed = free[..., truth] & (pairs.iou[part] >= thresholds[:, None])
        # Any label that counts comes before any that is ignored.
        preference = np.arange(len(part)) + len(part) * counted[:, None, truth]
        best = np.maximum.reduceat(np.where(allowed, preference, -1), starts, axis=2)
        taken = np.where(best < 0, NO_TRUTH, truth[best % len(part)])
        area, threshold, _ = where = np.nonzero(best >= 0)
        free[area, threshold, taken[where]] = crowd[taken[where]]
        yield rows, taken


def _ranks(group: Indices) -> Indices:
    """How many earlier items share each one's group."""
    order = np.argsort(group, kind="stable")
    ranks, in_order = np.empty_like(order), group[order]
    ranks[order] = np.arange(len(order)) - np.searchsorted(in_order, in_order)
    return ranks


def _overlaps(
    boxes: NDArray[np.float32], truths: NDArray[np.float64], crowd: NDArray[np.bool_]
) -> NDArray[np.float64]:
    """IoU, pair by pair; against a crowd, the share of the detection inside it."""
    sides = np.minimum(boxes[:, 2:], truths[:, 2:]) - np.maximum(boxes[:, :2], truths[:, :2])
    shared, own = sides.clip(0).prod(1), _areas(boxes)
    union = np.where(crowd, own, own + _areas(truths) - shared)
    return np.divide(shared, union, out=np.zeros_like(shared), where=union > 0)


def _areas(xyxy: NDArray[np.floating[Any]]) -> NDArray[np.float64]:
    return (xyxy[:, 2:].astype(np.float64) - xyxy[:, :2]).prod(1)


def _in_ranges(areas: NDArray[np.float64]) -> NDArray[np.bool_]:
    return (areas >= AREAS[:, :1]) & (areas <= AREAS[:, 1:])
