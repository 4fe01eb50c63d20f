"""Where an export goes. By default it replaces nothing but an earlier export."""

from pathlib import Path
from typing import Literal

from yoloship.errors import ModelError, YoloshipError
from yoloship.export.hosts.triton import DEFAULT_REPOSITORY, model_path
from yoloship.files import PathLike
from yoloship.runtime.artefacts import ENGINE_SUFFIXES, manifest_beside
from yoloship.runtime.export_records import Host
from yoloship.runtime.onnx_file import read_onnx, stored_manifest

Format = Literal["onnx", "trt", "triton", "checkpoint", "darknet"]
SUFFIXES: dict[Format, tuple[str, ...]] = {
    "onnx": (".onnx",),
    "trt": ENGINE_SUFFIXES,
    "checkpoint": (".safetensors",),
    "darknet": (".weights",),
}


def destination(
    model: PathLike, format: Format, out: PathLike | None, host: Host | None = None
) -> Path:
    """`out` is a file, or a folder; the default is the model's own folder."""
    if format == "triton":
        return _in_repository(Path(model), out)
    source, suffixes = Path(model), SUFFIXES[format]
    target = source.parent if out is None else Path(out)
    named = target.suffix.lower() in suffixes and not target.is_dir()
    if not named:
        if target.suffix and not target.is_dir():
            raise YoloshipError(
                f"{target}: a --format {format} file ends in {' or '.join(suffixes)}."
            )
        tag = f"-{host.layout}" if host else ""  # so that it replaces no plain export
        target = target / (source.stem.removesuffix(tag) + tag + suffixes[0])
    if target.exists() and source.exists() and target.samefile(source):
        raise YoloshipError(f"{target}: that is the source itself. Name another file with --out.")
    if not named:
        beside = (".cfg", ".names") if format == "darknet" else ()
        for path in (target, *map(target.with_suffix, beside)):
            if path.exists() and not _is_earlier_export(path, format):
                raise YoloshipError(f"{path} exists already. Name the file to write with --out.")
    return target


def _in_repository(source: Path, out: PathLike | None) -> Path:
    repository = source.parent / DEFAULT_REPOSITORY if out is None else Path(out)
    if repository.is_file() or repository.suffix.lower() in (".onnx", *ENGINE_SUFFIXES):
        raise YoloshipError(f"{repository}: for --format triton, --out is the repository's folder.")
    target = model_path(repository, source)
    if target.exists() and not _is_earlier_export(target, "onnx"):
        raise YoloshipError(f"{target} exists already. Choose another repository with --out.")
    if (plan := target.with_suffix(".plan")).exists():
        raise YoloshipError(f"{plan} would go on serving the earlier model. Remove it first.")
    return target


def _is_earlier_export(path: Path, format: Format) -> bool:
    if format == "onnx":
        try:
            return stored_manifest(read_onnx(path), path) is not None
        except ModelError:
            return False
    return format == "trt" and manifest_beside(path).is_file()
