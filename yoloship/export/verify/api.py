"""`yoloship parity`: prove that artefacts give their source's results."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from yoloship.artefact.manifest import Canvas, Precision, Size
from yoloship.artefact.onnx_file import describe
from yoloship.artefact.options import ModelOptions
from yoloship.artefact.reader import (
    Engine,
    artefact_kind,
    open_engine,
    open_onnx,
    read_manifest,
)
from yoloship.errors import ModelError, YoloshipError
from yoloship.export.source import open_source
from yoloship.export.verify.report import ParityReport, Stage
from yoloship.export.verify.stages import Reference, check_engine, check_fused, check_onnx
from yoloship.extras import explain_missing_extras
from yoloship.files import PathLike, sha256_of
from yoloship.runtime.backends import BACKENDS, backends_for
from yoloship.runtime.runner import ON_CPU, RunOptions

log = logging.getLogger(__name__)


@explain_missing_extras()
def parity(
    model: PathLike,
    artefacts: Sequence[PathLike] | PathLike = (),
    *,
    data: PathLike | None = None,
    images: PathLike | None = None,
    device: str = "auto",
    backend: str = "auto",
    precision: Precision | None = None,
    threads: int | None = None,
    size: Size | None = None,
    cfg: PathLike | None = None,
    names: PathLike | None = None,
    anchors: PathLike | None = None,
    manifest: PathLike | None = None,
) -> ParityReport:
    """Compare the fused model and each ONNX file or engine with `model` as it came.

    Each runs as `Detector` would run it with these options; backend `auto` checks every backend
    that it could choose. An artefact is checked at `size`, by default its own. With none given, a
    temporary ONNX file is checked.
    """
    options, run = (
        ModelOptions(size, cfg, names, anchors),
        RunOptions(backend, device, precision, threads),
    )
    pictures = sample_images(data, images)
    given = [artefacts] if isinstance(artefacts, str | os.PathLike) else artefacts
    if not (paths := [Path(path) for path in given]):
        return _check_source(Reference.of(open_source(model, options), pictures), run)

    references: dict[Canvas, Reference] = {}
    stages: list[Stage] = []
    for path in paths:
        if artefact_kind(path) == "graph":
            raise ModelError(f"{path}: parity checks .onnx and .engine files against MODEL.")
        backends_for(artefact_kind(path), run)  # refuse before the slow steps
        canvas = read_manifest(path, ModelOptions(size=size, manifest=manifest)).canvas
        if canvas not in references:
            source = open_source(model, replace(options, size=canvas))
            references[canvas] = Reference.of(source, pictures)
            stages += check_fused(references[canvas], replace(ON_CPU, threads=threads))
        if artefact_kind(path) == "onnx":
            checked = [check_onnx(references[canvas], path, run, canvas)]
        else:
            engine = open_engine(path, ModelOptions(manifest=manifest))
            checked = _check_plan(references[canvas], engine, run)
        stages += (
            checked if size else [_with_sizes(stage, canvas, model, options) for stage in checked]
        )
    return ParityReport(source.description, tuple(stages))


def sample_images(data: PathLike | None, images: PathLike | None) -> list[Path]:
    if data is None:
        if images is not None:
            raise YoloshipError("--images goes with --data, which also takes a folder of images.")
        return []
    from yoloship.data.load import image_paths

    return image_paths(data, images)


def _check_source(reference: Reference, run: RunOptions) -> ParityReport:
    source = reference.source
    on_pytorch = (
        source.fused is not None and BACKENDS[backends_for("graph", run)[0]].runs == "graph"
    )
    if source.fused is None:
        log.warning(
            "%s is compared with its own copy only. To check an export, name its source "
            "first: yoloship parity SOURCE %s",
            *(source.name, source.name),
        )
    stages = check_fused(reference, run if on_pytorch else replace(ON_CPU, threads=run.threads))
    if on_pytorch and run.precision is None and run.device.strip().lower().startswith("cuda"):
        stages += check_fused(reference, replace(run, precision="fp16"))  # on our own convolution
    if not on_pytorch or (run.backend, run.precision) == ("auto", None):
        describe(proto := source.onnx(), source.manifest)
        run = replace(run, device="cpu") if on_pytorch else run  # a GPU needs onnxruntime-gpu
        stages.append(
            check_onnx(reference, Path("temporary.onnx"), run, None, proto.SerializeToString())
        )
    return ParityReport(source.description, tuple(stages))


def _check_plan(reference: Reference, engine: Engine, run: RunOptions) -> list[Stage]:
    _, manifest, path, origin = engine
    if not manifest.engine or (
        origin.is_file() and sha256_of(origin) == manifest.engine.onnx_sha256
    ):
        return [
            check_onnx(reference, origin),
            check_engine(reference, engine, open_onnx(origin), run),
        ]
    absent = "is absent or not the file that it was built from."
    if manifest.quantisation:
        raise ModelError(f"{path}: {origin}, which holds its calibration, {absent}")
    stage = check_engine(reference, engine, None, run)
    if stage.status == "built, not run":
        raise ModelError(
            f"{path}: nothing here can run it, and {origin}, which would be checked instead, "
            f"{absent}"
        )
    return [stage]


def _with_sizes(stage: Stage, canvas: Canvas, model: PathLike, options: ModelOptions) -> Stage:
    """The same weights at two sizes pass, and yet the two files find different boxes."""
    if artefact_kind(model) != "onnx" or (own := read_manifest(model, options).canvas) == canvas:
        return stage
    note = f"the files differ in size, so their boxes do too: {model} is {own}, and ran at {canvas}"
    return msgspec.structs.replace(stage, reason="; ".join(filter(None, [stage.reason, note])))
