"""Compile a Python kernel for a named GPU. No device is needed."""

import functools
import re
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import numba
import numpy as np
from cuda.core import Program, ProgramOptions
from numba import cuda

from yoloship.cache import CacheFile
from yoloship.runtime.gpu.arguments import Signature

REGISTERS = 64  # the most with which a block of 1,024 threads fits every GPU


def compile_ptx(kernel: Callable[..., None], signature: Signature, arch: tuple[int, int]) -> str:
    def numba_type(form: str, dtype: str) -> object:
        item = getattr(numba.types, np.dtype(dtype).name)
        return {"pointer": numba.types.CPointer(item), "array": item[::1], "scalar": item}[form]

    # numba-cuda 0.30 looks up this old alias at its first compile, and NumPy 2.5 removed it.
    vars(np).setdefault("row_stack", lambda arrays: np.vstack(arrays))
    arguments = (numba_type(*argument) for argument in signature)
    return str(cuda.compile_ptx(kernel, numba.types.void(*arguments), cc=arch)[0])


@functools.cache
def compile_cubin(
    kernel: Callable[..., None], signature: Signature, arch: tuple[int, int]
) -> tuple[bytes, str]:
    """Machine code and its entry point. An older driver would refuse a newer toolkit's PTX."""
    cache = CacheFile("kernels", [kernel.__name__, signature, arch, *_sources_and_compilers()])
    if not (stored := cache.read()):
        ptx = compile_ptx(kernel, signature, arch)
        (name,) = re.findall(r"\.entry\s+(\w+)", ptx)
        options = ProgramOptions(arch="sm_{}{}".format(*arch), max_register_count=REGISTERS)
        stored = f"{name}\n".encode() + bytes(Program(ptx, "ptx", options).compile("cubin").code)
        cache.write(stored)
    entry, _, cubin = stored.partition(b"\n")
    return cubin, entry.decode()


@functools.cache
def _sources_and_compilers() -> list[bytes | str]:
    """A kernel takes formulas and constants from anywhere in the runtime."""
    sources = [path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))]
    return [*sources, *map(version, ("numba", "numba-cuda", "cuda-bindings", "cuda-core"))]
