"""Choose which 16-bit values become black and white, and scale them to 8 bits."""

import re
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from yoloship.errors import YoloshipError

STRETCH: Literal["stretch"] = "stretch"
FULL_SCALE = 65_535
USUAL_WHITES = (255, 1023, 4095, FULL_SCALE)  # of 8, 10, 12 and 16 bits
FEWEST_LEVELS = 32  # of 256; a picture that keeps fewer is too flat to show objects
OUTLIERS = 0.001  # the share at each end that may be dead or hot pixels
MEASURED_SIDE = 512  # rows and columns that are enough to find a picture's range

Samples = NDArray[np.uint16]


class Window(NamedTuple):
    black: int
    white: int


Depth = Window | Literal["stretch"] | None  # None: as the file says, or as its values show
DepthOption = int | str | tuple[int, int] | None


def parse_depth(option: DepthOption) -> Depth:
    """Read bits (`12`), a range (`"7000:9000"` or a pair), or `"stretch"`."""
    if option is None:
        return None
    text = ":".join(map(str, option)) if isinstance(option, tuple | list) else str(option)
    if text == STRETCH:
        return STRETCH
    if text.isdecimal() and 8 <= int(text) <= 16:
        return Window(0, 2 ** int(text) - 1)
    if (ends := re.fullmatch(r"(\d+):(\d+)", text)) and int(ends[1]) < int(ends[2]) <= FULL_SCALE:
        return Window(int(ends[1]), int(ends[2]))
    raise YoloshipError(
        f"depth takes bits from 8 to 16, BLACK:WHITE within 0:{FULL_SCALE}, or {STRETCH}; "
        f"not '{text}'."
    )


def choose_window(samples: Samples, depth: Depth, declared_white: int | None) -> Window:
    """Raises ValueError if no `depth` is given and the picture would come out flat."""
    if isinstance(depth, Window):
        return depth
    measured = samples[tuple(slice(None, None, 1 + n // MEASURED_SIDE) for n in samples.shape)]
    low, high = map(int, np.quantile(measured, [OUTLIERS, 1 - OUTLIERS], method="nearest"))
    highest = int(samples.max())
    if low == high:  # a small object on a plain ground is no outlier
        low, high = int(samples.min()), highest
    if depth == STRETCH and low < high:
        return Window(low, high)
    # Values over a declared depth were shifted to the top bits, as the PNG standard asks.
    whites = (declared_white, FULL_SCALE) if declared_white else USUAL_WHITES
    white = next(white for white in whites if highest <= white)
    flat = 0 < (high - low) * 256 < FEWEST_LEVELS * (white + 1)
    # A picture that was widened from 8 bits loses nothing, however dull it is.
    if flat and (samples % 257).any():
        raise ValueError(
            f"its 16-bit values lie between {low} and {high}, as a thermal camera's do, and would "
            f"look blank on a scale of 0 to {white}. Give --depth BLACK:WHITE or --depth "
            f"{STRETCH} to detect, eval or serve, or convert it to 8 bits"
        )
    return Window(0, white)


def to_8_bits(samples: Samples, window: Window) -> NDArray[np.uint8]:
    """256 equal steps, so a whole number of bits keeps its top eight. Values outside clip."""
    steps = (np.arange(FULL_SCALE + 1) - window.black) * 256 // (window.white - window.black + 1)
    steps[window.white :] = 255
    return steps.clip(0, 255).astype(np.uint8)[samples]
