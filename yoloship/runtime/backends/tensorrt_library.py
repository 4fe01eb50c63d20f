"""Import classic TensorRT or TensorRT-RTX, and collect what it logs."""

import functools
import importlib
import importlib.util
import logging
from collections import deque
from typing import Any, Literal

from yoloship.artefact.manifest import Precision
from yoloship.errors import DeviceError, MissingExtraError
from yoloship.extras import install_command
from yoloship.runtime.devices import Gpu

Flavour = Literal["tensorrt", "tensorrt_rtx"]
SUPPORTED_MAJORS: dict[Flavour, tuple[int, ...]] = {"tensorrt": (10, 11), "tensorrt_rtx": (1,)}
EXTRAS: dict[Flavour, str] = {"tensorrt": "trt", "tensorrt_rtx": "trt-rtx"}
RTX_CAPABILITIES = ((8, 0), (8, 6), (8, 9))  # its default targets, with 12.0 and later
FP8_CAPABILITY = (8, 9)

log = logging.getLogger(__name__)


class TensorRT:
    """One of the two libraries. It stays loaded, since its logger must outlive every object."""

    def __init__(self, flavour: Flavour) -> None:
        fix = f"Run {install_command(EXTRAS[flavour])}."
        if flavour not in installed_flavours():
            raise MissingExtraError(f"This needs {flavour}. {fix}")
        try:
            self.module = trt = importlib.import_module(flavour)
        except (ImportError, OSError) as error:  # usually bindings without their libraries
            raise DeviceError(
                f"{flavour} is installed but does not load: {error}. {fix}"
            ) from error
        self.flavour = flavour
        self.version: str = trt.__version__
        if int(self.version.split(".")[0]) not in SUPPORTED_MAJORS[flavour]:
            raise MissingExtraError(
                f"{self} is not supported. yoloship works with TensorRT 10 and 11, "
                f"and TensorRT-RTX 1. {fix}"
            )
        self._errors = errors = deque[str](maxlen=5)

        class Logger(trt.ILogger):  # type: ignore[name-defined]
            def log(self, severity: Any, message: str) -> None:
                log.debug("TensorRT: %s", message)
                if int(severity) <= int(trt.ILogger.ERROR):
                    errors.append(message)

        self.logger = Logger()

    def __str__(self) -> str:
        return f"{self.flavour} {self.version}"

    def take_errors(self) -> str:
        """Why the last call failed: TensorRT returns None or False and tells only its logger."""
        text = " ".join(" ".join(self._errors).split()) or "TensorRT gave no reason."
        self._errors.clear()
        return text


def installed_flavours() -> list[Flavour]:
    """Classic TensorRT comes first: TensorRT-RTX does not target Jetson or H100."""
    return [flavour for flavour in SUPPORTED_MAJORS if importlib.util.find_spec(flavour)]


def can_run(flavour: str, gpu: Gpu | None, precision: Precision = "fp32") -> bool:
    """Whether this machine has the library and a GPU for plans of this flavour."""
    if gpu is None or flavour not in installed_flavours():
        return False
    if precision == "fp8" and gpu.capability < FP8_CAPABILITY:
        return False
    return flavour == "tensorrt" or gpu.capability in RTX_CAPABILITIES or gpu.capability >= (12, 0)


load_tensorrt = functools.cache(TensorRT)
