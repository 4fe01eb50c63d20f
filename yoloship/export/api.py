"""`yoloship export`: shape a source as asked, and write it only if it is proved."""

import logging
from typing import get_args

import onnx
from msgspec.structs import replace

from yoloship.artefact.manifest import BatchRange, Layout, Manifest, Precision, Size
from yoloship.artefact.onnx_file import describe
from yoloship.artefact.options import ModelOptions
from yoloship.artefact.reader import artefact_kind
from yoloship.artefact.records import Host, Target
from yoloship.errors import ModelError, YoloshipError
from yoloship.export.commit import Exported, write_proved
from yoloship.export.onnx.decode import append_decode
from yoloship.export.onnx.half import convert_to_half, undo_half
from yoloship.export.onnx_source import OnnxSource
from yoloship.export.quantise.request import Quantiser, choose_quantiser
from yoloship.export.source import SourceModel, open_source
from yoloship.export.spec import Format, destination, variant_tag
from yoloship.export.targets import request
from yoloship.export.targets import triton_server as triton
from yoloship.export.targets.configs import files_beside
from yoloship.export.targets.deployment import append_host
from yoloship.export.targets.request import ExportLayout
from yoloship.export.tensorrt import choose_builder
from yoloship.export.verify.api import sample_images
from yoloship.extras import require
from yoloship.files import PathLike

log = logging.getLogger(__name__)


def export(
    model: PathLike,
    format: Format = "onnx",
    *,
    precision: Precision | None = None,
    size: Size | None = None,
    batch: int | str | None = None,
    layout: ExportLayout | None = None,
    conf: float | None = None,
    iou: float | None = None,
    max_detections: int | None = None,
    data: PathLike | None = None,
    images: PathLike | None = None,
    target: Target | None = None,
    max_loss: float | None = None,
    out: PathLike | None = None,
    cfg: PathLike | None = None,
    names: PathLike | None = None,
    anchors: PathLike | None = None,
) -> Exported:
    """Write `model` in another format. If it fails parity, raise ParityError and write nothing.

    The defaults are the trained size, batch 1, layout `heads`, and FP32 for ONNX or FP16 for an
    engine. `data` supplies the pictures that parity runs. INT8 and FP8 are calibrated on them for
    `target`, and may lose at most `max_loss` AP (0.01). `conf`, `iou` and `max_detections` are
    frozen into layout `nms`, which is also what a Triton repository holds.
    """
    choices = {
        "format": (format, Format),
        "precision": (precision, Precision),
        "layout": (layout, ExportLayout),
        "target": (target, Target),
    }
    for option, (value, allowed) in choices.items():
        if value not in (None, *get_args(allowed)):
            raise YoloshipError(f"Unknown {option} '{value}': use {', '.join(get_args(allowed))}.")
    options = ModelOptions(size, cfg, names, anchors)
    frozen = conf, iou, max_detections
    if format in ("checkpoint", "darknet"):
        replaced = (path := destination(model, format, out)).exists()
        if artefact_kind(model) != "graph":
            raise ModelError(f"{model}: an exported network cannot go back to a weight file.")
        given = any(value is not None for value in (batch, layout, target, max_loss, *frozen))
        if given or precision not in (None, "fp32"):
            raise YoloshipError(
                "--precision, --batch, --layout, --target, --max-loss and NMS thresholds "
                f"do not apply to --format {format}."
            )
        write_weights = require("yoloship.export.weight_files").write_weights
        exported = Exported(path, write_weights(model, options, path), None)
    else:
        if engine := format == "trt":
            choose_builder()  # fail before the slow steps
        if (served := format == "triton") and layout not in (None, "nms"):
            raise YoloshipError("A Triton repository returns final boxes: its layout is nms.")
        pictures = sample_images(data, images)
        source = open_source(model, options)
        was = source.manifest
        precision = precision or ("fp16" if engine and was.precision == "fp32" else was.precision)
        earlier = source.host if isinstance(source, OnnxSource) else None
        host = request.choose_host("nms" if served else layout, earlier, was, *frozen)
        if host:
            if engine:
                request.check_engine(host)
            target = request.host_target(host, precision, target)
            batch = request.host_batch(host, source, batch, served=served)
        old_layout = earlier.layout if earlier else was.layout
        new_layout = host.layout if host else layout or was.layout
        tag = variant_tag(format, precision, target or was.target, new_layout, was.precision)
        source_tag = variant_tag("onnx", was.precision, was.target, old_layout)
        path = destination(model, format, out, tag, source_tag)
        replaced = path.exists()
        quantiser = choose_quantiser(
            source,
            precision,
            engine=engine,
            target=target,
            data=data,
            images=images,
            max_loss=max_loss,
        )
        plain = layout if layout == "heads" or layout == "decoded" else None
        proto, manifest = shaped_onnx(source, precision, batch, plain, quantiser, host)
        side_files = triton.repository_files if served else files_beside
        exported = write_proved(proto, manifest, source, pictures, path, side_files)
        log.info("%s", exported.parity)
        if manifest.quantisation:
            log.info("%s %s", precision, manifest.quantisation)
    log.info("Replaced %s" if replaced else "Wrote %s", path)
    for written in exported.side_files:
        log.info("Wrote %s", written)
    if format == "triton":
        log.info("%s", triton.how_to_serve(path, exported.manifest))
    return exported


def shaped_onnx(
    source: SourceModel,
    precision: Precision | None,
    batch: int | str | None,
    layout: Layout | None,
    quantiser: Quantiser | None = None,
    host: Host | None = None,
) -> tuple[onnx.ModelProto, Manifest]:
    """The source as ONNX, with whatever is asked for changed. INT8 and FP8 need a `quantiser`."""
    was = source.manifest
    manifest = replace(
        was,
        precision=precision or was.precision,
        layout="decoded" if host else layout or was.layout,
        host=host,
        batch=was.batch if batch is None else BatchRange.parse(batch),
    )
    if source.fixed_batch and manifest.batch != was.batch:
        raise ModelError(f"{source.description}: its graph is fixed to batch {was.batch}.")
    if was.layout == "decoded" != manifest.layout:
        raise ModelError(
            f"{source.description}: its boxes are decoded already; use --layout decoded."
        )
    proto = source.onnx()
    if was.holds_fp16:
        undo_half(proto)
    if quantiser:  # before any decoding is added, so that every layout shares one calibration
        proto, record = quantiser(proto, was)
        manifest = replace(manifest, quantisation=record)
    if manifest.layout != was.layout:
        append_decode(proto, manifest)
    if manifest.holds_fp16:
        convert_to_half(proto)
    describe(proto, manifest)
    if host:  # last, so that it stays FP32 and can be taken off again
        append_host(proto, manifest)
    return proto, manifest
