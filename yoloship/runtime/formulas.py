"""The box, score and IoU arithmetic, written once.

NumPy calls these on arrays and the GPU kernels on scalars. Constants are float32 because a bare
Python float would make a kernel compute in double precision.
"""

from typing import Any

import numpy as np
from numpy import exp, maximum, minimum  # the kernels swap these three for scalar forms

Real = Any  # a float32 array or scalar

ZERO, HALF, ONE, TWO = (np.float32(value) for value in (0, 0.5, 1, 2))
MAX_EXPONENT = np.float32(30)  # keeps exp(), and the area of two such sides, finite in float32
MAX_LOGIT = np.float32(80)


def sigmoid(logit: Real) -> Real:
    return ONE / (ONE + exp(minimum(-logit, MAX_LOGIT)))


def box_centre(activated: Real, cell: Real, stride: Real, scale_xy: Real) -> Real:
    """Centre on one axis in canvas pixels, from sigmoid(logit) and the cell's index."""
    return (scale_xy * activated - (scale_xy - ONE) * HALF + cell) * stride


def squared_size(activated: Real, anchor: Real) -> Real:
    """YOLOv7's side length, from sigmoid(logit)."""
    doubled = TWO * activated
    return doubled * doubled * anchor


def exp_size(logit: Real, anchor: Real) -> Real:
    """YOLOv3's side length."""
    return exp(minimum(logit, MAX_EXPONENT)) * anchor


def score(objectness: Real, probability: Real, objectness_only: Real) -> Real:
    """`objectness_only` is for one-class models, whose class output was never trained."""
    return objectness if objectness_only else objectness * probability


def corners(x: Real, y: Real, width: Real, height: Real) -> tuple[Real, Real, Real, Real]:
    return x - width * HALF, y - height * HALF, x + width * HALF, y + height * HALF


def overlap_and_union(a: Real, b: Real) -> tuple[Real, Real]:
    """Areas shared and covered by two boxes, each indexable as x1, y1, x2, y2."""
    width = maximum(minimum(a[2], b[2]) - maximum(a[0], b[0]), ZERO)
    height = maximum(minimum(a[3], b[3]) - maximum(a[1], b[1]), ZERO)
    overlap = width * height
    return overlap, (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - overlap


def iou_exceeds(areas: tuple[Real, Real], threshold: Real) -> Real:
    """Test `overlap_and_union` without dividing, so that boxes of no area never suppress."""
    return areas[0] > threshold * areas[1]
