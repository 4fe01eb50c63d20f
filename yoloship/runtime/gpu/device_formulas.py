"""The shared formulas as device functions: the same code, over scalar exp, min and max."""

import math
from collections.abc import Callable
from types import FunctionType
from typing import Any

from numba import cuda

from yoloship.runtime import formulas

# Inlined, because numba needs a GPU present to compile a separate device function.
device_function: Callable[[Callable[..., Any]], Callable[..., Any]] = cuda.jit(
    device=True, inline="always"
)
_SCALAR_NAMES = {**vars(formulas), "exp": math.exp, "minimum": min, "maximum": max}


def _on_device(formula: Callable[..., Any]) -> Callable[..., Any]:
    return device_function(FunctionType(formula.__code__, _SCALAR_NAMES))


sigmoid = _on_device(formulas.sigmoid)
box_centre = _on_device(formulas.box_centre)
squared_size = _on_device(formulas.squared_size)
exp_size = _on_device(formulas.exp_size)
score = _on_device(formulas.score)
corners = _on_device(formulas.corners)
overlap_and_union = _on_device(formulas.overlap_and_union)
iou_exceeds = _on_device(formulas.iou_exceeds)
