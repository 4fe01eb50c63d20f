"""How far a difference in AP can be trusted: a paired bootstrap over images.

Both models are scored on the same random draws of the images, so the luck of which images are
hard cancels. A draw only weights the matches that were already made.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from yoloship.data.matching import HIT, IGNORED, Indices
from yoloship.data.metrics import IOU_50, IOU_75, RECALLS, Metrics, best_from_here

CONFIDENCE = 0.9
DRAWS = 1000
MAX_CELLS = 1 << 20  # draws times detections, held at once
_THRESHOLDS = {"ap": slice(None), "ap50": [IOU_50], "ap75": [IOU_75]}

Figure = Literal["ap", "ap50", "ap75"]
Floats = NDArray[np.float64]


class Loss(NamedTuple):
    """How far a figure falls, and the 90% interval of that. A gain is negative."""

    value: float
    low: float
    high: float


@dataclass(frozen=True, eq=False)
class Resampled:
    """One model's figure on the images as they are (row 0), and then on each draw of them."""

    overall: Floats  # (1 + draws,) NaN where a draw holds no object
    per_class: Floats  # (1 + draws, classes) NaN where it holds none of that class
    objects: Floats  # (1 + draws, classes)

    @property
    def value(self) -> float:
        return float(np.nan_to_num(self.overall[0]))


def draw_images(images: int, draws: int = DRAWS, seed: int = 0) -> NDArray[np.float32]:
    """(1 + draws, images): how often each draw holds each image. Row 0 holds each once."""
    random, counts = np.random.default_rng(seed), np.ones((1 + draws, images), np.float32)
    for row in counts[1:]:
        row[:] = np.bincount(random.integers(images, size=images), minlength=images)
    return counts


def resample(
    metrics: Metrics,
    figure: Figure = "ap",
    *,
    by_objects: bool = False,
    draws: int = DRAWS,
    seed: int = 0,
) -> Resampled:
    """Score seeded draws of the images. `by_objects` weights each class by its labels."""
    matches, truths, classes = metrics.matches, metrics.matches.truths, len(metrics.names)
    weights = draw_images(metrics.images, draws, seed)
    objects, ap = np.zeros((len(weights), classes)), np.full((len(weights), classes), np.nan)
    outcomes = matches.outcome[0][_THRESHOLDS[figure]]
    for class_id, rows in enumerate(matches.by_class(classes, metrics.detection_cap)):
        labelled = truths.image[truths.counted[0] & (truths.class_id == class_id)]
        if not len(labelled):
            continue
        # What follows the last hit cannot change AP.
        rows = rows[: np.flatnonzero((outcomes[:, rows] == HIT).any(0)).max(initial=-1) + 1]
        outcome, image = outcomes[:, rows], matches.image[rows]
        step = max(1, MAX_CELLS // max(len(rows), len(labelled)))
        for start in range(0, len(weights), step):
            part = slice(start, start + step)
            objects[part, class_id] = present = weights[part].take(labelled, 1).sum(1)
            ap[part, class_id] = _weighted_ap(outcome, image, weights[part], present)
    ap[objects == 0] = np.nan
    shares = objects if by_objects else objects > 0
    with np.errstate(invalid="ignore"):
        return Resampled(np.nansum(ap * shares, axis=1) / shares.sum(1), ap, objects)


def paired_loss(reference: Resampled, other: Resampled, class_id: int | None = None) -> Loss:
    """What `other` loses, overall or on one class. Both must come from one split and one seed."""
    if not np.array_equal(reference.objects, other.objects):
        raise ValueError("A paired interval needs the same images, labels and draws on both sides.")
    if class_id is None:
        losses = reference.overall - other.overall
    else:
        losses = reference.per_class[:, class_id] - other.per_class[:, class_id]
    if np.isnan(losses[0]):
        raise ValueError("Without labels there is no AP to compare.")
    low, high = np.nanquantile(losses[1:], [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    return Loss(float(losses[0]), float(low), float(high))


def _weighted_ap(
    outcomes: NDArray[np.int8], image: Indices, weights: NDArray[np.float32], objects: Floats
) -> Floats:
    """(draws,) one class's AP, from the (thresholds, D) outcomes of its detections, best first."""
    of_detection = weights.take(image, 1)
    seen, total = of_detection.cumsum(1), np.zeros(len(weights))
    for outcome in outcomes:
        hits, ignored = np.flatnonzero(outcome == HIT), np.flatnonzero(outcome == IGNORED)
        right, judged = of_detection.take(hits, 1).cumsum(1, np.float64), seen.take(hits, 1)
        if len(ignored):
            passed_over = np.pad(of_detection.take(ignored, 1).cumsum(1), ((0, 0), (1, 0)))
            judged -= passed_over.take(np.searchsorted(ignored, hits), 1)
        reached = np.searchsorted(RECALLS, right / objects.clip(1)[:, None], "right")
        # Each hit gives its precision to the recall points that it is the first to reach.
        total += (best_from_here(right / judged.clip(1)) * np.diff(reached, prepend=0)).sum(1)
    return total / (len(outcomes) * len(RECALLS))
