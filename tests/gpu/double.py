"""A strict stand-in for CUDA, on numba's simulator. It finds ordering faults; it is no GPU run.

It defers all work until a sync, freezes addresses at capture, poisons fresh memory, refuses
allocation and syncs during capture, and refuses calls from a thread where it is not current.
"""

import functools
import sys
import threading
from contextlib import contextmanager

import numpy as np
from numba import cuda as simulator
from numba.cuda.simulator.kernelapi import FakeCUDAShared

from yoloship.runtime.gpu.arguments import c_types, pack, signature_of
from yoloship.runtime.gpu.interface import ALIGNMENT, BorrowedArray, Counters, DeviceArray

POISON = 0xFF  # NaN as a float, -1 as an integer


def _shared_array(block, shape, dtype):
    """The simulator's own is unpoisoned, and can give two threads different arrays."""
    line = sys._getframe(1).f_lineno
    return block._allocations.setdefault(line, np.full(shape, -1).astype(dtype))


FakeCUDAShared.array = _shared_array


def needs_context(method):
    @functools.wraps(method)
    def checked(self, *args):
        assert getattr(self._thread, "current", False), f"{method.__name__}: invalid device context"
        assert not self.closed
        return method(self, *args)

    return checked


class Pointer:
    """A flat pointer that refuses to leave its allocation."""

    def __init__(self, memory, offset, dtype):
        assert offset % dtype.itemsize == 0, "misaligned address"
        self.items = memory[: len(memory) // dtype.itemsize * dtype.itemsize].view(dtype)
        self.start = offset // dtype.itemsize

    def __getitem__(self, index):
        assert self.start + int(index) >= 0, "illegal address"
        return self.items[self.start + int(index)]

    def __setitem__(self, index, value):
        assert self.start + int(index) >= 0, "illegal address"
        self.items[self.start + int(index)] = value


class FakeGpuArray:
    """Another library's GPU array: a view, of any strides, of memory on the double."""

    def __init__(self, cuda, array, view=lambda whole: whole):
        with cuda.current():
            self.base = cuda.allocate(array.nbytes)
        whole = cuda.view(DeviceArray(self.base, array.shape, array.dtype))
        whole[...] = array
        seen = view(whole)
        self.__cuda_array_interface__ = {
            "data": (self.base + seen.ctypes.data - whole.ctypes.data, False),
            "shape": seen.shape,
            "strides": seen.strides,
            "typestr": seen.dtype.str,
        }


class StrictCuda:
    ordinal, name, stream = 0, "strict double", 7
    max_threads, max_blocks = 4, 2

    def __init__(self):
        self.memory, self.pinned, self.graphs = {}, {}, {}
        self.queue, self.recording = [], None
        self.compiled = set()
        self.captures = self.replays = self.uploaded_bytes = 0
        self.closed = False
        self._next_address = 1 << 20
        self._thread = threading.local()

    @contextmanager
    def current(self):
        self._thread.current = True
        try:
            yield
        finally:
            self._thread.current = False

    @needs_context
    def allocate(self, nbytes):
        assert self.recording is None, "allocation during capture"
        address = self._next_address
        self._next_address += (nbytes // ALIGNMENT + 2) * ALIGNMENT  # addresses are never reused
        self.memory[address] = np.full(nbytes, POISON, np.uint8)
        return address

    @needs_context
    def free(self, address):
        assert self.recording is None, "free during capture"
        del self.memory[address]

    @needs_context
    def allocate_pinned(self, nbytes):
        assert self.recording is None, "allocation during capture"
        memory = np.full(nbytes, POISON, np.uint8)
        self.pinned[id(memory)] = memory
        return memory

    @needs_context
    def free_pinned(self, memory):
        self.pinned.pop(id(memory))[:] = POISON

    @needs_context
    def borrow(self, array):
        spec = array.__cuda_array_interface__
        dtype = np.dtype(spec["typestr"])
        strides = tuple(stride // dtype.itemsize for stride in spec["strides"])
        return BorrowedArray(spec["data"][0], spec["shape"], strides, dtype, array)

    @needs_context
    def zero(self, target):
        self.defer(lambda: self.view(target).fill(0))

    @needs_context
    def upload(self, target, pinned):
        self.uploaded_bytes += target.nbytes
        self.defer(lambda: np.copyto(self.view(target), self._pinned_view(pinned, target)))

    @needs_context
    def download(self, pinned, source):
        self.defer(lambda: np.copyto(self._pinned_view(pinned, source), self.view(source)))

    @needs_context
    def launch(self, kernel, grid, threads, *args):
        assert 0 < threads <= self.max_threads
        assert 0 < grid[0] <= (self.max_blocks if len(grid) > 1 else 65535)
        key = kernel, signature_of(args)
        assert len(pack(args)) == len(c_types(key[1]))
        assert key in self.compiled or self.recording is None, "module load during capture"
        self.compiled.add(key)

        self.defer(lambda: simulator.jit(kernel)[grid, threads](*map(self._argument, args)))

    @needs_context
    def capture(self, enqueue):
        self.recording = work = []
        try:
            enqueue()
        finally:
            self.recording = None
        self.captures += 1
        self.graphs[graph := object()] = work
        return graph

    @needs_context
    def replay(self, graph):
        self.replays += 1
        self.queue += self.graphs[graph]

    @needs_context
    def destroy_graph(self, graph):
        del self.graphs[graph]

    @needs_context
    def synchronize(self):
        assert self.recording is None, "sync during capture"
        work, self.queue = self.queue, []
        for step in work:
            step()

    @needs_context
    def close(self):
        assert not self.queue
        self.closed = True

    def defer(self, step):
        (self.queue if self.recording is None else self.recording).append(step)

    def view(self, array):
        memory, offset = self._find(array.address)
        return memory[offset : offset + array.nbytes].view(array.dtype).reshape(array.shape)

    def _find(self, address):
        for base, memory in self.memory.items():
            if base <= address < base + len(memory):
                return memory, address - base
        raise AssertionError("illegal address")

    def _pinned_view(self, pinned, like):
        assert id(pinned if pinned.base is None else pinned.base) in self.pinned, "not pinned"
        return pinned.reshape(-1).view(np.uint8)[: like.nbytes].view(like.dtype).reshape(like.shape)

    def _argument(self, arg):
        arg = arg.array if isinstance(arg, Counters) else arg
        if isinstance(arg, DeviceArray):
            return Pointer(*self._find(arg.address), arg.dtype)
        assert type(arg) in (int, float), f"{type(arg)} cannot be packed for a launch"
        return np.float32(arg) if isinstance(arg, float) else arg


class NetworkOnDouble:
    """Runs a host network as deferred work on the double's memory."""

    backend = "double"

    def __init__(self, cuda, network, dtype=np.float32, capturable=True):
        self.cuda, self.network, self.capturable = cuda, network, capturable
        self.manifest = network.manifest
        self.input_dtype = self.output_dtype = np.dtype(dtype)

    def bind(self, images, outputs, stream):
        assert all(array.address % ALIGNMENT == 0 for array in (images, *outputs))
        return _Slot(self, images, outputs)


class _Slot:
    def __init__(self, owner, images, outputs):
        self.owner, self.images, self.outputs = owner, images, outputs
        self.capturable = owner.capturable
        self.warm = False

    def enqueue(self, stream):
        cuda = self.owner.cuda
        assert stream == cuda.stream
        assert cuda.recording is None or (self.capturable and self.warm), "aborted inside a capture"
        self.warm = True
        cuda.defer(self.run)

    def run(self):
        cuda = self.owner.cuda
        results = self.owner.network.run(cuda.view(self.images).astype(np.float32))
        for output, result in zip(self.outputs, results, strict=True):
            cuda.view(output)[...] = result
