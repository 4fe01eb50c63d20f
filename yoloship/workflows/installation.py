"""Which of yoloship's extras are installed, by the package's own metadata."""

from importlib import metadata

from msgspec import Struct
from packaging.requirements import Requirement

from yoloship.extras import install_command
from yoloship.runtime.devices import cuda_extra

ONNX_RUNTIMES = {"cpu": "onnxruntime", "ort-gpu": "onnxruntime-gpu"}  # by extra
_DEVELOPMENT_EXTRAS = ("bench", "lint", "test")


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
    if not installed_version("yoloship"):
        return {}
    requirements = [Requirement(line) for line in metadata.requires("yoloship") or ()]
    skipped = {*_DEVELOPMENT_EXTRAS, "cuda", "cuda12"} - {cuda_extra()}
    extras = {}
    for extra in sorted(set(metadata.metadata("yoloship").get_all("Provides-Extra", [])) - skipped):
        wanted = {
            each.name: each.specifier
            for each in requirements
            if each.name != "yoloship" and each.marker and each.marker.evaluate({"extra": extra})
        }
        versions = {name: installed_version(name) for name in wanted}
        unmet = tuple(
            name
            for name, version in versions.items()
            if version is None or not wanted[name].contains(version, prereleases=True)
        )
        extras[extra] = Extra(versions, unmet, safe_install_command(extra))
    return extras
