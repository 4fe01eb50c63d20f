"""Prove an export in memory, and only then put its files in place, all together."""

import logging
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from yoloship.artefact.manifest import Manifest
from yoloship.artefact.reader import Engine, OnnxModel, manifest_beside, onnx_beside, read_manifest
from yoloship.artefact.records import EngineRecord
from yoloship.errors import ParityError, YoloshipError
from yoloship.export import tensorrt
from yoloship.export.spec import ExportSpec, deployment_of
from yoloship.export.verify.report import ParityReport, Stage
from yoloship.export.verify.stages import Reference, check_engine, check_fused, check_onnx, probe_of
from yoloship.files import holds, refuse_to_overwrite, write_together

log = logging.getLogger(__name__)


class Speed(NamedTuple):
    """Milliseconds for one image on this CPU."""

    int8_ms: float
    int8_backend: str
    fp32_ms: float
    fp32_backend: str

    def __str__(self) -> str:
        ratio = self.fp32_ms / self.int8_ms
        verdict = f"{ratio:.2f}x as fast" if ratio > 1 else "no faster, so prefer FP32 here"
        return (
            f"On this CPU, INT8 takes {self.int8_ms:.3g} ms ({self.int8_backend}) and FP32 "
            f"{self.fp32_ms:.3g} ms ({self.fp32_backend}): {verdict}."
        )


class Exported(NamedTuple):
    path: Path
    manifest: Manifest
    parity: ParityReport | None  # None for weight files, which are read back and compared exactly
    side_files: tuple[Path, ...] = ()  # a host's config and labels
    speed: Speed | None = None  # of INT8 for the CPU
    ap: float | None = None  # on the data's validation images, if it has labels


def write_proved(model: OnnxModel, reference: Reference, spec: ExportSpec) -> Exported:
    """A failure leaves not even an empty folder, which would stop a Triton server starting."""
    path, manifest, content = spec.path, model.manifest, model.proto.SerializeToString()
    sides, replaceable = _side_files(spec, manifest), _earlier_side_files(spec)
    refuse_to_overwrite(sides, replaceable)
    report = _require(
        reference, ParityReport(reference.source.description, ()), *check_fused(reference)
    )
    files = {(onnx_path := onnx_beside(path) if spec.format == "trt" else path): content}
    report = _require(reference, report, check_onnx(reference, onnx_path, content=content))
    if spec.format == "trt":
        plan, record = _build(model, content, reference, path)
        engine = Engine(plan, replace(manifest, engine=record), path, onnx_path)
        report = _require(reference, report, stage := check_engine(reference, engine, model))
        manifest = replace(manifest, engine=replace(record, ran=stage.status == "passed"))
        described = msgspec.json.format(manifest.to_json().encode())
        files = {manifest_beside(path): described, path: plan, **files}
    write_together(sides | files)
    for stale in replaceable - sides.keys():  # they would describe the new model wrongly
        stale.unlink()
    return Exported(path, manifest, report, tuple(sides))


def _require(reference: Reference, earlier: ParityReport, *stages: Stage) -> ParityReport:
    report = replace(earlier, stages=(*earlier.stages, *stages))
    if report.failed:
        name = reference.source.name
        raise ParityError(f"{name}: the export failed, and nothing was written. {report}")
    return report


def _build(
    model: OnnxModel, content: bytes, reference: Reference, path: Path
) -> tuple[bytes, EngineRecord]:
    library, onnx_sha256 = tensorrt.choose_builder(), sha256(content).hexdigest()
    earlier = tensorrt.plan_built_earlier(path, onnx_sha256, model.manifest)
    log.info("Reusing the engine of %s" if earlier else "Building the engine with %s", library)
    plan = earlier or tensorrt.build_plan(content, model.manifest)
    return plan, EngineRecord(
        plan_sha256=sha256(plan).hexdigest(),
        onnx_sha256=onnx_sha256,
        builder=library.flavour,
        version=library.version,
        targets=tensorrt.targets_of(library, model.manifest),
        ran=False,
        probe=probe_of(reference, model),
    )


def _side_files(spec: ExportSpec, manifest: Manifest) -> dict[Path, bytes]:
    deployment = deployment_of(spec.format, manifest.host)
    texts = deployment.side_files(spec.path, manifest) if deployment else {}
    return {path: text.encode() for path, text in texts.items()}


def _earlier_side_files(spec: ExportSpec) -> set[Path]:
    """A file is an export's if it is, to the byte, what the model now at that path generates."""
    try:
        earlier = _side_files(spec, read_manifest(spec.path)) if spec.path.is_file() else {}
    except YoloshipError:
        return set()
    return {path for path, content in earlier.items() if holds(path, content)}
