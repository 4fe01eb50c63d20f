"""The decode kernel: one thread a cell, most of which stop at the objectness."""

import math
from typing import Any

import numpy as np
from numba import cuda

from yoloship.artefact.manifest import BOX_FIELDS
from yoloship.runtime.decode import OBJECTNESS
from yoloship.runtime.formulas import ZERO
from yoloship.runtime.gpu import device_formulas as formulas
from yoloship.runtime.gpu import records as at
from yoloship.runtime.gpu.device_formulas import device_function


def decode_kernel(
    outputs: Any,
    slab_integers: Any,
    slab_floats: Any,
    classes: int,
    objectness_only: int,
    multi_label: int,
    thresholds: Any,
    boxes: Any,  # (images, cells, 4); written for survivors only
    cells: int,
    key_scores: Any,  # the keys, (images, capacity), as float32 words
    key_indices: Any,  # and as int32 words
    capacity: int,
    status: Any,
) -> None:
    """Grid: cells, slab, image. Keys arrive in any order; NMS orders them."""
    image, integers = cuda.blockIdx.z, cuda.blockIdx.y * at.SLAB_INTEGERS
    floats = cuda.blockIdx.y * at.SLAB_FLOATS
    rule, step = slab_integers[integers + at.RULE], slab_integers[integers + at.FIELD_STRIDE]
    slab = slab_integers[integers + at.OFFSET] + image * slab_integers[integers + at.IMAGE_STRIDE]

    for local in range(cuda.grid(1), slab_integers[integers + at.CELLS], cuda.gridsize(1)):
        first = slab + local * slab_integers[integers + at.CELL_STRIDE]
        objectness = np.float32(outputs[first + OBJECTNESS * step])
        if not math.isfinite(objectness):
            status[image * at.STATUS_WORDS + at.NON_FINITE] = 1
        if not objectness > thresholds[at.FLOOR]:
            continue

        # No branch in this loop, so that its loads overlap. `taint` is NaN after any NaN or inf.
        x, y = np.float32(outputs[first]), np.float32(outputs[first + step])
        width, height = np.float32(outputs[first + 2 * step]), np.float32(outputs[first + 3 * step])
        taint = x * ZERO + y * ZERO + width * ZERO + height * ZERO
        best, best_class = np.float32(outputs[first + BOX_FIELDS * step]), 0
        for class_id in range(classes):
            value = np.float32(outputs[first + (BOX_FIELDS + class_id) * step])
            taint += value * ZERO
            best_class = class_id if value > best else best_class
            best = value if value > best else best
        if taint != ZERO:
            status[image * at.STATUS_WORDS + at.NON_FINITE] = 1
            continue

        if rule != at.DECODED_RULE:
            objectness = formulas.sigmoid(objectness)
            columns = slab_integers[integers + at.COLUMNS]
            stride, scale = slab_floats[floats + at.STRIDE], slab_floats[floats + at.SCALE_XY]
            x = formulas.box_centre(formulas.sigmoid(x), np.float32(local % columns), stride, scale)
            y = formulas.box_centre(
                formulas.sigmoid(y), np.float32(local // columns), stride, scale
            )
            width = _side(width, slab_floats[floats + at.ANCHOR_WIDTH], rule)
            height = _side(height, slab_floats[floats + at.ANCHOR_HEIGHT], rule)
        cell = slab_integers[integers + at.FIRST_CELL] + local
        corners = formulas.corners(x, y, width, height)
        for edge in range(4):
            boxes[(image * cells + cell) * 4 + edge] = corners[edge]

        start, stop = (0, classes) if multi_label else (best_class, best_class + 1)
        for class_id in range(start, stop):
            value = np.float32(outputs[first + (BOX_FIELDS + class_id) * step])
            probability = value if rule == at.DECODED_RULE else formulas.sigmoid(value)
            score = formulas.score(objectness, probability, objectness_only)
            if score > thresholds[at.CLASS_FLOORS + class_id]:
                place = cuda.atomic.add(status, image * at.STATUS_WORDS + at.CANDIDATES, 1)
                word = 2 * (image * capacity + place)  # little-endian: the low word comes first
                key_indices[word] = at.LAST_INDEX - (cell * classes + class_id)
                key_scores[word + 1] = score


@device_function
def _side(logit: Any, anchor: Any, rule: int) -> Any:
    if rule == at.EXP_RULE:
        return formulas.exp_size(logit, anchor)
    return formulas.squared_size(formulas.sigmoid(logit), anchor)
