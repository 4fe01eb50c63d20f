"""The NMS kernel: exact, deterministic and greedy, with one block for each image.

Each round takes the best keys not yet examined, at most one a thread, sorts them, drops those that
a kept box suppresses, and walks the rest in order. It stops at either cap, so it never sorts more
candidates than it needs.
"""

from typing import Any

import numpy as np
from numba import cuda

from yoloship.runtime.gpu import device_formulas as formulas
from yoloship.runtime.gpu import records as at
from yoloship.runtime.gpu.device_formulas import device_function

MAX_THREADS = 1024
BOX_WORDS = 4 * MAX_THREADS
DIGIT_BITS = 8
DIGITS = 1 << DIGIT_BITS
ABOVE_ALL_KEYS = 2**63 - 1


def nms_kernel(
    keys: Any,  # (images, capacity)
    capacity: int,
    boxes: Any,  # (images, cells, 4)
    cells: int,
    classes: int,
    thresholds: Any,
    caps: Any,  # the same words as int32
    status: Any,
    kept_keys: Any,  # (images, kept_rows), as are the next two
    kept_boxes: Any,
    kept_classes: Any,
    kept_rows: int,
) -> None:
    gathered = cuda.shared.array(MAX_THREADS, np.int64)
    ranked = cuda.shared.array(MAX_THREADS, np.int64)
    ranked_boxes = cuda.shared.array(BOX_WORDS, np.float32)
    living_class = cuda.shared.array(MAX_THREADS, np.int32)  # -1 once suppressed
    histogram = cuda.shared.array(DIGITS, np.int32)
    tally = cuda.shared.array(2, np.int32)

    image, thread, threads = cuda.blockIdx.x, cuda.threadIdx.x, cuda.blockDim.x
    first_key, first_kept = image * capacity, image * kept_rows
    total = np.int64(status[image * at.STATUS_WORDS + at.CANDIDATES])
    budget, iou = min(total, np.int64(caps[at.MAX_CANDIDATES])), thresholds[at.IOU]
    max_detections, agnostic = np.int64(caps[at.MAX_DETECTIONS]), caps[at.AGNOSTIC] != 0
    examined, kept, ceiling = 0, 0, ABOVE_ALL_KEYS

    while examined < budget and kept < max_detections:
        floor = 0
        if total - examined > threads:
            floor = _round_floor(keys, first_key, total, ceiling, histogram, tally)
        if thread == 0:
            tally[0] = 0
        cuda.syncthreads()
        for index in range(thread, total, threads):
            key = keys[first_key + index]
            if floor <= key < ceiling:
                gathered[cuda.atomic.add(tally, 0, 1)] = key
        cuda.syncthreads()

        count = np.int64(tally[0])
        if thread < count:
            key, rank = gathered[thread], 0
            for other in range(count):
                rank += gathered[other] > key
            ranked[rank] = key
        cuda.syncthreads()

        count = min(count, budget - examined)
        mine = at.LAST_INDEX - (ranked[min(thread, count - 1)] & at.LAST_INDEX)
        box, my_class = _box(boxes, image * cells + mine // classes), mine % classes
        alive = thread < count
        if alive:
            for other in range(first_kept, first_kept + kept):
                rival = agnostic or kept_classes[other] == my_class
                if rival and _suppresses(_box(kept_boxes, other), box, iou):
                    alive = False
                    break
            living_class[thread] = my_class if alive else -1
            _store(ranked_boxes, thread, box)
        cuda.syncthreads()

        # Every thread walks the same entries: between barriers, only later ones change.
        walked = 0
        while walked < count and kept < max_detections:
            winner_class = living_class[walked]
            if winner_class >= 0:
                if thread == walked:
                    kept_keys[first_kept + kept] = ranked[thread]
                    kept_classes[first_kept + kept] = my_class
                    _store(kept_boxes, first_kept + kept, box)
                rival = alive and thread > walked and (agnostic or my_class == winner_class)
                if rival and _suppresses(_box(ranked_boxes, walked), box, iou):
                    alive = False
                    living_class[thread] = -1
                kept += 1
                cuda.syncthreads()
            walked += 1
        examined, ceiling = examined + walked, floor
        cuda.syncthreads()

    if thread == 0:
        status[image * at.STATUS_WORDS + at.KEPT] = kept
        status[image * at.STATUS_WORDS + at.EXAMINED] = examined


@device_function
def _round_floor(
    keys: Any, first: int, total: int, ceiling: int, histogram: Any, tally: Any
) -> Any:
    """Radix select: a key such that those from it up to `ceiling` fill half a block or more.

    More than a block of keys must lie under `ceiling`.
    """
    thread, threads = cuda.threadIdx.x, cuda.blockDim.x
    prefix, taken, shift = np.int64(0), np.int64(0), 64
    while 2 * taken < threads:  # keys are distinct, so the last digit always fills the block
        shift -= DIGIT_BITS
        for digit in range(thread, DIGITS, threads):
            histogram[digit] = 0
        cuda.syncthreads()
        for index in range(thread, total, threads):
            key = keys[first + index]
            if key < ceiling and key >> shift >> DIGIT_BITS == prefix:
                cuda.atomic.add(histogram, (key >> shift) & (DIGITS - 1), 1)
        cuda.syncthreads()
        if thread == 0:
            digit = DIGITS - 1
            while taken + histogram[digit] <= threads:
                taken += histogram[digit]
                digit -= 1
            tally[0], tally[1] = digit, taken
        cuda.syncthreads()
        prefix, taken = (prefix << DIGIT_BITS) + np.int64(tally[0]), np.int64(tally[1])
        cuda.syncthreads()
    return (prefix + 1) << shift


@device_function
def _box(boxes: Any, row: int) -> tuple[Any, Any, Any, Any]:
    return boxes[4 * row], boxes[4 * row + 1], boxes[4 * row + 2], boxes[4 * row + 3]


@device_function
def _store(boxes: Any, row: int, box: Any) -> None:
    boxes[4 * row], boxes[4 * row + 1], boxes[4 * row + 2], boxes[4 * row + 3] = box


@device_function
def _suppresses(winner: Any, box: Any, iou: Any) -> Any:
    return formulas.iou_exceeds(formulas.overlap_and_union(winner, box), iou)
