"""Exact, deterministic greedy NMS on the CPU, a block of candidates at a time."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from yoloship.runtime import formulas
from yoloship.runtime.decode import Candidates, Floats
from yoloship.runtime.detections import Detections, Settings
from yoloship.runtime.letterbox import Placement

BLOCK = 192  # candidates compared at once; memory is BLOCK x kept, never candidates squared
FEW = 40  # up to so many, NumPy's calls cost more than their arithmetic, so fewer are made
_FORWARD = np.triu(np.ones((BLOCK, BLOCK), bool), 1)  # a box suppresses only those after it


class Kept(NamedTuple):
    """The boxes that survive, best first, still in canvas pixels."""

    xyxy: Floats
    score: Floats
    class_id: NDArray[np.int32]
    capped: bool

    def in_source(self, at: Placement, names: tuple[str, ...]) -> Detections:
        size = at.source_width, at.source_height
        xyxy = at.to_source(self.xyxy)
        return Detections(xyxy, self.score, self.class_id, names, *size, self.capped)


def nms(candidates: Candidates, settings: Settings) -> Kept:
    """Keep each box, by falling score, that no kept box of its class overlaps.

    Equal scores go to the lower index.
    """
    order = _best_first(candidates.score, settings.max_candidates)
    boxes = np.ascontiguousarray(candidates.xyxy.take(candidates.cell[order], 0).T)  # (4, N)
    classes = candidates.class_id[order].astype(np.int32)
    groups = np.zeros_like(classes) if settings.agnostic else classes
    if settings.iou == 1:  # no overlap exceeds that
        kept = np.arange(len(order))
    else:
        kept = (_keep_of_few if len(order) <= FEW else _keep_by_blocks)(boxes, groups, settings)
    kept = kept[: settings.max_detections]
    examined = kept[-1] + 1 if len(kept) == settings.max_detections else len(order)
    capped = bool(examined < len(candidates.score))
    return Kept(boxes.T[kept], candidates.score[order[kept]], classes[kept], capped)


def _keep_of_few(boxes: Floats, groups: np.ndarray, settings: Settings) -> NDArray[np.intp]:
    alive = np.ones(len(groups), bool)
    if len(groups) > 1:
        areas = formulas.overlap_and_union(boxes[:, :, None], boxes[:, None])
        clash = formulas.iou_exceeds(areas, np.float32(settings.iou)) & (groups[:, None] == groups)
        for stronger, weaker in zip(*(side.tolist() for side in clash.nonzero()), strict=True):
            if stronger < weaker and alive[stronger]:
                alive[weaker] = False
    return alive.nonzero()[0]


def _keep_by_blocks(boxes: Floats, groups: np.ndarray, settings: Settings) -> NDArray[np.intp]:
    threshold = np.float32(settings.iou)

    def clashes(earlier: NDArray[np.intp], later: NDArray[np.intp]) -> tuple[np.ndarray, ...]:
        """Positions (i, j) where earlier[i] would suppress later[j]."""
        first, second = boxes.take(earlier, 1), boxes.take(later, 1)
        possible = groups[earlier, None] == groups[later]
        if earlier is later:
            possible &= _FORWARD[: len(later), : len(later)]
        # Comparing left and right edges first leaves few pairs for the full formula.
        possible &= first[0, :, None] < second[2]
        possible &= first[2, :, None] > second[0]
        pairs = np.flatnonzero(possible)
        j = pairs - (i := pairs // max(len(later), 1)) * len(later)  # np.divmod is far slower
        areas = formulas.overlap_and_union(first.take(i, 1), second.take(j, 1))
        hit = np.flatnonzero(formulas.iou_exceeds(areas, threshold))
        return i[hit], j[hit]

    kept = np.empty(0, np.intp)
    for start in range(0, len(groups), BLOCK):
        block = np.arange(start, min(start + BLOCK, len(groups)))
        if len(kept):
            block = np.delete(block, clashes(kept, block)[1])
        kept = np.concatenate([kept, block[_greedy_survivors(len(block), *clashes(block, block))]])
        if len(kept) >= settings.max_detections:
            break
    return kept


def _best_first(score: Floats, limit: int) -> NDArray[np.intp]:
    """Indices of the `limit` best scores, by falling score and then rising index."""
    if len(score) <= FEW:
        return (-score).argsort(kind="stable")[:limit]
    # Non-negative floats order like their bits, so one integer holds both criteria.
    keys = (-score.view(np.int32).astype(np.int64) << 32) | np.arange(len(score))
    if len(keys) > limit:
        keys = np.partition(keys, limit)[:limit]
    return np.sort(keys) & 0xFFFFFFFF


def _greedy_survivors(count: int, stronger: np.ndarray, weaker: np.ndarray) -> NDArray[np.bool_]:
    """Solve "a box lives unless a living box suppresses it".

    Suppression only points forward, so each round settles at least one more box, and the one
    fixed point is the greedy result. A few rounds are typical.
    """
    alive = np.ones(count, bool)
    while True:
        following = np.ones(count, bool)
        following[weaker[alive[stronger]]] = False
        if np.array_equal(following, alive):
            return alive
        alive = following
