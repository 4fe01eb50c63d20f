"""Find the boxes that may overlap each target, without comparing every pair."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from yoloship.train.candidates import Indices

GROUP = 32  # targets: smaller groups have fewer neighbours, but each costs some fifty calls

Corners = NDArray[np.float32]  # (4, N) left, top, right, bottom


def neighbourhoods(targets: Corners, boxes: Corners) -> Iterator[tuple[Indices, Indices]]:
    """Yield groups of targets that lie together, each with the boxes that reach into its bounds.

    It is a k-d tree over all four edges, so large targets are also parted from small ones.
    """
    pending = [(np.arange(targets.shape[1]), np.arange(boxes.shape[1]))]
    while pending:
        group, near = pending.pop()
        ours, theirs = targets.take(group, 1), boxes.take(near, 1)
        low, high = ours.min(1, keepdims=True), ours.max(1, keepdims=True)
        near = near[((theirs[:2] < high[2:]) & (theirs[2:] > low[:2])).all(0)]
        if len(group) <= GROUP:
            yield group, near
        else:
            in_order = group[np.argsort(ours[(high - low).argmax()], kind="stable")]
            pending += [(half, near) for half in np.array_split(in_order, 2)]
