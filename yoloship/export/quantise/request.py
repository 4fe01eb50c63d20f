"""Turn export's options into the pass that gives a source the quantisation asked for."""

from collections.abc import Callable
from functools import partial

import msgspec
import onnx

from yoloship.artefact.manifest import QUANTISED, Manifest, Precision
from yoloship.artefact.records import Quantisation, Target
from yoloship.errors import ModelError, YoloshipError
from yoloship.export.quantise.calibration import Calibration
from yoloship.export.quantise.plan import placed_for_tensorrt
from yoloship.export.quantise.samples import choose_samples
from yoloship.export.source import SourceModel
from yoloship.extras import require
from yoloship.files import PathLike

DEFAULT_MAX_LOSS = 0.01

# From a source's graph, with nothing FP16 in it, to a Q/DQ graph.
Quantiser = Callable[[onnx.ModelProto, Manifest], tuple[onnx.ModelProto, Quantisation]]


def choose_quantiser(
    source: SourceModel,
    precision: Precision,
    *,
    engine: bool,
    target: Target | None,
    data: PathLike | None,
    images: PathLike | None,
    max_loss: float | None,
) -> Quantiser | None:
    """None for a float export."""
    was = source.manifest
    if was.quantisation and precision != was.precision:
        raise ModelError(
            f"{source.name}: its weights are rounded to {was.precision}. "
            f"For {precision}, export the float model."
        )
    if precision not in QUANTISED:
        if target is not None or max_loss is not None:
            raise YoloshipError("--target and --max-loss go with --precision int8 or fp8.")
        return None
    if max_loss is not None and not 0 <= max_loss < 1:
        raise YoloshipError(f"--max-loss is in AP, from 0 to below 1, not {max_loss}.")
    if engine or precision == "fp8":
        if target == "cpu":
            raise YoloshipError("--target cpu is for INT8 ONNX files: not FP8, and not engines.")
        target = "tensorrt"
    target = target or was.target or "cpu"
    if was.quantisation:
        return partial(_keep_or_place_anew, source.name, target, max_loss)
    samples = choose_samples(data, images)
    limit = DEFAULT_MAX_LOSS if max_loss is None else max_loss
    search = require("yoloship.export.quantise.search")
    return partial(search.quantise_within_limit, precision, target, samples, limit)


def _keep_or_place_anew(
    origin: str, target: Target, max_loss: float | None, proto: onnx.ModelProto, manifest: Manifest
) -> tuple[onnx.ModelProto, Quantisation]:
    """The gate's stored results stand in for the images."""
    record = manifest.quantisation
    assert record is not None
    again = f"Export the float model with --precision {manifest.precision} --target {target}."
    if (canvas := Calibration.stored_in(proto, origin).canvas) != manifest.canvas:
        raise ModelError(f"{origin}: its accuracy was measured at size {canvas} only. {again}")
    result = next((gate for gate in record.gates if gate.target == target), None)
    if result is None:
        raise ModelError(f"{origin}: its accuracy was never measured for {target}. {again}")
    if max_loss is not None:
        result = msgspec.structs.replace(result, limit=max_loss)
    if not result.passed:
        raise ModelError(f"{origin}: placed for {target}, it fails the gate: {result}. {again}")
    if target == record.target:
        return proto, record
    candidate = placed_for_tensorrt(proto, manifest, origin)(result.float_layers)
    return candidate.proto, msgspec.structs.replace(candidate.record, gates=(result,))
