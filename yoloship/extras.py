"""Import heavy and optional packages on first use."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from yoloship.errors import MissingExtraError

EXTRA_OF_PACKAGE = {
    "av": "video",
    "cuda": "cuda",
    "fastapi": "serve",
    "filelock": "train",
    "matplotlib": "train",
    "numba": "cuda",
    "onnxruntime": "cpu",
    "onnxsim": "export",
    "openvino": "cpu",
    "prometheus_client": "serve",
    "safetensors": "export",
    "starlette": "serve",
    "supervision": "supervision",
    "torch": "export",
    "uvicorn": "serve",
    "yaml": "eval",
}
EXTRA_OF_JOB = {"demo": "cpu,train", "train": "train"}  # more than their first package's extra


def install_command(extra: str) -> str:
    return f'pip install ".[{extra}]" in the yoloship source folder'


@contextmanager
def explain_missing_extras(extra: str | None = None) -> Iterator[None]:
    """Turn the failed import of an optional package into an error with the install command.

    `extra` names all that the job needs, so that one install is enough.
    """
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package not in EXTRA_OF_PACKAGE:
            raise
        raise MissingExtraError(
            f"This needs the package '{package}', which is not installed. "
            f"Run {install_command(extra or EXTRA_OF_PACKAGE[package])}."
        ) from error


def require(module: str, extra: str | None = None) -> ModuleType:
    """Import a module that is, or depends on, an optional package."""
    with explain_missing_extras(extra):
        return importlib.import_module(module)


def lazy_names(**module_of_name: str) -> Callable[[str], Any]:
    """Return a package `__getattr__` that imports each public name when it is first used."""

    def load(name: str) -> Any:
        if name not in module_of_name:
            raise AttributeError(name)
        return getattr(require(module_of_name[name], EXTRA_OF_JOB.get(name)), name)

    return load
