"""Every default, refusal and file name of an export, resolved once and before any slow step."""

import os
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Literal, get_args

from msgspec.structs import replace

from yoloship.artefact.manifest import (
    QUANTISED,
    BatchRange,
    FilePrecision,
    Layout,
    Manifest,
    Precision,
)
from yoloship.artefact.onnx_file import read_onnx, stored_manifest
from yoloship.artefact.reader import ENGINE_SUFFIXES, artefact_kind, manifest_beside, read_manifest
from yoloship.artefact.records import Host, HostLayout, Target
from yoloship.errors import ModelError, YoloshipError
from yoloship.export.source import SourceModel
from yoloship.export.targets import DEPLOYMENTS, nms
from yoloship.export.targets.deployment import Deployment
from yoloship.export.targets.triton_server import DEFAULT_REPOSITORY, model_path
from yoloship.files import PathLike

Format = Literal["onnx", "trt", "triton", "checkpoint", "darknet"]
ExportLayout = Literal[Layout, HostLayout]
SUFFIXES: dict[Format, tuple[str, ...]] = {
    "onnx": (".onnx",),
    "trt": ENGINE_SUFFIXES,
    "checkpoint": (".safetensors",),
    "darknet": (".weights",),
}
DEFAULT_MAX_LOSS = 0.01


@dataclass(frozen=True)
class Request:
    """What the user asked for; None leaves a choice open."""

    format: Format = "onnx"
    precision: Precision | None = None
    batch: int | str | None = None
    layout: ExportLayout | None = None
    conf: float | None = None
    iou: float | None = None
    max_detections: int | None = None
    target: Target | None = None
    max_loss: float | None = None
    out: PathLike | None = None

    def __post_init__(self) -> None:
        if self.precision == "bf16":
            raise YoloshipError("bf16 needs no export: give it to whatever runs the FP32 file.")
        choices = {
            "format": Format,
            "precision": FilePrecision,
            "layout": ExportLayout,
            "target": Target,
        }
        for option, kind in choices.items():
            if (value := getattr(self, option)) not in (None, *(allowed := get_args(kind))):
                raise YoloshipError(f"Unknown {option} '{value}': use {', '.join(allowed)}.")
        if self.format == "triton" and self.layout not in (None, "nms"):
            raise YoloshipError("A Triton repository returns final boxes: its layout is nms.")
        plain = Request.__dataclass_fields__.keys() - {"format", "out", "precision"}
        shaped = self.precision not in (None, "fp32") or any(
            vars(self)[n] is not None for n in plain
        )
        if self.writes_weights and shaped:
            raise YoloshipError(
                "--precision, --batch, --layout, --target, --max-loss and NMS thresholds "
                f"do not apply to --format {self.format}."
            )

    @property
    def writes_weights(self) -> bool:
        return self.format in ("checkpoint", "darknet")


@dataclass(frozen=True)
class ExportSpec:
    """An ONNX file, an engine or a repository that is yet to be made."""

    format: Format
    path: Path
    manifest: Manifest  # quantisation and the engine builder add their records
    target: Target | None  # None for a float export
    max_loss: float | None  # None: a source that is quantised already keeps its limit

    @classmethod
    def resolve(cls, asked: Request, source: SourceModel) -> "ExportSpec":
        was, engine = source.manifest, asked.format == "trt"
        precision = asked.precision or (
            "fp16" if engine and was.precision == "fp32" else was.precision
        )
        host, target = _host(asked, source), asked.target
        batch = None if asked.batch is None else BatchRange.parse(asked.batch)
        if deployment := deployment_of(asked.format, host):
            if engine:
                deployment.check_engine()
            target = deployment.target(precision, target) if precision in QUANTISED else target
            batch = deployment.batch(source, batch)
        layout = "decoded" if host else asked.layout or was.layout
        manifest = replace(
            was, precision=precision, layout=layout, host=host, batch=batch or was.batch
        )
        if source.fixed_batch and manifest.batch != was.batch:
            raise ModelError(f"{source.description}: its graph is fixed to batch {was.batch}.")
        if was.layout == "decoded" != layout:
            raise ModelError(
                f"{source.description}: its boxes are decoded already; use --layout decoded."
            )
        target = _target(asked, source, precision, target)
        tag = variant_tag(asked.format, precision, target, (host or manifest).layout, was.precision)
        source_tag = variant_tag("onnx", was.precision, was.target, (source.host or was).layout)
        path = destination(source.name, asked.format, asked.out, tag, source_tag)
        manifest = replace(manifest, source_id=_source_id(source, path))
        if path.exists() and (asked.out is None or Path(asked.out) != path):
            _check_replaceable(path, manifest, source)
        by_default = asked.max_loss is None and not was.quantisation
        return cls(
            asked.format, path, manifest, target, DEFAULT_MAX_LOSS if by_default else asked.max_loss
        )


def deployment_of(format: Format, host: Host | None) -> Deployment | None:
    return DEPLOYMENTS[format if format in DEPLOYMENTS else host.layout] if host else None


def _host(asked: Request, source: SourceModel) -> Host | None:
    """None for a plain layout."""
    earlier = source.host
    layout = "nms" if asked.format == "triton" else asked.layout or (earlier and earlier.layout)
    frozen = {name: vars(asked)[name] for name in ("conf", "iou", "max_detections")}
    if layout == "nms":
        if source.manifest.nms_free:
            frozen["iou"] = 1.0
        return Host(
            "nms", nms.freeze(earlier.nms if earlier else None, source.manifest.cells, **frozen)
        )
    if any(value is not None for value in frozen.values()):
        raise YoloshipError(
            "--conf, --iou and --max-detections go with --layout nms or --format triton."
        )
    return Host(layout) if layout == "deepstream" or layout == "frigate" else None


def _target(
    asked: Request, source: SourceModel, precision: Precision, target: Target | None
) -> Target | None:
    was = source.manifest
    if was.quantisation and precision != was.precision:
        raise ModelError(
            f"{source.name}: its weights are rounded to {was.precision}. "
            f"For {precision}, export the float model."
        )
    if precision not in QUANTISED:
        if target is not None or asked.max_loss is not None:
            raise YoloshipError("--target and --max-loss go with --precision int8 or fp8.")
        return None
    if asked.max_loss is not None and not 0 <= asked.max_loss < 1:
        raise YoloshipError(f"--max-loss is in AP, from 0 to below 1, not {asked.max_loss}.")
    if asked.format == "trt" or precision == "fp8":
        if target == "cpu":
            raise YoloshipError("--target cpu is for INT8 ONNX files: not FP8, and not engines.")
        return "tensorrt"
    return target or was.target or "cpu"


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
    if not os.access(folder := next(p for p in target.absolute().parents if p.exists()), os.W_OK):
        raise YoloshipError(f"{target}: no permission to write in {folder}.")
    return target


def _source_id(source: SourceModel, path: Path) -> str:
    """Hashed, so that a shipped file tells nothing of its maker's folders."""
    file, folder = Path(source.name).resolve(), path.resolve().parent
    if source.manifest.source_id and file.parent == folder:  # an export stands for its own source
        return source.manifest.source_id
    relative = os.path.relpath(file, folder) if file.anchor == folder.anchor else str(file)
    return sha256(os.fsencode(relative)).hexdigest()[:16]


def _check_replaceable(path: Path, manifest: Manifest, source: SourceModel) -> None:
    """Every run's model is called `best`, so a default name alone does not make it the same."""
    try:
        earlier = read_manifest(path)
    except ModelError:  # a damaged plan
        return
    same = earlier.source_id == manifest.source_id
    if not earlier.source_id:  # it records none: its weights or its folder must tell
        beside = path.resolve().parent == Path(source.name).resolve().parent
        same = beside or earlier.source_sha256 == manifest.source_sha256
    if not same or earlier.canvas != manifest.canvas:
        what = f"at size {earlier.canvas}" if same else "of another model"
        raise YoloshipError(
            f"{path} is an export {what}. Remove it, or say what to write with --out."
        )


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
