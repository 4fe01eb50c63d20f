"""yoloship as a contender, through its public export and `Detector`."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.baselines import CALIBRATION_FRAME, GATE_DATA, Factory
from yoloship import Detections, Detector
from yoloship.artefact.manifest import Precision
from yoloship.artefact.options import NO_OPTIONS
from yoloship.export import export
from yoloship.export.api import shaped
from yoloship.export.commit import Exported, write_proved
from yoloship.export.quantise.calibration import calibrate
from yoloship.export.quantise.plan import QuantisationPlan, float_network
from yoloship.export.source import open_source
from yoloship.export.spec import ExportSpec, Format, Request
from yoloship.export.tensorrt import choose_builder
from yoloship.export.verify.stages import Reference
from yoloship.model.checkpoint import save_checkpoint
from yoloship.model.graph import Model
from yoloship.runtime.detections import Settings
from yoloship.runtime.images import Pixels


class Ours:
    def __init__(self, path: Path, **options: Any) -> None:
        self.path, self.detector = path, Detector(path, **options)

    def detect(self, frames: Sequence[Pixels], conf: float) -> list[Detections]:
        return self.detector(list(frames), conf=conf)

    def network_seconds(self, frames: Sequence[Pixels], conf: float) -> float:
        return self.detector.time_stages(frames, Settings(conf))["network"]


def checkpoint(model: Model, folder: Path) -> Path:
    save_checkpoint(model, path := folder / "model.safetensors")
    return path


def on_pytorch(model: Model, _: bool, folder: Path) -> Ours:
    return Ours(checkpoint(model, folder), device="cuda", precision="fp16")


def in_bf16(model: Model, _: bool, folder: Path) -> Ours:
    path = export(checkpoint(model, folder), batch=model.manifest.batch.max).path
    return Ours(path, device="cpu", precision="bf16")


def exported(suffix: str, precision: Precision, model: Model, gpu: bool, folder: Path) -> Ours:
    path = export(
        checkpoint(model, folder),
        "onnx" if suffix == "onnx" else "trt",
        precision=precision,
        batch=model.manifest.batch.max,
        out=folder / f"{precision}.{suffix}",
    ).path
    return Ours(path, device="cuda" if gpu else "cpu")


def export_ungated(
    model: Path,
    out: Path,
    images: Sequence[Path],
    precision: Precision = "int8",
    float_layers: Sequence[str] = (),
    batch: int | None = None,
) -> Exported:
    """Quantise seeded weights, which have no accuracy to gate on. Parity still applies."""
    source = open_source(model, NO_OPTIONS)
    request = Request("onnx" if out.suffix == ".onnx" else "trt", precision, batch, out=out)
    spec, network = (
        ExportSpec.resolve(request, source),
        float_network(source.onnx(), source.manifest),
    )
    assert spec.target
    calibration = calibrate(network, source.manifest, images)
    plan = QuantisationPlan(calibration, precision, spec.target, tuple(float_layers))
    built = shaped(plan.apply(network, source.manifest), spec)
    return write_proved(built, Reference.of(source, [images[0]]), spec)


def quantised(suffix: str, precision: Precision, model: Model, gpu: bool, folder: Path) -> Ours:
    """Gated on the photos in `folder`; seeded weights have no accuracy, and skip the gate."""
    source, out = checkpoint(model, folder), folder / f"{precision}.{suffix}"
    batch = model.manifest.batch.max
    if (data := folder / GATE_DATA).exists():
        format: Format = "onnx" if suffix == "onnx" else "trt"
        export(source, format, precision=precision, batch=batch, data=data, out=out)
    else:
        if suffix == "engine":
            choose_builder()  # fail before the slow steps
        export_ungated(source, out, [folder / CALIBRATION_FRAME], precision, batch=batch)
    return Ours(out, device="cuda" if gpu else "cpu")


CPU_OURS: dict[str, Factory] = {
    "yoloship FP32": partial(exported, "onnx", "fp32"),
    "yoloship bf16": in_bf16,
    "yoloship INT8": partial(quantised, "onnx", "int8"),
}
GPU_OURS: dict[str, Factory] = {
    "yoloship FP16, checkpoint": on_pytorch,
    "yoloship FP16, TensorRT": partial(exported, "engine", "fp16"),
    "yoloship INT8, TensorRT": partial(quantised, "engine", "int8"),
    "yoloship FP8, TensorRT": partial(quantised, "engine", "fp8"),
}
