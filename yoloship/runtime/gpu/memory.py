"""Several arrays in one allocation, on the GPU and, if wanted, mirrored in pinned memory."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from yoloship.runtime.gpu.interface import ALIGNMENT, Cuda, DeviceArray

Spec = tuple[tuple[int, ...], DTypeLike]  # shape, dtype


class Block:
    """One copy moves all of its arrays. Free it only when the stream is idle."""

    def __init__(self, cuda: Cuda, specs: Sequence[Spec], *, mirrored: bool = False) -> None:
        self._cuda = cuda
        sizes = [math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in specs]
        *offsets, nbytes = np.cumsum([0, *(size + -size % ALIGNMENT for size in sizes)]).tolist()
        self.whole = DeviceArray(cuda.allocate(nbytes), (nbytes,), np.dtype(np.uint8))
        try:
            self._pinned = cuda.allocate_pinned(nbytes) if mirrored else np.empty(0, np.uint8)
        except BaseException:
            cuda.free(self.whole.address)
            raise
        self.device = [
            DeviceArray(self.whole.address + offset, shape, np.dtype(dtype))
            for offset, (shape, dtype) in zip(offsets, specs, strict=True)
        ]
        self.host = [
            self._pinned[offset : offset + array.nbytes].view(array.dtype).reshape(array.shape)
            for offset, array in zip(offsets, self.device, strict=True)
            if mirrored
        ]

    def upload(self) -> None:
        self._cuda.upload(self.whole, self._pinned)

    def download(self) -> None:
        self._cuda.download(self._pinned, self.whole)

    def free(self) -> None:
        self._cuda.free(self.whole.address)
        if self.host:
            self._cuda.free_pinned(self._pinned)
