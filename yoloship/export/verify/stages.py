"""Run each form of a model on the same pictures as its source, and judge the difference."""

from functools import cached_property
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np

from yoloship.artefact.manifest import Canvas, Manifest
from yoloship.artefact.options import ModelOptions
from yoloship.artefact.reader import open_onnx
from yoloship.artefact.records import Norm, Probe
from yoloship.errors import ModelError
from yoloship.export.source import SourceModel
from yoloship.export.tensorrt import can_run
from yoloship.export.verify import divergence
from yoloship.export.verify.compare import Outputs, count_boxes, measure
from yoloship.export.verify.hosted import HostedNetwork
from yoloship.export.verify.quantised import QuantisedProof
from yoloship.export.verify.report import Errors, Stage
from yoloship.runtime.backends.onnx_runtime import CpuNetwork
from yoloship.runtime.backends.tensorrt_engine import open_plan
from yoloship.runtime.backends.tensorrt_library import installed_flavours
from yoloship.runtime.decode import Floats
from yoloship.runtime.devices import first_gpu
from yoloship.runtime.images import load_image
from yoloship.runtime.letterbox import letterbox_batch
from yoloship.runtime.probe import make_probe, probe_input, structured_picture
from yoloship.runtime.runner import CpuRunner, HostNetwork, Runner

FP32_LIMIT = 1e-3
FP16_MULTIPLE = 4  # of the error that rounding each layer gives; other kernels round elsewhere
QUANTISED_MULTIPLE = 2  # likewise: one code that rounds the other way changes all after it
MAX_IMAGES = 8
_OTHER_WEIGHTS = "its weights are not the source's"
_RULES = ("names", "levels", "canvas", "score_rule", "resize", "pad_value", "color_order")


class Verifier:
    def __init__(self, source: SourceModel, images: list[Path]) -> None:
        """With no images it uses structured pictures."""
        self._source = source
        manifest = source.manifest
        # Spread over the list, since neighbours are often frames of one scene.
        chosen = images[:: max(1, len(images) // MAX_IMAGES)][:MAX_IMAGES]
        pictures = [load_image(path) for path in chosen] or [
            structured_picture(manifest.canvas, variant) for variant in range(2)
        ]
        self._inputs = letterbox_batch(pictures, manifest)[0]
        self._reference = self._run_each(source.reference)
        self._quantised: dict[object, QuantisedProof] = {}  # filled by each file's `onnx_stage`
        if not self._reference.finite():
            raise ModelError(f"{source.description} itself gives NaN or infinite values.")

    def fused_stages(self) -> list[Stage]:
        source = self._source
        if source.fused is None:
            return []
        stage = self._judge("fused", None, self._run_each(source.fused), self._reference)
        if stage.status == "failed":
            image = self._inputs[:1]
            traces = source.trace(source.reference, image), source.trace(source.fused, image)
            layer = divergence.first_divergent_result(*traces, divergence.LAYER_TOLERANCE["fp32"])
            stage = msgspec.structs.replace(stage, first_divergent_layer=layer)
        return [stage]

    def onnx_stage(self, path: Path, label: Path, size: Canvas | None = None) -> Stage:
        """Check the file at `path`, which the report calls `label`, at its own size or `size`."""
        source = self._source
        proto, manifest = open_onnx(path, ModelOptions(size))
        if reason := self._other_rules(manifest):
            return Stage("onnx", "failed", str(label), reason=reason)
        if manifest.quantisation:
            proof = QuantisedProof(source, proto, manifest, label)
            self._quantised[manifest.precision, manifest.quantisation] = proof
            if layer := proof.first_changed_layer():
                return Stage("onnx", "failed", str(label), None, None, None, layer, _OTHER_WEIGHTS)
        hosted = HostedNetwork(path, manifest, label) if manifest.host else None
        pipeline = CpuRunner(hosted or CpuNetwork(proto, manifest, label))
        # Two sizes show that nothing holds the batch size; large ones would only take longer.
        sizes = {manifest.batch.min, min(manifest.batch.min + 1, manifest.batch.max)}
        stage = self._judge("onnx", label, *self._run_batches(pipeline, sizes))
        if hosted and stage.status == "passed":
            verb = "follow" if hosted.faithful else "do not follow"
            reason = f"the outputs of layout {manifest.host} {verb} from its boxes"
            status = "passed" if hosted.faithful else "failed"
            stage = msgspec.structs.replace(stage, status=status, reason=reason)
        if manifest.quantisation:
            return stage
        if layer := divergence.first_changed_weight(proto, source):
            return msgspec.structs.replace(
                stage, status="failed", first_divergent_layer=layer, reason=_OTHER_WEIGHTS
            )
        if stage.status == "failed" and not stage.reason:
            image = self._inputs[:1]
            layer = divergence.first_divergent_result(
                source.trace(source.reference, image),
                divergence.trace_onnx(proto, manifest, image),
                divergence.LAYER_TOLERANCE[manifest.precision],
            )
            return msgspec.structs.replace(stage, first_divergent_layer=layer)
        return stage

    def engine_stage(self, path: Path, manifest: Manifest, label: Path) -> Stage:
        if reason := self._other_rules(manifest):
            return Stage("engine", "failed", str(label), reason=reason)
        if manifest.host:
            reason = f"yoloship runs no engine in layout {manifest.host.layout}"
            return Stage("engine", "built, not run", str(label), reason=reason)
        gpu = first_gpu()
        flavours = [manifest.engine.builder] if manifest.engine else installed_flavours()
        if not (gpu and flavours and can_run(flavours[0], gpu, manifest.precision)):
            reason = "nothing here can run it; it is checked for gross error whenever it loads"
            if manifest.engine is None:
                raise ModelError(f"{label}: checking another tool's plan needs TensorRT and a GPU.")
            return Stage("engine", "built, not run", str(label), reason=reason)
        pipeline = open_plan(path, manifest, gpu)
        try:
            sizes = set(msgspec.structs.astuple(pipeline.manifest.batch))
            return self._judge("engine", label, *self._run_batches(pipeline, sizes))
        finally:
            pipeline.close()

    def probe(self, manifest: Manifest) -> Probe:
        picture = probe_input(manifest)
        expected = self._run_each(self._source.reference, picture)
        (outputs,) = expected.in_layout_of(manifest).images
        if manifest.quantisation:  # calibration never saw the picture, so its error is its own
            return make_probe(outputs, self._rounding_noise(manifest, picture).raw, "rms")
        return make_probe(outputs, self._limits(manifest).raw)

    def _judge(
        self,
        name: Literal["fused", "onnx", "engine"],
        label: Path | None,
        found: Outputs,
        reference: Outputs,
    ) -> Stage:
        artefact = None if label is None else str(label)
        if found.manifest.holds_fp16 and not self._rounded.finite():
            # ONNX Runtime's CPU kernels compute in FP32 and may hide what a GPU would not.
            trace = self._source.trace(self._source.rounded(), self._inputs)
            layer = next((name for name, value in trace if not np.isfinite(value).all()), None)
            reason = "its values overflow FP16; use --precision fp32"
            return Stage(name, "failed", artefact, first_divergent_layer=layer, reason=reason)
        norm: Norm = "rms" if found.manifest.quantisation else "max"
        errors, limits = measure(found, reference, norm), self._limits(found.manifest)
        boxes = count_boxes(found, reference) if found.finite() else None
        return Stage(
            name, "passed" if errors.within(limits) else "failed", artefact, errors, limits, boxes
        )

    def _limits(self, manifest: Manifest) -> Errors:
        if manifest.precision == "fp32":
            return Errors(FP32_LIMIT, FP32_LIMIT)
        if manifest.quantisation:
            multiple, errors = QUANTISED_MULTIPLE, self._rounding_noise(manifest, self._inputs)
        else:
            multiple = FP16_MULTIPLE
            errors = measure(self._rounded.in_layout_of(manifest), self._reference)
        return Errors(*(FP32_LIMIT + multiple * e for e in msgspec.structs.astuple(errors)))

    def _rounding_noise(self, manifest: Manifest, inputs: Floats) -> Errors:
        proof = self._quantised[manifest.precision, manifest.quantisation]
        known = {self._source.reference: self._reference} if inputs is self._inputs else {}
        simulated, unrounded = (
            known.get(form) or self._run_each(form, inputs) for form in proof.both_forms()
        )
        return measure(simulated.in_layout_of(manifest), unrounded, "rms")

    @cached_property
    def _rounded(self) -> Outputs:
        return self._run_each(self._source.rounded())

    def _other_rules(self, manifest: Manifest) -> str | None:
        """Right numbers read by the wrong rules are wrong boxes."""
        source = self._source.manifest
        rules = [rule for rule in _RULES if getattr(manifest, rule) != getattr(source, rule)]
        if not manifest.levels and manifest.cells == source.cells:  # another tool's export
            rules = [rule for rule in rules if rule not in ("names", "levels")]
        return f"its manifest differs from the source's in {', '.join(rules)}" if rules else None

    def _run_each(self, network: HostNetwork, inputs: Floats | None = None) -> Outputs:
        pipeline = CpuRunner(network)
        images = self._inputs if inputs is None else inputs
        results = [_by_image(pipeline.run_network(image[None]))[0] for image in images]
        return Outputs(network.manifest, results)

    def _run_batches(self, pipeline: Runner, sizes: set[int]) -> tuple[Outputs, Outputs]:
        """Run every picture, and every batch size in full; return the reference's outputs too."""
        count = len(self._inputs)
        batches = [range(start, start + min(sizes)) for start in range(0, count, min(sizes))]
        batches += [range(size) for size in sorted(sizes)[1:]]
        results, order = [], []
        for batch in batches:
            indices = [index % count for index in batch]
            results += _by_image(pipeline.run_network(self._inputs[indices]))
            order += indices
        return Outputs(pipeline.manifest, results), self._reference.select(order)


def _by_image(outputs: list[Floats]) -> list[list[Floats]]:
    floats = (output.astype(np.float32, copy=False) for output in outputs)
    return [list(maps) for maps in zip(*floats, strict=True)]
