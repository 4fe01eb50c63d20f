"""One picture of any source, or the reason that there is none."""

from dataclasses import dataclass, field

from yoloship.errors import YoloshipError
from yoloship.runtime.images import Pixels


@dataclass(frozen=True, eq=False)
class Frame:
    source: str  # a path, or a live source's name, which holds no credentials
    pixels: Pixels | None = field(default=None, repr=False)
    error: YoloshipError | None = None  # why there are no pixels
    index: int | None = None  # from 0, counting dropped frames; None for a still image
    time: float | None = None  # seconds from the source's start; never decreases
    dropped: int | None = None  # frames of a live source passed over so far; None for a file
