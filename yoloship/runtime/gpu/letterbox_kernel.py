"""The letterbox kernel: uint8 BGR of any strides to the network's RGB planes."""

from typing import Any

import numpy as np
from numba import cuda

from yoloship.runtime.formulas import HALF
from yoloship.runtime.gpu.device_formulas import device_function
from yoloship.runtime.letterbox import PIXEL_SCALE


def taps(index: Any, source_size: Any, placed_size: Any) -> tuple[Any, Any]:
    """The source pixel before a placed pixel's centre, and the distance past it.

    Centres are aligned as in OpenCV. The distance is in 1 / (2 * placed_size) of a pixel, which
    keeps it exact; the pixel is -1 at an enlarged image's edge.
    """
    position = (2 * index + 1) * source_size - placed_size
    return position // (2 * placed_size), position % (2 * placed_size)


_taps = device_function(taps)


def letterbox_kernel(
    pixels: Any,
    row_stride: int,
    column_stride: int,
    channel_stride: int,
    source_width: int,
    source_height: int,
    picked_rows: int,  # 0: `pixels` is the whole image; else the 1 or 2 rows that each row blends
    left: int,
    top: int,
    width: int,
    height: int,
    canvas: Any,
    canvas_width: int,
    canvas_height: int,
    pad_value: float,
) -> None:
    plane = canvas_width * canvas_height
    for pixel in range(cuda.grid(1), plane, cuda.gridsize(1)):
        x, y = pixel % canvas_width - left, pixel // canvas_width - top
        if x < 0 or x >= width or y < 0 or y >= height:
            for channel in range(3):
                canvas[channel * plane + pixel] = pad_value * PIXEL_SCALE
            continue
        column, past_column = _taps(x, source_width, width)
        row, past_row = _taps(y, source_height, height)
        across = np.float32(past_column) / np.float32(2 * width)
        down = np.float32(past_row) / np.float32(2 * height)
        west = max(column, 0) * column_stride
        east = min(column + 1, source_width - 1) * column_stride
        north, south = max(row, 0), min(row + 1, source_height - 1)
        if picked_rows:
            north, south = y * picked_rows, (y + 1) * picked_rows - 1
        for channel in range(3):
            upper = north * row_stride + (2 - channel) * channel_stride
            lower = south * row_stride + (2 - channel) * channel_stride
            above = _blend(pixels[upper + west], pixels[upper + east], across)
            below = _blend(pixels[lower + west], pixels[lower + east], across)
            # Rounded to a whole level, as the CPU's 8-bit resize is.
            level = np.float32(np.int32(_blend(above, below, down) + HALF))
            canvas[channel * plane + pixel] = level * PIXEL_SCALE


@device_function
def _blend(first: Any, second: Any, share: Any) -> Any:
    return np.float32(first) + (np.float32(second) - np.float32(first)) * share
