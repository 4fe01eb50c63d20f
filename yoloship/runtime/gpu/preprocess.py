"""Get images into the network's input: uint8 goes up once, and the GPU does the letterbox."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from yoloship.runtime.gpu.interface import BorrowedArray, Cuda, DeviceArray
from yoloship.runtime.gpu.letterbox_kernel import letterbox_kernel
from yoloship.runtime.gpu.memory import Block
from yoloship.runtime.images import Pixels, check_image_shape, is_on_gpu, load_image
from yoloship.runtime.letterbox import Placement, place, resize
from yoloship.runtime.manifest import Manifest
from yoloship.runtime.sources import DECODERS

THREADS = 256
BYTES = np.dtype(np.uint8)
# Source pixels for each placed one, past which shrinking on the host is quicker than copying.
SHRINK_ABOVE = 2


class _Upload(NamedTuple):
    pixels: Pixels
    at: Placement
    pinned: Pixels  # of the image's own size, or of its placed size


class Preprocess:
    def __init__(self, cuda: Cuda, manifest: Manifest) -> None:
        self._cuda, self._manifest = cuda, manifest
        self._staging: dict[int, Block] = {}  # by position in the batch; each only grows
        self._borrowed: list[BorrowedArray] = []
        self._pool = ThreadPoolExecutor(DECODERS)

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
                placements[index] = place(array.shape[1], array.shape[0], self._manifest)
                self._launch(array, placements[index], target, index)

        jobs = [self._plan_upload(index, pixels) for index, pixels in on_host.items()]
        for index, job, pinned in zip(on_host, jobs, each(_stage, jobs), strict=True):
            address, placements[index] = self._staging[index].whole.address, job.at
            self._cuda.upload(DeviceArray(address, pinned.shape, BYTES), pinned)
            array = BorrowedArray(address, pinned.shape, pinned.strides, BYTES, None)
            self._launch(array, job.at, target, index)
        return [placements[index] for index in range(len(images))]

    def release(self) -> None:
        """Let go of the caller's GPU arrays, once the stream is idle."""
        self._borrowed.clear()

    def close(self) -> None:
        self._pool.shutdown()
        for block in self._staging.values():
            block.free()

    def _plan_upload(self, index: int, pixels: Pixels) -> _Upload:
        height, width = pixels.shape[:2]
        at = place(width, height, self._manifest)
        shrink = width * height > SHRINK_ABOVE * at.width * at.height
        shape = (at.height, at.width, 3) if shrink else pixels.shape
        nbytes = math.prod(shape)
        if index in self._staging and self._staging[index].whole.nbytes < nbytes:
            self._staging.pop(index).free()
        if index not in self._staging:
            room = 1 << nbytes.bit_length()  # so that varied sizes seldom reallocate
            self._staging[index] = Block(self._cuda, [((room,), BYTES)], mirrored=True)
        return _Upload(pixels, at, self._staging[index].host[0][:nbytes].reshape(shape))

    def _launch(self, array: BorrowedArray, at: Placement, target: DeviceArray, index: int) -> None:
        cuda, canvas = self._cuda, self._manifest.canvas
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
            *(array.shape[1], array.shape[0], at.left, at.top, at.width, at.height),
            *(row, canvas.width, canvas.height, float(self._manifest.pad_value)),
        )


def _stage(job: _Upload) -> Pixels:
    if job.pinned.shape == job.pixels.shape:
        np.copyto(job.pinned, job.pixels)
    else:
        resize(job.pixels, job.at, job.pinned)
    return job.pinned
