"""Which GPUs are present, and which device a request means."""

import functools
import importlib.util
import re
from typing import NamedTuple

from yoloship.errors import DeviceError
from yoloship.extras import require


class Gpu(NamedTuple):
    ordinal: int
    name: str
    capability: tuple[int, int]

    def __str__(self) -> str:
        return "{} (compute capability {}.{})".format(self.name, *self.capability)


@functools.cache
def gpus() -> tuple[Gpu, ...]:
    """Empty without a driver, a device or the `cuda` extra."""
    if not (importlib.util.find_spec("cuda") and importlib.util.find_spec("numba")):
        return ()
    from yoloship.runtime.gpu.driver import list_gpus

    return list_gpus()


def first_gpu() -> Gpu | None:
    return next(iter(gpus()), None)


def choose_gpu(device: str, *, backend_has_gpu: bool = True) -> Gpu | None:
    """The GPU that `auto`, `cpu`, `cuda` or `cuda:N` means; None for the CPU."""
    match = re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", device.strip().lower())
    if not match:
        raise DeviceError(f"Device '{device}': write auto, cpu, cuda or cuda:N.")
    if not match[0].startswith("cuda"):
        return first_gpu() if match[0] == "auto" and backend_has_gpu else None
    ordinal = int(match[1] or 0)
    if ordinal >= len(gpus()):
        require("cuda.bindings")
        require("numba")
        raise DeviceError(
            f"Device '{device}' was asked for, but CUDA finds {len(gpus())} GPUs. "
            "Check the driver with nvidia-smi."
        )
    return gpus()[ordinal]
