"""Run each form of a model on the same pictures as its source, and judge the difference."""

import copy
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from pathlib import Path

import numpy as np
from msgspec.structs import astuple, replace

from yoloship.artefact.manifest import Canvas, Manifest
from yoloship.artefact.onnx_file import read_onnx
from yoloship.artefact.options import ModelOptions
from yoloship.artefact.reader import Engine, OnnxModel, open_onnx
from yoloship.artefact.records import Norm, Probe
from yoloship.data.records import spread
from yoloship.errors import ModelError
from yoloship.export.onnx.half import FP16_MAX, held_in_fp32, simulate_half
from yoloship.export.onnx.overflow import measure_peaks, values_over
from yoloship.export.quantise.plan import QuantisationPlan, as_written, float_network
from yoloship.export.quantise.qdq import dequantised
from yoloship.export.quantise.topology import Topology
from yoloship.export.source import SourceModel
from yoloship.export.verify import compare, divergence
from yoloship.export.verify.compare import Outputs, count_boxes, detects_its_own_boxes, measure
from yoloship.export.verify.hosted import run_whole_file
from yoloship.export.verify.report import UNBOUNDED, Errors, Stage
from yoloship.runtime.backends import open_each, open_runner
from yoloship.runtime.backends.tensorrt_engine import flavour_for
from yoloship.runtime.backends.tensorrt_library import can_run
from yoloship.runtime.devices import choose_gpu
from yoloship.runtime.images import load_image
from yoloship.runtime.letterbox import Canvases, as_floats, letterbox
from yoloship.runtime.probe import make_probe, probe_input, structured_picture
from yoloship.runtime.runner import AUTO, LITERAL, ON_CPU, PLAIN, Runner, RunOptions

FP32_LIMIT = 1e-3
HALF_MULTIPLE = 4  # of the error that rounding each layer gives; other kernels round elsewhere
QUANTISED_MULTIPLE = 2  # likewise: one code that rounds the other way changes all after it
MAX_IMAGES = 8
_RULES = (
    "names",
    "levels",
    "canvas",
    "score_rule",
    "nms_free",
    "resize",
    "pad_value",
    "color_order",
)


def parity_canvases(manifest: Manifest, images: Sequence[Path]) -> Canvases:
    """With no images it uses structured pictures."""
    pictures = [load_image(path) for path in spread(images, MAX_IMAGES)] or [
        structured_picture(manifest.canvas, variant) for variant in range(2)
    ]
    return letterbox(pictures, manifest)[0]


@dataclass(frozen=True, eq=False)
class Reference:
    """A source, some pictures, and what follows from those alone."""

    source: SourceModel
    canvases: Canvases

    @classmethod
    def of(cls, source: SourceModel, images: list[Path]) -> "Reference":
        reference = cls(source, parity_canvases(source.manifest, images))
        if not reference.outputs.finite():
            raise ModelError(f"{source.description} itself gives NaN or infinite values.")
        return reference

    @cached_property
    def outputs(self) -> Outputs:
        return self.run(self.source.reference)

    @cached_property
    def in_fp16(self) -> Outputs:
        """Values that would overflow are not rounded, as in a correct file."""
        if self._all_in_fp16.finite():
            return self._all_in_fp16
        simulate_half(proto := copy.deepcopy(self.float_network.proto), wide=self.overflowing)
        return self.run(open_runner(OnnxModel(proto, self.source.manifest), LITERAL))

    @cached_property
    def overflowing(self) -> list[str]:
        """The values that spoil the outputs if they are held in FP16."""
        if self._all_in_fp16.finite():
            return []
        network = OnnxModel(self.float_network.proto, self.source.manifest, self.source.name)
        return values_over(network.proto, measure_peaks(network, self.canvases), FP16_MAX)

    @cached_property
    def _all_in_fp16(self) -> Outputs:
        return self.run(self.source.rounded("fp16"))

    @cached_property
    def in_bf16(self) -> Outputs:
        return self.run(self.source.rounded("bf16"))

    @cached_property
    def float_network(self) -> Topology:
        return float_network(dequantised(self.source.onnx()), self.source.manifest)

    def run(self, runner: Runner) -> Outputs:
        return compare.run(runner, self.canvases[:, None])

    def batches(self, *sizes: int) -> list[list[int]]:
        """Indices that run every picture, and every batch size in full."""
        count, (least, *others) = len(self.canvases), sorted(set(sizes))
        spans = [range(start, start + least) for start in range(0, count, least)]
        return [[index % count for index in span] for span in [*spans, *map(range, others)]]


def check_fused(reference: Reference, run: RunOptions = ON_CPU) -> list[Stage]:
    if (source := reference.source).fused is None:
        return []
    runner = open_runner(source.fused, run)
    sizes = (1,) if runner.device == "cpu" else (1, 2)  # a GPU's kernels depend on the batch
    stage = _check_runner(Stage("fused"), reference, runner, None, *sizes)
    if stage.status == "failed" and not stage.reason:
        image = as_floats(reference.canvases[:1])
        traces = source.trace("reference", image), source.trace("fused", image)
        layer = divergence.first_divergent_result(*traces, divergence.LAYER_TOLERANCE["fp32"])
        stage = replace(stage, first_divergent_layer=layer)
    return [stage]


def check_onnx(
    reference: Reference,
    path: Path,
    run: RunOptions = ON_CPU,
    size: Canvas | None = None,
    content: bytes | None = None,
) -> Stage:
    """Check a file as other programs load it, and as each backend that `run` allows does.

    It is checked at its own size or `size`. `content` is that of a file yet to be written.
    """
    source, failed = reference.source, Stage("onnx", "failed", str(path))
    proto, manifest, _ = model = open_onnx(path, ModelOptions(size), content)
    if reason := _other_rules(manifest, source.manifest):
        return replace(failed, reason=reason)
    if manifest.quantisation and (
        change := divergence.first_change(model, reference.float_network, source.manifest)
    ):
        return replace(failed, first_divergent_layer=change[0], reason=change[1])
    # Two sizes show that nothing holds the batch size; large ones would only take longer.
    sizes = manifest.batch.min, min(manifest.batch.min + 1, manifest.batch.max)
    batches = reference.batches(*sizes)
    canvases, faithful = [reference.canvases[batch] for batch in batches], True
    if manifest.host:
        found, faithful = run_whole_file(read_onnx(path, content), manifest, path, canvases)
    else:
        found = compare.run(open_runner(model, PLAIN), canvases)
    stage = _judge(failed, reference, found, batches, model)
    if stage.status == "passed":
        inside = model._replace(manifest=replace(manifest, host=None))
        shipped = [
            _check_runner(failed, reference, each, model, *sizes) for each in open_each(inside, run)
        ]
        stage = _worst(shipped)
    if manifest.host and stage.status == "passed":
        verb = "follow" if faithful else "do not follow"
        reason = f"the outputs of layout {manifest.host} {verb} from its boxes"
        stage = replace(stage, status="passed" if faithful else "failed", reason=reason)
    if manifest.quantisation:
        return stage
    if layer := divergence.first_changed_weight(proto, source):
        reason = divergence.OTHER_WEIGHTS
        return replace(stage, status="failed", first_divergent_layer=layer, reason=reason)
    if stage.status == "failed" and not stage.reason:
        image = as_floats(reference.canvases[:1])
        traces = source.trace("reference", image), divergence.trace_onnx(proto, manifest, image)
        tolerance = divergence.LAYER_TOLERANCE[manifest.precision]
        return replace(
            stage, first_divergent_layer=divergence.first_divergent_result(*traces, tolerance)
        )
    return stage


def check_engine(
    reference: Reference, engine: Engine, file: OnnxModel | None, run: RunOptions = AUTO
) -> Stage:
    """`file` is the one that it was built from, which a quantised engine needs."""
    manifest, not_run = engine.manifest, Stage("engine", "built, not run", str(engine.origin))
    if reason := _other_rules(manifest, reference.source.manifest):
        return replace(not_run, status="failed", reason=reason)
    if manifest.host:
        return replace(not_run, reason=f"yoloship runs no engine in layout {manifest.host.layout}")
    if not can_run(flavour_for(manifest), choose_gpu(run.device), manifest.precision):
        if manifest.engine is None:
            raise ModelError(
                f"{engine.origin}: checking another tool's plan needs TensorRT and a GPU."
            )
        reason = "nothing here can run it; it is checked for gross error whenever it loads"
        return replace(not_run, reason=reason)
    runner = open_runner(engine, run)
    return _check_runner(not_run, reference, runner, file, *astuple(runner.manifest.batch))


def probe_of(reference: Reference, model: OnnxModel) -> Probe:
    """What an engine that is built from `model` must give whenever it loads."""
    own = Reference(reference.source, probe_input(manifest := model.manifest))
    (outputs,) = own.outputs.in_layout_of(manifest).images
    if manifest.quantisation:  # calibration never saw the picture, so its error is its own
        probe = make_probe(outputs, _quantisation_noise(own, model).raw, "rms")
    else:
        probe = make_probe(outputs, _limits(reference, manifest, None).raw)
    if manifest.layout != "heads":
        return probe
    # A probe's unit is 1, so it must pass over the values at which a larger unit set the limit.
    steady = np.concatenate(
        [np.maximum(np.abs(raw), 1) >= compare.channel_units(raw) for raw in outputs], axis=None
    )[list(probe.positions)]
    positions, values = (tuple(compress(each, steady)) for each in (probe.positions, probe.values))
    return replace(probe, positions=positions, values=values)


def _check_runner(
    stage: Stage, reference: Reference, runner: Runner, file: OnnxModel | None, *sizes: int
) -> Stage:
    with closing(runner):
        batches = reference.batches(*sizes)
        found = compare.run(runner, (reference.canvases[batch] for batch in batches))
        place = f"{runner.backend} ({runner.device}, {runner.manifest.precision})"
        stage = replace(stage, size=str(runner.manifest.canvas), backends=(place,))
        stage = _judge(stage, reference, found, batches, file)
        if stage.status == "passed" and not detects_its_own_boxes(
            runner, reference.canvases, found
        ):
            reason = "the boxes that it detects do not follow from its outputs"
            return replace(stage, status="failed", reason=reason)
        return stage


def _worst(stages: list[Stage]) -> Stage:
    """One verdict for a file on several backends."""
    if failures := [stage for stage in stages if stage.status == "failed"]:
        return failures[0]
    worst = max(stages, key=lambda stage: stage.errors.raw if stage.errors else 0)
    return replace(worst, backends=tuple(place for stage in stages for place in stage.backends))


def _judge(
    stage: Stage,
    reference: Reference,
    found: Outputs,
    batches: list[list[int]],
    file: OnnxModel | None,
) -> Stage:
    """`file` holds the calibration of a quantised network."""
    if found.manifest.holds_fp16 and (layer := _first_overflow(reference, found, file)):
        remedy = "export it again with these pictures as --data" if file else "use --precision fp32"
        reason = f"its values overflow FP16; {remedy}"
        return replace(stage, status="failed", first_divergent_layer=layer, reason=reason)
    expected = reference.outputs.select([index for batch in batches for index in batch])
    errors = measure(found, expected, _norm(found.manifest))
    limits = _limits(reference, found.manifest, file)
    boxes = count_boxes(found, expected) if found.finite() else None
    status = "passed" if errors.within(limits) else "failed"
    return replace(stage, status=status, errors=errors, limits=limits, boxes=boxes)


def _norm(manifest: Manifest) -> Norm:
    """With eight bits or fewer, the single worst value says little."""
    return "rms" if manifest.quantisation or manifest.precision == "bf16" else "max"


def _first_overflow(reference: Reference, found: Outputs, file: OnnxModel | None) -> str | None:
    """A CPU's kernels compute in FP32 and may hide what a GPU would not, so a file's types tell.

    With no file, the outputs are a GPU's own.
    """
    if not reference.overflowing or (file is None and found.finite()):
        return None
    safe = held_in_fp32(file.proto) if file else set()
    return next((value for value in reference.overflowing if value not in safe), None)


def _limits(reference: Reference, manifest: Manifest, file: OnnxModel | None) -> Errors:
    if manifest.precision == "fp32":
        return Errors(FP32_LIMIT, FP32_LIMIT)
    if file and manifest.quantisation:
        multiple, errors = QUANTISED_MULTIPLE, _quantisation_noise(reference, file)
    else:
        rounded = reference.in_bf16 if manifest.precision == "bf16" else reference.in_fp16
        multiple, errors = (
            HALF_MULTIPLE,
            measure(rounded.in_layout_of(manifest), reference.outputs, _norm(manifest)),
        )
    if errors == UNBOUNDED:  # an infinite limit would pass anything
        return Errors(FP32_LIMIT, FP32_LIMIT)
    return Errors(*(FP32_LIMIT + multiple * error for error in astuple(errors)))


def _quantisation_noise(reference: Reference, file: OnnxModel) -> Errors:
    """Between two forms of the source in FP32 arithmetic: rounded as the file says, and not."""
    was, network = reference.source.manifest, reference.float_network
    rounded = exact = reference.outputs
    if was.quantisation:
        exact = reference.run(open_runner(OnnxModel(network.proto, was), PLAIN))
    if was.target != file.manifest.target:
        simulated = as_written(QuantisationPlan.stored_in(file).apply(network, was))
        rounded = reference.run(open_runner(simulated, LITERAL))
    return measure(rounded.in_layout_of(file.manifest), exact, "rms")


def _other_rules(manifest: Manifest, source: Manifest) -> str | None:
    """Right numbers read by the wrong rules are wrong boxes."""
    rules = [rule for rule in _RULES if getattr(manifest, rule) != getattr(source, rule)]
    if not manifest.levels and manifest.cells == source.cells:  # another tool's export
        rules = [rule for rule in rules if rule not in ("names", "levels")]
    return f"its manifest differs from the source's in {', '.join(rules)}" if rules else None
