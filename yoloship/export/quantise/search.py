"""Quantise as much of a network as its accuracy allows."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import msgspec
import onnx

from yoloship.errors import ParityError
from yoloship.export.quantise.calibration import calibrate
from yoloship.export.quantise.candidates import Candidate, float_network
from yoloship.export.quantise.gate import Gate
from yoloship.export.quantise.samples import Samples
from yoloship.export.quantise.sensitivity import most_sensitive_first
from yoloship.runtime.backends.onnx_runtime import CpuNetwork
from yoloship.runtime.manifest import Manifest, Precision, Quantisation, Target

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class GatedQuantiser:
    precision: Precision
    target: Target
    samples: Samples
    max_loss: float

    def __call__(
        self, proto: onnx.ModelProto, manifest: Manifest
    ) -> tuple[onnx.ModelProto, Quantisation]:
        network = float_network(proto, manifest)
        reference = CpuNetwork(network.proto, manifest, "The float model")
        calibration = calibrate(network, manifest, self.samples.calibration)
        gate = Gate(reference, self.samples, self.max_loss)
        keeping = partial(Candidate, network, manifest, calibration, self.precision, self.target)

        def sets_of_float_layers() -> Iterator[list[str]]:
            yield []
            layers = network.layers(self.precision)
            if len(layers) < 2:
                return
            log.info("Finding the most sensitive of %d layers", len(layers))
            ranked = most_sensitive_first(
                layers,
                lambda layer: keeping(set(layers) - {layer}).runnable(),
                reference,
                self.samples.calibration,
            )
            yield from (ranked[:count] for count in _counts(len(layers) // 2))

        for kept in sets_of_float_layers():
            candidate = keeping(kept)
            result = gate.measure(candidate.runnable())
            log.info("%s with %d layers kept in float: %s", self.precision, len(kept), result)
            if result.passed:
                break
        else:
            raise ParityError(
                f"{self.precision} loses too much, even with the {len(kept)} most sensitive layers "
                f"in float: {result}. Nothing was written. Use --precision fp16, calibrate on "
                "more typical images, or raise --max-loss."
            )
        results = [result]
        if self.target == "cpu":  # whoever builds an engine from this file has no images to gate on
            engine_form = Candidate.for_tensorrt(candidate.proto, candidate.manifest, "The model")
            results.append(gate.measure(engine_form.runnable()))
            log.info("Placed for TensorRT instead: %s", results[-1])
        return candidate.proto, msgspec.structs.replace(candidate.record, gates=tuple(results))


def _counts(most: int) -> Iterator[int]:
    """1, 2, 3, 5, 8 and so on: each costs an evaluation."""
    count = 1
    while count < most:
        yield count
        count = -(-count * 3 // 2)
    yield most
