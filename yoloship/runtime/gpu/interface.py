"""All that the GPU pipeline asks of CUDA and of a network. Tests supply a strict double."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import DTypeLike, NDArray

from yoloship.artefact.manifest import Manifest

ALIGNMENT = 256  # bytes; TensorRT requires it of every tensor


class Gpu(NamedTuple):
    ordinal: int
    name: str
    capability: tuple[int, int]

    def __str__(self) -> str:
        return "{} (compute capability {}.{})".format(self.name, *self.capability)


@dataclass(frozen=True)
class DeviceArray:
    """A C-ordered view of GPU memory that it does not own. A kernel gets it as a flat pointer."""

    address: int
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def viewed_as(self, dtype: DTypeLike) -> "DeviceArray":
        return DeviceArray(
            self.address, (self.nbytes // np.dtype(dtype).itemsize,), np.dtype(dtype)
        )

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        data = (self.address, False)
        return {"shape": self.shape, "typestr": self.dtype.str, "data": data, "version": 2}


class Counters(NamedTuple):
    """Memory that a kernel updates atomically, which numba does only on arrays."""

    array: DeviceArray


KernelArgument = DeviceArray | Counters | int | float  # scalars arrive as int64 and float32


class BorrowedArray(NamedTuple):
    """Another library's GPU array, ready to be read on our stream."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    dtype: np.dtype
    owner: object  # keeps the memory alive


class Cuda(Protocol):
    """One GPU and one stream. Copies, fills, launches and replays only queue work on it."""

    ordinal: int
    name: str
    stream: int
    max_threads: int  # in a block
    max_blocks: int  # along x; kernels stride over whatever that leaves

    def current(self) -> AbstractContextManager[None]:
        """Make this GPU the calling thread's; every other method needs that."""

    def allocate(self, nbytes: int) -> int: ...
    def free(self, address: int) -> None: ...
    def allocate_pinned(self, nbytes: int) -> NDArray[np.uint8]: ...
    def free_pinned(self, memory: NDArray[np.uint8]) -> None: ...
    def borrow(self, array: object) -> BorrowedArray: ...

    def zero(self, target: DeviceArray) -> None: ...
    def upload(self, target: DeviceArray, pinned: np.ndarray) -> None: ...
    def download(self, pinned: np.ndarray, source: DeviceArray) -> None: ...
    def launch(
        self,
        kernel: Callable[..., None],
        grid: tuple[int, ...],
        threads: int,
        *args: KernelArgument,
    ) -> None: ...

    def capture(self, enqueue: Callable[[], None]) -> object:
        """Record, without running it, the work that `enqueue` queues."""

    def replay(self, graph: object) -> None: ...
    def destroy_graph(self, graph: object) -> None: ...
    def synchronize(self) -> None: ...
    def close(self) -> None: ...


class Slot(Protocol):
    """A network tied to one batch size and one set of buffers."""

    capturable: bool

    def enqueue(self, stream: int) -> None: ...


class DeviceNetwork(Protocol):
    """A network that reads and writes GPU memory, shaped as its manifest says."""

    manifest: Manifest
    backend: str
    input_dtype: np.dtype
    output_dtype: np.dtype

    def bind(self, images: DeviceArray, outputs: Sequence[DeviceArray], stream: int) -> Slot: ...
