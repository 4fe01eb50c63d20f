"""The slots that may predict each target.

A slot is one anchor of one cell. The list depends on the labels alone, so it is built on the host:
every size is then known there, and the loss never waits for a GPU.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from yoloship.artefact.manifest import Level

Targets = NDArray[np.float32]  # (T, 6): image, class, centre x, y, width, height; 0 to 1
Indices = NDArray[np.int64]

# The own cell, then its neighbours to the left, above, to the right and below, as (x, y).
_DIRECTIONS = np.array([(0, 0), (-1, 0), (0, -1), (1, 0), (0, 1)], np.float32)


class Candidates(NamedTuple):
    """Entries, sorted by image, level, direction, anchor and target. A slot may recur."""

    slots: Indices  # (5, S) level, image, anchor, row, column of each distinct slot, sorted
    slot: Indices  # (E,) column of `slots`
    proposer: Indices  # (E,) row of the targets


def worst_ratios(sizes: np.ndarray, anchors: np.ndarray) -> np.ndarray:
    """(anchors, boxes): the larger factor by which a box's two sides differ from an anchor's."""
    ratio = np.maximum(sizes, 1e-6)[None] / anchors[:, None]
    return np.maximum(ratio, 1 / ratio).max(axis=2)


def find_candidates(
    targets: Targets,
    levels: Sequence[Level],
    grids: Sequence[tuple[int, int]],
    reaches: Sequence[float],
    anchor_ratio: float,
    match_all: bool = False,
) -> Candidates:
    """Pair each target with the anchors that it fits, in its own cell and those within reach.

    `grids` are (rows, columns); `reaches` are in cells. With `match_all`, a target that fits no
    anchor takes its nearest.
    """
    cells = [np.array(grid[::-1], np.float32) for grid in grids]
    ratios = [
        worst_ratios(targets[:, 4:] * size, np.array(level.anchors, np.float32) / level.stride)
        for level, size in zip(levels, cells, strict=True)
    ]
    nearest = np.concatenate(ratios).min(axis=0) if match_all else 0
    parts = []
    for number, (ratio, size, reach) in enumerate(zip(ratios, cells, reaches, strict=True)):
        centre = targets[:, 2:4] * size
        to_edges = np.concatenate([centre, size - centre], axis=1).T  # left, top, right, bottom
        near = np.concatenate(
            [np.ones((1, len(targets)), bool), (to_edges % 1 < reach) & (to_edges > 1)]
        )
        fits = (ratio < anchor_ratio) | (ratio <= nearest)
        direction, anchor, target = np.nonzero(near[:, None] & fits)
        cell = np.floor(centre[target] + np.float32(reach) * _DIRECTIONS[direction])
        column, row = cell.clip(0, size - 1).T
        level = np.full_like(target, number)
        parts.append(np.stack([level, targets[target, 0], anchor, row, column, target]))
    entries = np.concatenate(parts, axis=1).astype(np.int64)
    entries = entries[:, np.argsort(entries[1], kind="stable")]
    keys = np.ravel_multi_index(tuple(entries[:5]), tuple(entries[:5].max(axis=1, initial=0) + 1))
    _, first, slot = np.unique(keys, return_index=True, return_inverse=True)
    return Candidates(entries[:5, first], slot, entries[5])
