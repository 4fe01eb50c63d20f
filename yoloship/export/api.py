"""`yoloship export`: shape a source as asked, and write it only if it is proved."""

import logging
from contextlib import closing
from pathlib import Path

from msgspec.structs import replace

from yoloship.artefact.manifest import Precision, Size
from yoloship.artefact.onnx_file import describe, restore_float
from yoloship.artefact.options import ModelOptions
from yoloship.artefact.reader import OnnxModel, artefact_kind, onnx_beside, open_onnx
from yoloship.artefact.records import Target
from yoloship.data.classes import match_classes
from yoloship.data.records import Split
from yoloship.errors import DataError, ImageError, ModelError
from yoloship.export.accuracy import (
    REPORT_IMAGES,
    average_precision,
    labelled_split,
    with_size,
)
from yoloship.export.commit import Exported, Speed, write_proved
from yoloship.export.headroom import mark_overflow
from yoloship.export.onnx.decode import append_decode
from yoloship.export.onnx.half import convert_to_half
from yoloship.export.quantise.gate import MIN_AP
from yoloship.export.quantise.qdq import dequantised
from yoloship.export.quantise.samples import choose_samples
from yoloship.export.quantise.search import keep_or_place_anew, quantise_within_limit
from yoloship.export.source import SourceModel, open_source
from yoloship.export.spec import (
    ExportLayout,
    ExportSpec,
    Format,
    Request,
    deployment_of,
    destination,
)
from yoloship.export.targets.triton_server import how_to_serve
from yoloship.export.tensorrt import choose_builder
from yoloship.export.verify.api import sample_images
from yoloship.export.verify.stages import Reference
from yoloship.extras import explain_missing_extras
from yoloship.files import PathLike
from yoloship.runtime.backends import open_each, open_runner
from yoloship.runtime.backends.fastest import least_seconds
from yoloship.runtime.runner import AUTO, ON_CPU

log = logging.getLogger(__name__)


@explain_missing_extras()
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
    engine. `data` supplies the pictures that parity runs, and its labels give the AP. INT8 and FP8
    are calibrated on them for `target`, and may lose at most `max_loss` AP (0.01). `conf`, `iou`
    and `max_detections` are frozen into layout `nms`, which is also what a Triton repository holds.
    """
    asked = Request(
        format, precision, batch, layout, conf, iou, max_detections, target, max_loss, out
    )
    if format == "trt":
        choose_builder()  # fail before the slow steps
    pictures, labels = sample_images(data, images), labelled_split(data, images)
    options = with_size(model, ModelOptions(size, cfg, names, anchors), labels)
    if asked.writes_weights:
        replaced = (path := destination(model, format, out)).exists()
        if artefact_kind(model) != "graph":
            raise ModelError(f"{model}: an exported network cannot go back to a weight file.")
        from yoloship.export.weight_files import write_weights

        exported = Exported(path, write_weights(model, options, path), None)
    else:
        source = open_source(model, options)
        spec = ExportSpec.resolve(asked, source)
        replaced, network = (
            spec.path.exists(),
            OnnxModel(source.onnx(), source.manifest, source.name),
        )
        if source.manifest.holds_fp16:
            restore_float(network.proto)
        # Before any decoding is added, so that every layout shares one calibration.
        network = _quantised(network, spec, data, images)
        if spec.manifest.precision == "fp16" or spec.target == "tensorrt":
            mark_overflow(network, pictures)
        network = shaped(network, spec)
        exported = write_proved(network, Reference.of(source, pictures), spec)
        log.info("%s", exported.parity)
        if exported.manifest.quantisation:
            log.info("%s %s", exported.manifest.precision, exported.manifest.quantisation)
        if spec.target == "cpu":
            exported = exported._replace(speed=_speed(spec.path, source))
            log.info("%s", exported.speed)
    if labels:
        exported = exported._replace(ap=_report_ap(exported, labels))
    log.info("Replaced %s" if replaced else "Wrote %s", exported.path)
    for written in exported.side_files:
        log.info("Wrote %s", written)
    if format == "triton":
        log.info("%s", how_to_serve(exported.path, exported.manifest))
    return exported


def shaped(network: OnnxModel, spec: ExportSpec) -> OnnxModel:
    """Edit a network with nothing FP16 in it into the layout, precision and batch of `spec`."""
    proto, was, origin = network
    manifest = replace(spec.manifest, quantisation=was.quantisation)
    if manifest.layout != was.layout:
        append_decode(proto, manifest)
    if manifest.holds_fp16:
        convert_to_half(proto)
    describe(proto, manifest)
    if deployment := deployment_of(spec.format, manifest.host):
        deployment.append_to(proto, manifest)  # last, so that it stays FP32 and can be taken off
    return OnnxModel(proto, manifest, origin)


def _quantised(
    network: OnnxModel, spec: ExportSpec, data: PathLike | None, images: PathLike | None
) -> OnnxModel:
    if spec.target is None:
        return network
    if network.manifest.quantisation or spec.max_loss is None:
        return keep_or_place_anew(network, spec.target, spec.max_loss)
    samples, precision = choose_samples(data, images), spec.manifest.precision
    return quantise_within_limit(network, precision, spec.target, samples, spec.max_loss)


def _speed(path: Path, source: SourceModel) -> Speed:
    """Each precision on its fastest backend, which `Detector` then need not find out again."""
    quantised = open_runner(path, ON_CPU)
    manifest = replace(
        source.manifest, precision="fp32", quantisation=None, batch=quantised.manifest.batch
    )
    proto = dequantised(source.onnx())
    if manifest.layout != quantised.manifest.layout:
        append_decode(proto, manifest := replace(manifest, layout="decoded"))
    describe(proto, manifest)
    floats = list(open_each(OnnxModel(proto, manifest), ON_CPU))
    int8, *fp32 = (1000 * seconds for seconds in least_seconds([quantised, *floats]))
    return Speed(int8, quantised.backend, min(fp32), floats[fp32.index(min(fp32))].backend)


def _report_ap(exported: Exported, labels: Split) -> float | None:
    """An engine that cannot run here is stood in for by its ONNX file."""
    path, engine = exported.path, exported.manifest.engine
    path = onnx_beside(path) if engine and not engine.ran else path
    model: object = path
    if artefact_kind(path) == "onnx" and exported.manifest.host:  # thresholds must be free
        inside = open_onnx(path)
        model = inside._replace(manifest=replace(inside.manifest, host=None))
    try:
        with closing(open_runner(model, AUTO if engine and engine.ran else ON_CPU)) as runner:
            class_id = match_classes(runner.manifest.names, labels.names)
            ap = average_precision(runner, labels, class_id, REPORT_IMAGES)
    except (DataError, ImageError) as error:
        log.warning("Its AP is not measured. %s", error)
        return None
    count, size = min(len(labels.samples), REPORT_IMAGES), exported.manifest.canvas
    log.info(
        "AP of %s: %.4f at size %s, on %d images of '%s'.", path.name, ap, size, count, labels.name
    )
    if ap < MIN_AP:
        log.warning("That is next to nothing: check --size, and that the data suits the model.")
    return ap
