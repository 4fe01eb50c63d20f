"""The `Cuda` interface on NVIDIA's driver API."""

import ctypes
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from cuda.bindings import driver
from numpy.typing import NDArray

from yoloship.errors import DeviceError, ImageError
from yoloship.runtime.gpu.arguments import Signature, c_types, pack, signature_of
from yoloship.runtime.gpu.interface import BorrowedArray, DeviceArray, Gpu, KernelArgument

MAX_THREADS = 1024
LEGACY_STREAM = 1


def _call(function: Callable[..., tuple[Any, ...]], *args: Any) -> Any:
    """Return a driver call's result, or raise its error."""
    status, *results = function(*args)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise DeviceError(f"CUDA's {function.__name__} failed with {status.name}.")
    return results[0] if results else None


def list_gpus() -> tuple[Gpu, ...]:
    try:
        _call(driver.cuInit, 0)
    except (DeviceError, RuntimeError):  # the bindings raise the latter when there is no driver
        return ()
    return tuple(map(_describe, range(_call(driver.cuDeviceGetCount))))


def _describe(ordinal: int) -> Gpu:
    device, attribute = _call(driver.cuDeviceGet, ordinal), driver.CUdevice_attribute
    major, minor = (
        _call(driver.cuDeviceGetAttribute, part, device)
        for part in (
            attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
            attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
        )
    )
    name = _call(driver.cuDeviceGetName, 256, device).partition(b"\0")[0].decode().strip()
    return Gpu(ordinal, name, (major, minor))


class DriverCuda:
    """Works in the primary context, which PyTorch, CuPy, TensorRT and ONNX Runtime share."""

    max_threads = MAX_THREADS
    max_blocks = 2**31 - 1

    def __init__(self, gpu: Gpu) -> None:
        self.ordinal, self.name, self._capability = gpu
        self._device = _call(driver.cuDeviceGet, gpu.ordinal)
        self._context = _call(driver.cuDevicePrimaryCtxRetain, self._device)
        self._modules: list[Any] = []
        self._functions: dict[tuple[Callable[..., None], Signature], Any] = {}
        with self.current():
            # A blocking stream would wait for, and its capture be broken by, legacy-stream work.
            self._stream = _call(
                driver.cuStreamCreate, driver.CUstream_flags.CU_STREAM_NON_BLOCKING
            )
            self._event = _call(driver.cuEventCreate, driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        self.stream = int(self._stream)

    @contextmanager
    def current(self) -> Iterator[None]:
        _call(driver.cuCtxPushCurrent, self._context)
        try:
            yield
        finally:
            _call(driver.cuCtxPopCurrent)

    def allocate(self, nbytes: int) -> int:
        return int(_call(driver.cuMemAlloc, nbytes))

    def free(self, address: int) -> None:
        _call(driver.cuMemFree, address)

    def allocate_pinned(self, nbytes: int) -> NDArray[np.uint8]:
        address = int(_call(driver.cuMemHostAlloc, nbytes, 0))
        return np.ctypeslib.as_array((ctypes.c_uint8 * nbytes).from_address(address))

    def free_pinned(self, memory: NDArray[np.uint8]) -> None:
        _call(driver.cuMemFreeHost, memory.ctypes.data)

    def borrow(self, array: object) -> BorrowedArray:
        from cuda.core.utils import StridedMemoryView

        # This makes our stream wait for the stream that the producer names.
        try:
            view = StridedMemoryView.from_any_interface(array, self.stream)
        except BufferError as error:
            raise ImageError(f"Cannot read the {type(array).__name__} in place: {error}") from error
        if not hasattr(array, "__dlpack__"):  # it may name none and still have work queued
            _call(driver.cuEventRecord, self._event, LEGACY_STREAM)
            _call(driver.cuStreamWaitEvent, self._stream, self._event, 0)
        shape = tuple(view.shape)
        if math.prod(shape):
            self._check_reachable(view.ptr)
        strides = view.strides or [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        return BorrowedArray(view.ptr, shape, tuple(strides), np.dtype(view.dtype), (array, view))

    def zero(self, target: DeviceArray) -> None:
        _call(driver.cuMemsetD8Async, target.address, 0, target.nbytes, self._stream)

    def upload(self, target: DeviceArray, pinned: np.ndarray) -> None:
        source = pinned.ctypes.data
        _call(driver.cuMemcpyHtoDAsync, target.address, source, target.nbytes, self._stream)

    def download(self, pinned: np.ndarray, source: DeviceArray) -> None:
        target = pinned.ctypes.data
        _call(driver.cuMemcpyDtoHAsync, target, source.address, source.nbytes, self._stream)

    def launch(
        self,
        kernel: Callable[..., None],
        grid: tuple[int, ...],
        threads: int,
        *args: KernelArgument,
    ) -> None:
        # Launched directly: numba's dispatcher costs more host time than these kernels run for.
        key = kernel, signature_of(args)
        if (loaded := self._functions.get(key)) is None:
            loaded = self._functions[key] = self._load(*key), c_types(key[1])
        (function, types), blocks = loaded, (*grid, 1, 1)[:3]
        launch = function, *blocks, threads, 1, 1, 0, self._stream, (pack(args), types), 0
        _call(driver.cuLaunchKernel, *launch)

    def capture(self, enqueue: Callable[[], None]) -> object:
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        _call(driver.cuStreamBeginCapture, self._stream, mode)
        try:
            enqueue()
        except BaseException:
            driver.cuStreamEndCapture(self._stream)  # or the stream stays unusable
            raise
        graph = _call(driver.cuStreamEndCapture, self._stream)
        try:
            return _call(driver.cuGraphInstantiate, graph, 0)
        finally:
            _call(driver.cuGraphDestroy, graph)

    def replay(self, graph: object) -> None:
        _call(driver.cuGraphLaunch, graph, self._stream)

    def destroy_graph(self, graph: object) -> None:
        _call(driver.cuGraphExecDestroy, graph)

    def synchronize(self) -> None:
        _call(driver.cuStreamSynchronize, self._stream)

    def close(self) -> None:
        for module in self._modules:
            _call(driver.cuModuleUnload, module)
        _call(driver.cuEventDestroy, self._event)
        _call(driver.cuStreamDestroy, self._stream)
        # The context stays retained: libraries keep handles in it for the life of the process.

    def _load(self, kernel: Callable[..., None], signature: Signature) -> Any:
        from yoloship.runtime.gpu.compiler import compile_cubin

        cubin, entry = compile_cubin(kernel, signature, self._capability)
        self._modules.append(_call(driver.cuModuleLoadData, cubin))
        return _call(driver.cuModuleGetFunction, self._modules[-1], entry.encode())

    def _check_reachable(self, address: int) -> None:
        attribute = driver.CUpointer_attribute
        wanted = [
            attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            attribute.CU_POINTER_ATTRIBUTE_CONTEXT,
        ]
        ordinal, context = _call(driver.cuPointerGetAttributes, len(wanted), wanted, address)
        if ordinal != self.ordinal:
            raise ImageError(
                f"The image is on cuda:{ordinal}, the detector on cuda:{self.ordinal}."
            )
        if int(context) not in (0, int(self._context)):  # pooled memory has no context
            raise ImageError(
                "The image belongs to another CUDA context. "
                "With PyCUDA, import pycuda.autoprimaryctx instead of pycuda.autoinit."
            )
