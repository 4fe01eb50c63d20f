"""Stream image files in batches, decoding the next ones while the detector works."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from yoloship.errors import ImageError
from yoloship.runtime.images import Pixels, load_image

DECODERS = min(8, os.cpu_count() or 1)


class Frame(NamedTuple):
    path: Path
    pixels: Pixels | None
    error: ImageError | None  # why there are no pixels


def read_batches(paths: Iterable[Path], size: int) -> Iterator[list[Frame]]:
    """Yield frames in order. At most two batches, and one frame a decoder, are in memory."""
    remaining = iter(paths)
    with ThreadPoolExecutor(DECODERS) as pool:
        pending: deque[Future[Frame]] = deque()
        while True:
            room = 2 * size + DECODERS - 1 - len(pending)
            pending.extend(pool.submit(_read, path) for path in islice(remaining, room))
            if not pending:
                return
            yield [pending.popleft().result() for _ in range(min(size, len(pending)))]


def _read(path: Path) -> Frame:
    try:
        return Frame(path, load_image(path), None)
    except ImageError as error:
        return Frame(path, None, error)
