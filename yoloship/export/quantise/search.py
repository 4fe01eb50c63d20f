"""Quantise as much of a network as its accuracy allows."""

import logging
from collections.abc import Callable, Collection, Iterator
from functools import cache, partial

import msgspec
import onnx

from yoloship.artefact.manifest import Manifest, Precision
from yoloship.artefact.records import GateResult, Quantisation, Target
from yoloship.errors import ParityError
from yoloship.export.quantise.calibration import calibrate
from yoloship.export.quantise.gate import Gate
from yoloship.export.quantise.plan import Candidate, float_network, placed_for_tensorrt
from yoloship.export.quantise.samples import Samples
from yoloship.export.quantise.sensitivity import most_sensitive_first
from yoloship.runtime.backends.onnx_runtime import CpuNetwork

log = logging.getLogger(__name__)


def quantise_within_limit(
    precision: Precision,
    target: Target,
    samples: Samples,
    max_loss: float,
    proto: onnx.ModelProto,
    manifest: Manifest,
) -> tuple[onnx.ModelProto, Quantisation]:
    """Keep ever more of the most sensitive layers in float, up to half, until the gate passes."""
    network = float_network(proto, manifest)
    reference = CpuNetwork(network.proto, manifest, "The float model")
    calibration = calibrate(network, manifest, samples.calibration)
    gate = Gate(reference, samples, max_loss)
    layers = network.layers(precision)
    from_float = partial(Candidate, network, manifest, calibration, precision, target)

    @cache
    def ranking() -> list[str]:
        log.info("Finding the most sensitive of %d layers", len(layers))
        return most_sensitive_first(
            layers,
            lambda layer: from_float(set(layers) - {layer}).runnable(),
            reference,
            samples.calibration,
        )

    def search(
        keeping: Callable[[Collection[str]], Candidate], least: int
    ) -> tuple[Candidate, GateResult]:
        earlier = None
        for count in _counts(least, len(layers) // 2):
            candidate = keeping(ranking()[:count] if count else [])
            result = gate.measure(candidate.runnable())
            log.info("%s for %s: %s", precision, result.target, result)
            # AP is noisy, so of several tries one may scrape through by luck. After a failure, a
            # pass must be clear, or be the second in a row.
            if result.passed and (earlier is None or earlier.passed or result.loss <= max_loss / 2):
                break
            earlier = result
        return candidate, result

    chosen, result = search(from_float, 0)
    if not result.passed:
        raise ParityError(
            f"{precision} loses too much, so nothing was written: {result}. Use --precision fp16, "
            "calibrate on more typical images, or raise --max-loss."
        )
    results = [result]
    if target == "cpu":  # whoever builds an engine from this file will have no images to gate on
        from_file = placed_for_tensorrt(chosen.proto, chosen.manifest, "The quantised model")
        results.append(search(from_file, len(result.float_layers))[1])
    return chosen.proto, msgspec.structs.replace(chosen.record, gates=tuple(results))


def _counts(count: int, most: int) -> Iterator[int]:
    """0, 1, 2, 3, 5, 8 and so on: each costs an evaluation."""
    while count < most:
        yield count
        count += max(1, (count + 1) // 2)
    yield most
