"""Which of yoloship's extras are installed, by the package's own metadata."""

import re
from importlib import metadata

from msgspec import Struct

from yoloship.extras import install_command
from yoloship.runtime.devices import cuda_extra

ONNX_RUNTIMES = {"cpu": "onnxruntime", "ort-gpu": "onnxruntime-gpu"}  # by extra
_DEVELOPMENT_EXTRAS = ("bench", "lint", "test")
_REQUIREMENT = re.compile(r"(?P<name>[\w.-]+)(?P<rest>.*)extra == .(?P<extra>[\w.-]+)")


class Extra(Struct, frozen=True):
    packages: dict[str, str | None]  # each one's version; None if it is absent
    unmet: tuple[str, ...]  # the packages that are absent or of another version
    install: str


def installed_version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def safe_install_command(extra: str) -> str:
    """The two ONNX Runtimes own the same files, so neither may be installed over the other."""
    rivals = [name for key, name in ONNX_RUNTIMES.items() if key != extra]
    if extra in ONNX_RUNTIMES and any(map(installed_version, rivals)):
        present = filter(installed_version, ONNX_RUNTIMES.values())
        return f"pip uninstall -y {' '.join(present)}, then {install_command(extra)}"
    return install_command(extra)


def read_extras() -> dict[str, Extra]:
    """Empty for a source folder that was never installed."""
    lines = metadata.requires("yoloship") if installed_version("yoloship") else None
    skipped = {*_DEVELOPMENT_EXTRAS, "cuda", "cuda12"} - {cuda_extra()}
    bounds: dict[str, dict[str, str]] = {}
    for match in filter(None, map(_REQUIREMENT.match, lines or ())):
        if match["extra"] not in skipped and match["name"] != "yoloship":
            bounds.setdefault(match["extra"], {})[match["name"]] = match["rest"].partition(";")[0]
    extras = {}
    for extra, wanted in bounds.items():
        versions = {name: installed_version(name) for name in wanted}
        unmet = tuple(name for name in wanted if not _satisfies(versions[name], wanted[name]))
        extras[extra] = Extra(versions, unmet, safe_install_command(extra))
    return extras


def release(version: str) -> tuple[int, ...]:
    """(2, 13, 0) for 2.13.0+cpu."""
    return tuple(map(int, re.findall(r"\d+", re.split(r"[^\d.]", version)[0])))


def _satisfies(version: str | None, bounds: str) -> bool:
    """Our metadata uses only >= and <, and a bare install has no `packaging` to read them."""
    return version is not None and all(
        (release(version) >= release(bound)) == (relation == ">=")
        for relation, bound in re.findall(r"(>=|<)\s*([\d.]+)", bounds)
    )
