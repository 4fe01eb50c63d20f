"""What follows a convolution, in one pass: bias, activation, and its place in a concat."""

from typing import Any

import numpy as np
from numba import cuda

from yoloship.runtime.formulas import ZERO
from yoloship.runtime.gpu import device_formulas as formulas

PIXELS_EACH = 8  # a thread loads this many before it stores any, to keep memory busy


def epilogue_kernel(
    source: Any,  # each tensor is channels-last: (pixels, pitch), of which `channels` are used
    source_pitch: int,
    bias: Any,
    silu: int,
    slope: float,  # below zero, without `silu`; 1 is no activation
    alone: Any,
    alone_pitch: int,  # 0: nothing reads the result alone
    joined: Any,
    joined_pitch: int,  # 0: it is part of no concat
    pixels: int,
    channels: int,
) -> None:
    values = cuda.local.array(PIXELS_EACH, np.float32)
    span = (pixels + PIXELS_EACH - 1) // PIXELS_EACH
    for lane in range(cuda.grid(1), span * channels, cuda.gridsize(1)):
        first = np.int64(np.uint64(lane) // np.uint64(channels))  # unsigned divides faster
        channel = lane - first * channels
        shift = np.float32(bias[channel])
        for step in range(PIXELS_EACH):
            pixel = min(first + step * span, pixels - 1)
            values[step] = np.float32(source[pixel * source_pitch + channel]) + shift
        for step in range(PIXELS_EACH):
            pixel, value = first + step * span, values[step]
            if silu:
                value *= formulas.sigmoid(value)
            elif value < ZERO:
                value *= slope
            if pixel < pixels and alone_pitch:
                alone[pixel * alone_pitch + channel] = value
            if pixel < pixels and joined_pitch:
                joined[pixel * joined_pitch + channel] = value
