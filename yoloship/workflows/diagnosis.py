"""`yoloship doctor`: what is present, what each kind of model would run on, and what to fix."""

import platform
import sys
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
from msgspec import Struct
from packaging.version import Version

from yoloship import __version__
from yoloship.errors import DeviceError, MissingExtraError
from yoloship.export.tensorrt import choose_builder
from yoloship.extras import install_command, require
from yoloship.runtime import devices
from yoloship.runtime.backends import BACKENDS, backends_for
from yoloship.runtime.backends.tensorrt_library import installed_flavours, load_tensorrt
from yoloship.runtime.runner import AUTO
from yoloship.threads import usable_cores
from yoloship.workflows.installation import (
    ONNX_RUNTIMES,
    Extra,
    installed_version,
    read_extras,
    safe_install_command,
)


class Job(Struct, frozen=True):
    """What device `auto` would use, or why nothing can and what fixes it."""

    uses: str | None = None
    problem: str | None = None


class Diagnosis(Struct, frozen=True):
    yoloship: str
    python: str
    executable: str
    platform: str
    threads: int  # that a network gets by default
    driver: str | None  # the newest CUDA that it supports
    gpus: tuple[str, ...]
    tensorrt: dict[str, Job]  # each installed flavour
    jobs: dict[str, Job]
    extras: dict[str, Extra]
    warnings: tuple[str, ...]  # each with its fix

    def to_dict(self) -> dict[str, Any]:
        return dict(msgspec.json.decode(msgspec.json.encode(self)))

    def __str__(self) -> str:
        machine = {
            "Python": f"{self.python} ({self.executable})",
            "Platform": self.platform,
            "CPU threads": str(self.threads),
            "NVIDIA driver": f"for CUDA {self.driver}" if self.driver else "none",
            "GPUs": "; ".join(self.gpus) or "none in use",
            "TensorRT": "; ".join(map(_outcome, self.tensorrt.values())) or "none",
        }
        sections = {
            f"yoloship {self.yoloship}": machine,
            "What would be used": {name: _outcome(job) for name, job in self.jobs.items()},
            "Extras": {name: _state(extra) for name, extra in self.extras.items()},
        }
        tables = [
            "\n".join([title, *(f"  {name:<16}{text}" for name, text in rows.items())])
            for title, rows in sections.items()
            if rows
        ]
        return "\n\n".join([*tables, *(f"Warning: {warning}" for warning in self.warnings)])


def doctor() -> Diagnosis:
    """Examine this Python environment and this machine. It changes nothing."""
    driver = devices.driver_version()
    jobs = {
        "onnx": _attempt(_describe_onnx),
        "weights": _attempt(_describe, "pytorch"),
        "engine": _attempt(_describe, "tensorrt"),
        "engine build": _attempt(lambda: str(choose_builder())),
    }
    found = _attempt(lambda: "\n".join(f"cuda:{gpu.ordinal} {gpu}" for gpu in devices.gpus()))
    gpus = tuple((found.uses or "").splitlines())
    return Diagnosis(
        yoloship=__version__,
        python=platform.python_version(),
        executable=sys.executable,
        platform=platform.platform(),
        threads=usable_cores(),
        driver="{}.{}".format(*driver) if driver else None,
        gpus=gpus,
        tensorrt={name: _attempt(load_tensorrt, name) for name in installed_flavours()},
        jobs=jobs,
        extras=read_extras(),
        warnings=(*_conflicts(), *_idle_gpu(driver, bool(gpus), jobs)),
    )


def _attempt(step: Callable[..., object], *arguments: object) -> Job:
    try:
        return Job(uses=str(step(*arguments)))
    except (DeviceError, MissingExtraError) as error:
        return Job(problem=str(error))
    except Exception as error:  # a broken package can raise anything, and is what we look for
        return Job(problem=f"A package is broken ({error!r}). Run pip check, and reinstall it.")


def _describe(backend: str) -> str:
    return str(require(BACKENDS[backend].module).describe())


def _describe_onnx() -> str:
    first, *others = (_describe(name) for name in backends_for("onnx", AUTO))
    if not (others and first.endswith("cpu")):
        return first
    rivals = " or ".join(each.removesuffix(" on cpu") for each in (first, *others))
    return f"{rivals}, whichever is faster for the file, on cpu"


def _conflicts() -> Iterator[str]:
    if all(map(installed_version, ONNX_RUNTIMES.values())):
        extra = "ort-gpu" if devices.driver_version() else "cpu"
        yield (
            "onnxruntime and onnxruntime-gpu are both installed, and overwrite each other's files. "
            f"Run {safe_install_command(extra)}."
        )


def _idle_gpu(driver: tuple[int, int] | None, found: bool, jobs: dict[str, Job]) -> Iterator[str]:
    """Why a machine with an NVIDIA driver would still use its CPU."""
    if driver is None:
        return
    install = install_command(devices.cuda_extra())
    if driver < (12, 0):
        yield f"The NVIDIA driver is too old. {devices.DRIVER_ADVICE}"
    elif not devices.has_cuda_extra():
        yield f"There is an NVIDIA driver, but no GPU is used without CUDA packages. Run {install}."
    elif Version(installed_version("cuda-bindings") or "0").major > driver[0]:
        yield f"The CUDA packages are newer than the driver. Run {install}."
    elif not found:
        yield "The driver finds no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES."
    else:
        if (jobs["onnx"].uses or "").endswith("cpu") and not installed_version("onnxruntime-gpu"):
            yield f"ONNX files would run on the CPU. Run {safe_install_command('ort-gpu')}."
        if (jobs["weights"].uses or "").endswith("cpu"):
            yield (
                "This PyTorch cannot use the GPU, so training and weights would run on the CPU. "
                "Install the build for CUDA {}.{} or older that pytorch.org lists.".format(*driver)
            )


def _outcome(job: Job) -> str:
    return job.uses or f"no. {job.problem}"


def _state(extra: Extra) -> str:
    if not extra.unmet:
        return ", ".join(f"{name} {version}" for name, version in extra.packages.items())
    versions = ((name, extra.packages[name]) for name in extra.unmet)
    lacks = (
        f"{name} {version} does not fit" if version else f"no {name}" for name, version in versions
    )
    return f"{', '.join(lacks)}: {extra.install}"
