"""Turn export's options into a host record, refusing what that host cannot take."""

import logging
from typing import Literal

from yoloship.artefact.manifest import QUANTISED, BatchRange, Layout, Manifest, Precision
from yoloship.artefact.records import TOP_K_LIMIT, FrozenNms, Host, HostLayout, Target
from yoloship.errors import ModelError, YoloshipError
from yoloship.export.source import SourceModel
from yoloship.export.tensorrt import choose_builder
from yoloship.extras import install_command
from yoloship.runtime.detections import Settings

ExportLayout = Literal[Layout, HostLayout]
DEFAULT_NMS = FrozenNms(Settings.conf, Settings.iou, 100)  # 100 rows, as YOLOv7's clients expect
TRITON_BATCH = "1:4:8"

log = logging.getLogger(__name__)


def choose_host(
    layout: ExportLayout | None,
    earlier: Host | None,
    manifest: Manifest,
    conf: float | None,
    iou: float | None,
    max_detections: int | None,
) -> Host | None:
    """None for a plain layout. What is not given comes from `earlier`, the source's record."""
    layout = layout or (earlier.layout if earlier else None)
    if layout != "nms":
        if (conf, iou, max_detections) != (None, None, None):
            raise YoloshipError(
                "--conf, --iou and --max-detections go with --layout nms or --format triton."
            )
        return Host(layout) if layout == "deepstream" or layout == "frigate" else None
    default = earlier.nms if earlier and earlier.nms else DEFAULT_NMS
    asked = Settings(
        conf=default.conf if conf is None else conf,
        iou=default.iou if iou is None else iou,
        max_detections=default.max_detections if max_detections is None else max_detections,
    )
    if asked.max_detections > TOP_K_LIMIT:
        raise YoloshipError(f"--max-detections is at most {TOP_K_LIMIT}, TensorRT's limit.")
    count = min(int(asked.max_detections), manifest.cells)
    return Host("nms", FrozenNms(float(asked.conf), float(asked.iou), count))


def check_engine(host: Host) -> None:
    if host.layout != "nms":
        raise YoloshipError(
            f"--layout {host.layout} is for --format onnx: that host builds its own engine."
        )
    if choose_builder().flavour == "tensorrt_rtx":
        raise YoloshipError(
            "TensorRT-RTX cannot build --layout nms: it has no NonMaxSuppression. On the GPU that "
            f"will run it, use classic TensorRT ({install_command('trt')}); or use --format onnx; "
            "or --layout heads, for which Detector runs NMS on the GPU."
        )


def host_target(host: Host, precision: Precision, target: Target | None) -> Target | None:
    """Whose kernels a quantised file for this host is laid out for."""
    if precision not in QUANTISED:
        return target
    if host.layout == "deepstream":
        if target == "cpu":
            raise YoloshipError("DeepStream runs TensorRT, so --target cpu does not apply.")
        return "tensorrt"
    if host.layout == "frigate":
        if precision == "fp8" or target == "tensorrt":
            raise YoloshipError(
                "Frigate runs ONNX Runtime, whose optimisations spoil files that are quantised "
                "for TensorRT. Use fp16 for a GPU, or int8 with --target cpu."
            )
        return "cpu"
    return target


def host_batch(
    host: Host, source: SourceModel, batch: int | str | None, *, served: bool
) -> int | str | None:
    """The batch to export; None keeps the source's. `served` is for a Triton repository."""
    if host.layout == "frigate":
        _check_frigate(
            source.manifest, BatchRange.parse(1 if batch is None else batch), source.name
        )
        return 1
    if served and batch is None and not source.fixed_batch and not source.manifest.batch.dynamic:
        return TRITON_BATCH
    return batch


def _check_frigate(manifest: Manifest, batch: BatchRange, origin: str) -> None:
    if batch != BatchRange():
        raise ModelError(f"{origin}: Frigate takes batch 1, not {batch}.")
    if manifest.cells <= 4 + len(manifest.names):
        raise ModelError(
            f"{origin}: Frigate reads the longer axis as the boxes, and size {manifest.canvas} "
            f"gives only {manifest.cells} for {len(manifest.names)} classes. Use a larger --size."
        )
    if manifest.resize == "letterbox" and manifest.canvas.width != manifest.canvas.height:
        log.warning(
            "Frigate stretches its square crops to %s, and this model was not trained on "
            "stretched pictures. Prefer a square --size.",
            manifest.canvas,
        )
