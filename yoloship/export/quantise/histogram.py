"""Count a value's magnitudes in constant memory, and choose the range with the least error."""

import numpy as np
from msgspec import Struct

from yoloship.export.quantise.topology import Curve

BINS = 8192
STEPS = 255
# Clipping errs one way, and on the strongest responses; rounding errors cancel in the next sum.
CLIPPING_WEIGHT = 8
_FRACTIONS = np.geomspace(1 / 32, 1, 96)  # of the extremes: the ends that are tried


class Range(Struct, frozen=True, array_like=True):
    """What each number format should cover of one value."""

    low: float  # unsigned 8 bits with a zero point; low <= 0 <= high
    high: float
    bound: float  # signed 8 bits, -bound to bound
    peak: float  # the largest magnitude seen; FP8 loses nothing by covering it


class Histogram:
    """Equal bins from -reach to reach. The reach doubles as needed, so one pass is enough."""

    def __init__(self) -> None:
        self._counts = np.zeros(BINS, np.int64)
        self._reach = 2.0**-10
        self._low = self._high = 0.0

    def add(self, values: np.ndarray, low: float, high: float) -> None:
        """`values` may be a sample of those that lie from `low` to `high`."""
        self._low, self._high = min(self._low, low), max(self._high, high)
        while max(-low, high) >= self._reach:
            self._counts = np.pad(self._counts.reshape(-1, 2).sum(axis=1), BINS // 4)
            self._reach *= 2
        bins = (values * np.float32(BINS / 2 / self._reach) + np.float32(BINS / 2)).astype(np.intp)
        self._counts += np.bincount(np.minimum(bins, BINS - 1), minlength=BINS)

    def best_range(self, activation: Curve | None = None) -> Range:
        """Minimise the squared error of rounding and clipping, as seen after `activation`."""
        curve = activation or (lambda x: x)
        width = 2 * self._reach / BINS
        (filled,) = np.nonzero(self._counts)
        counts, x = self._counts[filled], (filled + 0.5) * width - self._reach
        slopes = (curve(x + width / 2) - curve(x - width / 2)) / width
        rounding = (counts * slopes**2).sum() / 12  # times the step squared

        # Sums of 1, y and y squared up to each bin give the error of clipping at any point.
        moments = np.pad(
            np.cumsum(counts * curve(x) ** np.arange(3)[:, None], axis=1), ((0, 0), (1, 0))
        )

        def clipping(ends: np.ndarray, *, above: bool) -> np.ndarray:
            below = moments[:, np.searchsorted(x, ends)]
            count, total, squares = moments[:, -1:] - below if above else below
            return CLIPPING_WEIGHT * (squares - 2 * curve(ends) * total + curve(ends) ** 2 * count)

        peak = max(-self._low, self._high)
        lows, highs, bounds = (end * _FRACTIONS for end in (self._low, self._high, peak))
        unsigned = clipping(lows, above=False)[:, None] + clipping(highs, above=True)
        unsigned += rounding * ((highs - lows[:, None]) / STEPS) ** 2
        signed = clipping(-bounds, above=False) + clipping(bounds, above=True)
        signed += rounding * (2 * bounds / STEPS) ** 2
        low, high = np.unravel_index(unsigned.argmin(), unsigned.shape)
        return Range(float(lows[low]), float(highs[high]), float(bounds[signed.argmin()]), peak)
