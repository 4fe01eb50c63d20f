"""How well anchors cover a split's boxes, and anchors fitted to them."""

from typing import Literal

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from yoloship.artefact.manifest import Canvas
from yoloship.data.records import Split

MAX_RATIO = 4.0  # a box fits an anchor when neither side differs by this factor or more
GOOD_COVERAGE = 0.98
MIN_SIDE = 2.0  # pixels; a box under this on both sides is too small to steer a fit
FIT_BOXES = 10_000  # a seeded sample of this many pins a dozen anchors down well enough
CLUSTER_STARTS = 10
MUTATION_ROUNDS = 1000

Resize = Literal["letterbox", "stretch"]
Sizes = NDArray[np.float64]  # (N, 2) width and height in canvas pixels


def box_sizes(split: Split, canvas: Canvas, resize: Resize = "letterbox") -> Sizes:
    """The size of every box that is trained on, as the network sees it."""
    samples = split.samples
    if not samples:
        return np.empty((0, 2))
    scale = np.array([(canvas.width / s.width, canvas.height / s.height) for s in samples])
    if resize == "letterbox":
        scale = scale.min(1, keepdims=True)
    xyxy = np.concatenate([sample.xyxy for sample in samples])
    sizes = (xyxy[:, 2:] - xyxy[:, :2]) * scale.repeat([len(s.xyxy) for s in samples], 0)
    return sizes[~np.concatenate([sample.crowd for sample in samples])]


def anchor_coverage(
    split: Split, canvas: Canvas, resize: Resize, anchors: ArrayLike, max_ratio: float = MAX_RATIO
) -> float:
    """Best possible recall: the share of boxes that fit one of the (levels, anchors, 2)."""
    sizes = box_sizes(split, canvas, resize)
    fit = _best_fit(sizes.T, np.reshape(anchors, (-1, 2)))
    return float((fit > 1 / max_ratio).mean()) if len(sizes) else 1.0


def fit_anchors(
    split: Split,
    canvas: Canvas,
    resize: Resize,
    anchors: ArrayLike,
    max_ratio: float = MAX_RATIO,
    *,
    seed: int = 0,
) -> NDArray[np.float64]:
    """Anchors of the same shape, smallest first: k-means, then mutations that fit better."""
    given = np.array(anchors, np.float64)
    random = np.random.default_rng(seed)
    sizes = box_sizes(split, canvas, resize)
    sizes = random.permutation(sizes[sizes.max(1) >= MIN_SIDE])[:FIT_BOXES]
    if not len(sizes):
        return given
    sides = np.ascontiguousarray(sizes.T, np.float32)

    def fitness(candidate: Sizes) -> float:
        fit = _best_fit(sides, candidate)
        return float(fit[fit > 1 / max_ratio].sum())

    best = _cluster(sizes, given.size // 2, random).clip(MIN_SIDE)
    best_fitness = fitness(best)
    for _ in range(MUTATION_ROUNDS):
        step = 0.1 * random.random() * random.standard_normal(best.shape)
        candidate = (best * (1 + step * (random.random(best.shape) < 0.9))).clip(MIN_SIDE)
        if (score := fitness(candidate)) > best_fitness:
            best, best_fitness = candidate, score
    best = best.round(2)
    return best[np.argsort(best.prod(1), kind="stable")].reshape(given.shape)


def _best_fit(sides: NDArray[np.floating], anchors: Sizes) -> NDArray[np.floating]:
    """For (2, N) boxes, 1 / the worse side's ratio to the nearest anchor: 1 is a perfect fit."""
    best = np.zeros(sides.shape[1], sides.dtype)
    for anchor in anchors.astype(sides.dtype):
        ratio = sides / anchor[:, None]
        np.maximum(best, np.minimum(ratio, 1 / ratio).min(0), out=best)
    return best


def _cluster(sizes: Sizes, count: int, random: np.random.Generator) -> Sizes:
    """k-means on logarithms, since fit is a ratio; small boxes then weigh as much as large."""
    points = np.log(np.resize(sizes, (max(len(sizes), count), 2))).astype(np.float32)
    cv2.setRNGSeed(int(random.integers(1, 2**31)))
    stop = (cv2.TERM_CRITERIA_MAX_ITER | cv2.TERM_CRITERIA_EPS, 50, 1e-3)
    labels = np.empty((len(points), 1), np.int32)
    centres = cv2.kmeans(points, count, labels, stop, CLUSTER_STARTS, cv2.KMEANS_PP_CENTERS)[2]
    return np.exp(np.asarray(centres, np.float64))
