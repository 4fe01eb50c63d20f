"""Which GPUs are present, and which device a request means."""

import ctypes
import functools
import importlib.util
import os
import platform
import re
import sys

import numpy as np

from yoloship.errors import DeviceError, MissingExtraError
from yoloship.extras import install_command
from yoloship.runtime.gpu.interface import Gpu

DRIVER_ADVICE = "Install NVIDIA's driver for CUDA 12 or later, then check it with nvidia-smi."
# All of them, since PyTorch brings cuda.bindings along and many packages bring plain numba.
_CUDA_MODULES = ("numba_cuda", "cuda", "cuda.bindings", "cuda.core")


def driver_version() -> tuple[int, int] | None:
    """The newest CUDA that the NVIDIA driver supports, or None without one. Needs no extra."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    if driver.cuDriverGetVersion(ctypes.byref(version)) != 0:
        return None
    return version.value // 1000, version.value % 1000 // 10


def cuda_extra() -> str:
    """The extra that suits this machine's driver."""
    return "cuda12" if (version := driver_version()) and version < (13, 0) else "cuda"


def has_cuda_extra() -> bool:
    return all(map(importlib.util.find_spec, _CUDA_MODULES))


@functools.cache
def gpus() -> tuple[Gpu, ...]:
    """Empty without a driver, a device or the `cuda` extra."""
    if not has_cuda_extra():
        return ()
    from yoloship.runtime.gpu.driver import list_gpus

    return list_gpus()


def first_gpu() -> Gpu | None:
    return next(iter(gpus()), None)


def choose_gpu(device: str, *, backend_has_gpu: bool = True) -> Gpu | None:
    """The GPU that `auto`, `cpu`, `cuda` or `cuda:N` means; None for the CPU."""
    match = re.fullmatch(r"auto|cpu|cuda(?::(\d{1,4}))?", str(device).strip().lower())
    if not match:
        raise DeviceError(f"Device '{device}': write auto, cpu, cuda or cuda:N.")
    if not match[0].startswith("cuda"):
        return first_gpu() if match[0] == "auto" and backend_has_gpu else None
    ordinal = int(match[1] or 0)
    if ordinal >= len(gpus()):
        if not has_cuda_extra():
            raise MissingExtraError(
                f"Device '{device}' needs the CUDA packages. Run {install_command(cuda_extra())}."
            )
        raise DeviceError(
            f"Device '{device}' was asked for, but CUDA finds {len(gpus())} GPUs. "
            "Check the driver with nvidia-smi."
        )
    return gpus()[ordinal]


def placed(backend: str, has_gpu: bool) -> str:
    """Where device `auto` puts a backend, in words."""
    gpu = choose_gpu("auto", backend_has_gpu=has_gpu)
    return f"{backend} on {f'cuda:{gpu.ordinal}' if gpu else 'cpu'}"


def cpu_identity() -> str:
    """Differs between CPUs for which code is compiled differently."""
    features = np.show_config(mode="dicts")["SIMD Extensions"]
    return f"{platform.machine()} {features} {os.environ.get('ONEDNN_MAX_CPU_ISA')}"
