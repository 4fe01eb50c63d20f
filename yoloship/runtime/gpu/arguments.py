"""Kernel arguments as types to compile for, and as the values that a launch passes."""

import ctypes
from collections.abc import Sequence
from typing import Any

from yoloship.runtime.gpu.interface import Counters, DeviceArray, KernelArgument

Signature = tuple[tuple[str, str], ...]  # for each argument: pointer, array or scalar; dtype


def signature_of(args: Sequence[KernelArgument]) -> Signature:
    def describe(arg: KernelArgument) -> tuple[str, str]:
        if isinstance(arg, DeviceArray):
            return "pointer", arg.dtype.char
        if isinstance(arg, Counters):
            return "array", arg.array.dtype.char
        return "scalar", "f" if isinstance(arg, float) else "q"

    return tuple(map(describe, args))


def pack(args: Sequence[KernelArgument]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Values and their C types, as `cuLaunchKernel` takes them."""
    values: list[int | float] = []
    for arg in args:
        if isinstance(arg, Counters):
            # numba's array: two unused owner pointers, size, item size, data, shape, strides.
            item = arg.array.dtype.itemsize
            size = arg.array.nbytes // item
            values += [0, 0, size, item, arg.array.address, size, item]
        else:
            values.append(arg.address if isinstance(arg, DeviceArray) else arg)
    types = (ctypes.c_float if isinstance(value, float) else ctypes.c_int64 for value in values)
    return tuple(values), tuple(types)
