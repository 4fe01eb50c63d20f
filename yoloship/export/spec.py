"""Where an export goes. By default it replaces nothing but an earlier export."""

from pathlib import Path
from typing import Literal

from yoloship.artefact.manifest import Precision
from yoloship.artefact.onnx_file import read_onnx, stored_manifest
from yoloship.artefact.reader import ENGINE_SUFFIXES, artefact_kind, manifest_beside
from yoloship.artefact.records import Target
from yoloship.errors import ModelError, YoloshipError
from yoloship.export.targets.triton_server import DEFAULT_REPOSITORY, model_path
from yoloship.files import PathLike

Format = Literal["onnx", "trt", "triton", "checkpoint", "darknet"]
SUFFIXES: dict[Format, tuple[str, ...]] = {
    "onnx": (".onnx",),
    "trt": ENGINE_SUFFIXES,
    "checkpoint": (".safetensors",),
    "darknet": (".weights",),
}


def variant_tag(
    format: Format,
    precision: Precision,
    target: Target | None,
    layout: str,
    source_precision: Precision = "fp32",
) -> str:
    """What a default name says beyond the defaults, so that no variant replaces another."""
    engine, tag = format == "trt", ""
    # FP32 made from rounded weights must not take the place of the exact export.
    usual = precision == "fp16" if engine else precision == source_precision == "fp32"
    if not usual:
        tag += f"-{precision}"
    if precision == "int8" and target == "tensorrt" and not engine:
        tag += "-tensorrt"
    return tag if layout == "heads" else f"{tag}-{layout}"


def destination(
    model: PathLike, format: Format, out: PathLike | None, tag: str = "", source_tag: str = ""
) -> Path:
    """`out` is a file, or a folder; the default is the model's own folder.

    A default name is the source's, with `tag` in place of `source_tag`.
    """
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
        stem = Path(source.stem).stem if artefact_kind(source.stem) == "engine" else source.stem
        target = target / (stem.removesuffix(source_tag).removesuffix(tag) + tag + suffixes[0])
    if target.exists() and source.exists() and target.samefile(source):
        raise YoloshipError(f"{target}: that is the source itself. Name another file with --out.")
    if not named and target.exists() and not _is_earlier_export(target, format):
        raise YoloshipError(f"{target} exists already. Name the file to write with --out.")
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
