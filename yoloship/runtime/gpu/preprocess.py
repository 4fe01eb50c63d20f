"""Get images into the network's input: uint8 goes up once, and the GPU does the letterbox."""

import functools
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from yoloship.artefact.manifest import Manifest
from yoloship.runtime.gpu.interface import BorrowedArray, Cuda, DeviceArray
from yoloship.runtime.gpu.letterbox_kernel import letterbox_kernel, taps
from yoloship.runtime.gpu.memory import Block
from yoloship.runtime.images import Pixels, check_image_shape, is_on_gpu, load_image
from yoloship.runtime.letterbox import Placement, place
from yoloship.threads import helper_threads

THREADS = 256
BYTES = np.dtype(np.uint8)


class Preprocess:
    def __init__(self, cuda: Cuda, manifest: Manifest) -> None:
        self._cuda, self._manifest = cuda, manifest
        self._staging: dict[int, Block] = {}  # by position in the batch; each only grows
        self._borrowed: list[BorrowedArray] = []
        self._pool = ThreadPoolExecutor(helper_threads())

    def enqueue(self, images: Sequence[Any], target: DeviceArray) -> list[Placement]:
        """Fill the first rows of `target`. The stream must be idle, and be waited for after."""
        # One thread cannot decode, or even copy, as fast as the GPU consumes.
        each: Any = self._pool.map if len(images) > 1 else map
        positions = [index for index, image in enumerate(images) if not is_on_gpu(image)]
        on_host = dict(
            zip(positions, each(load_image, [images[i] for i in positions]), strict=True)
        )
        placements = {}
        for index, image in enumerate(images):
            if index not in on_host:
                self._borrowed.append(array := self._cuda.borrow(image))
                check_image_shape(array.shape, array.dtype)
                placements[index] = self._launch(array, 0, target, index)

        jobs = [self._plan_upload(index, pixels) for index, pixels in on_host.items()]
        for index, job, pinned in zip(on_host, jobs, each(_pick_rows, jobs), strict=True):
            pixels, rows, _ = job
            address = self._staging[index].whole.address
            self._cuda.upload(DeviceArray(address, pinned.shape, BYTES), pinned)
            array = BorrowedArray(address, pixels.shape, pinned.strides, BYTES, None)
            placements[index] = self._launch(
                array, 0 if rows is None else rows.shape[1], target, index
            )
        return [placements[index] for index in range(len(images))]

    def release(self) -> None:
        """Let go of the caller's GPU arrays, once the stream is idle."""
        self._borrowed.clear()

    def close(self) -> None:
        self._pool.shutdown()
        for block in self._staging.values():
            block.free()

    def _plan_upload(self, index: int, pixels: Pixels) -> tuple[Pixels, np.ndarray | None, Pixels]:
        """The image, the rows of it to send (None: all), and pinned memory for them."""
        height, width = pixels.shape[:2]
        rows = _rows_read(height, place(width, height, self._manifest).height)
        shape = (height if rows is None else rows.size, width, 3)
        nbytes = math.prod(shape)
        if index in self._staging and self._staging[index].whole.nbytes < nbytes:
            self._staging.pop(index).free()
        if index not in self._staging:
            room = 1 << nbytes.bit_length()  # so that varied sizes seldom reallocate
            self._staging[index] = Block(self._cuda, [((room,), BYTES)], mirrored=True)
        return pixels, rows, self._staging[index].host[0][:nbytes].reshape(shape)

    def _launch(
        self, array: BorrowedArray, picked_rows: int, target: DeviceArray, index: int
    ) -> Placement:
        cuda, canvas = self._cuda, self._manifest.canvas
        at = place(array.shape[1], array.shape[0], self._manifest)
        grey = array.shape[2:] in ((), (1,))
        row = DeviceArray(
            target.address + index * target.nbytes // target.shape[0],
            target.shape[1:],
            target.dtype,
        )
        threads = min(THREADS, cuda.max_threads)
        cuda.launch(
            letterbox_kernel,
            (min(math.ceil(canvas.width * canvas.height / threads), cuda.max_blocks),),
            threads,
            DeviceArray(array.address, array.shape, BYTES),
            *array.strides[:2],
            0 if grey else array.strides[2],
            *(at.source_width, at.source_height, picked_rows, at.left, at.top, at.width, at.height),
            *(row, canvas.width, canvas.height, float(self._manifest.pad_value)),
        )
        return at


@functools.lru_cache(maxsize=64)
def _rows_read(source_height: int, placed_height: int) -> np.ndarray | None:
    """The source rows that each placed row blends, (placed_height, 1 or 2); None if most are read.

    Copying a large frame takes longer than the network, and a bilinear resize skips most rows.
    """
    if source_height <= 2 * placed_height:
        return None
    row, past = taps(np.arange(placed_height), source_height, placed_height)
    return np.stack([row, row + 1] if past.any() else [row], axis=1)


def _pick_rows(job: tuple[Pixels, np.ndarray | None, Pixels]) -> Pixels:
    pixels, rows, pinned = job
    if rows is None:
        np.copyto(pinned, pixels)
    else:
        pixels.take(rows.ravel(), axis=0, out=pinned, mode="clip")  # the default mode copies twice
    return pinned
