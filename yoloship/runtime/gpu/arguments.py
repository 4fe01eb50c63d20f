"""Kernel arguments as types to compile for, and as the values that a launch passes."""

import ctypes
from collections.abc import Sequence
from typing import Any

from yoloship.runtime.gpu.interface import Counters, DeviceArray, KernelArgument

Signature = tuple[tuple[str, str], ...]  # for each argument: pointer, array or scalar; dtype

_INTEGER, _FLOAT = ("scalar", "q"), ("scalar", "f")
_ARRAY_WORDS = 7


def signature_of(args: Sequence[KernelArgument]) -> Signature:
    return tuple([_INTEGER if type(arg) is int else _describe(arg) for arg in args])


def _describe(arg: KernelArgument) -> tuple[str, str]:
    if isinstance(arg, DeviceArray):
        return "pointer", arg.dtype.char
    if isinstance(arg, Counters):
        return "array", arg.array.dtype.char
    return _FLOAT if isinstance(arg, float) else _INTEGER


def c_types(signature: Signature) -> tuple[Any, ...]:
    """The type of each value that `pack` gives, as `cuLaunchKernel` takes them."""
    return tuple(
        ctypes.c_float if argument == _FLOAT else ctypes.c_int64
        for argument in signature
        for _ in range(_ARRAY_WORDS if argument[0] == "array" else 1)
    )


def pack(args: Sequence[KernelArgument]) -> tuple[int | float, ...]:
    values: list[int | float] = []
    for arg in args:
        if type(arg) is int:  # most are, and this runs for every frame
            values.append(arg)
        elif isinstance(arg, Counters):
            # numba's array: two unused owner pointers, size, item size, data, shape, strides.
            item = arg.array.dtype.itemsize
            size = arg.array.nbytes // item
            values += [0, 0, size, item, arg.array.address, size, item]
        else:
            values.append(arg.address if isinstance(arg, DeviceArray) else arg)
    return tuple(values)
