"""`yoloship export`: write under a temporary name, prove parity, and only then rename."""

import logging
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple, get_args

import msgspec
import onnx

from yoloship.errors import ModelError, ParityError, YoloshipError
from yoloship.export.destination import Format, destination
from yoloship.export.engine import build_plan, choose_builder, targets_of
from yoloship.export.half import convert_to_half, restore_float
from yoloship.export.onnx_decode import append_decode
from yoloship.export.report import ParityReport, Stage
from yoloship.export.sources import Source, open_source
from yoloship.export.verifier import Verifier
from yoloship.export.verify import sample_images
from yoloship.extras import require
from yoloship.files import PathLike, sha256_of, staged
from yoloship.runtime.artefacts import artefact_kind, manifest_beside, onnx_beside
from yoloship.runtime.manifest import BatchRange, EngineRecord, Layout, Manifest, Precision, Size
from yoloship.runtime.onnx_file import describe
from yoloship.runtime.options import ModelOptions

log = logging.getLogger(__name__)


class Exported(NamedTuple):
    path: Path
    manifest: Manifest
    parity: ParityReport | None  # None for weight files, which are read back and compared exactly


def export(
    model: PathLike,
    format: Format = "onnx",
    *,
    precision: Precision | None = None,
    size: Size | None = None,
    batch: int | str | None = None,
    layout: Layout | None = None,
    data: PathLike | None = None,
    images: PathLike | None = None,
    out: PathLike | None = None,
    cfg: PathLike | None = None,
    names: PathLike | None = None,
    anchors: PathLike | None = None,
) -> Exported:
    """Write `model` in another format. If it fails parity, raise ParityError and write nothing.

    The defaults are the trained size, batch 1, layout `heads`, and FP32 for ONNX or FP16 for an
    engine. `data` supplies the pictures that parity runs.
    """
    choices = {
        "format": (format, Format),
        "precision": (precision, Precision),
        "layout": (layout, Layout),
    }
    for option, (value, allowed) in choices.items():
        if value not in (None, *get_args(allowed)):
            raise YoloshipError(f"Unknown {option} '{value}': use {', '.join(get_args(allowed))}.")
    options = ModelOptions(size, cfg, names, anchors)
    target = destination(model, format, out)
    if format in ("checkpoint", "darknet"):
        if artefact_kind(model) != "graph":
            raise ModelError(f"{model}: an exported network cannot go back to a weight file.")
        if precision not in (None, "fp32") or batch or layout:
            raise YoloshipError(
                f"--precision, --batch and --layout do not apply to --format {format}."
            )
        write_weights = require("yoloship.export.weight_files").write_weights
        exported = Exported(target, write_weights(model, options, target), None)
    else:
        if format == "trt":
            choose_builder()  # fail before the slow steps
            precision = precision or "fp16"
        pictures = sample_images(data, images)
        source = open_source(model, options)
        proto, manifest = shaped_onnx(source, precision, batch, layout)
        write = _write_engine if format == "trt" else _write_onnx
        exported = write(proto, manifest, _Proof(source, pictures, model), target)
        log.info("%s", exported.parity)
    log.info("Wrote %s", target)
    return exported


def shaped_onnx(
    source: Source, precision: Precision | None, batch: int | str | None, layout: Layout | None
) -> tuple[onnx.ModelProto, Manifest]:
    """The source as ONNX, with whatever is asked for changed."""
    was = source.manifest
    manifest = msgspec.structs.replace(
        was,
        precision=precision or was.precision,
        layout=layout or was.layout,
        batch=was.batch if batch is None else BatchRange.parse(batch),
    )
    if source.fixed_batch and manifest.batch != was.batch:
        raise ModelError(f"{source.description}: its graph is fixed to batch {was.batch}.")
    if was.layout == "decoded" != manifest.layout:
        raise ModelError(
            f"{source.description}: its boxes are decoded already; use --layout decoded."
        )
    proto = source.onnx()
    if manifest.layout != was.layout:
        append_decode(proto, manifest)
    if was.precision == "fp16":
        restore_float(proto)
    if manifest.precision == "fp16":
        convert_to_half(proto)
    describe(proto, manifest)
    return proto, manifest


class _Proof:
    """Collects parity stages, and stops the export at the first that fails."""

    def __init__(self, source: Source, pictures: list[Path], origin: PathLike) -> None:
        self.verifier = Verifier(source, pictures)
        self.report = ParityReport(source.description, ())
        self._origin = origin
        for stage in self.verifier.fused_stages():
            self.require(stage)

    def require(self, stage: Stage) -> None:
        self.report = ParityReport(self.report.reference, (*self.report.stages, stage))
        if not self.report.passed:
            raise ParityError(
                f"{self._origin}: the export failed, and nothing was written. {self.report}"
            )


def _write_onnx(
    proto: onnx.ModelProto, manifest: Manifest, proof: _Proof, target: Path
) -> Exported:
    with staged(target) as temporary:
        temporary.write_bytes(proto.SerializeToString())
        proof.require(proof.verifier.onnx_stage(temporary, target))
    return Exported(target, manifest, proof.report)


def _write_engine(
    proto: onnx.ModelProto, manifest: Manifest, proof: _Proof, target: Path
) -> Exported:
    library = choose_builder()
    with ExitStack() as files:
        described, plan, origin = (
            files.enter_context(staged(path))
            for path in (manifest_beside(target), target, onnx_beside(target))
        )
        origin.write_bytes(proto.SerializeToString())
        proof.require(proof.verifier.onnx_stage(origin, onnx_beside(target)))
        log.info("Building the engine with %s", library)
        plan.write_bytes(build_plan(origin.read_bytes(), manifest))
        record = EngineRecord(
            plan_sha256=sha256_of(plan),
            onnx_sha256=sha256_of(origin),
            builder=library.flavour,
            version=library.version,
            targets=targets_of(library),
            ran=False,
            probe=proof.verifier.probe(manifest),
        )
        stage = proof.verifier.engine_stage(
            plan, msgspec.structs.replace(manifest, engine=record), target
        )
        proof.require(stage)
        record = msgspec.structs.replace(record, ran=stage.status == "passed")
        manifest = msgspec.structs.replace(manifest, engine=record)
        described.write_bytes(msgspec.json.format(manifest.to_json().encode()))
    return Exported(target, manifest, proof.report)
