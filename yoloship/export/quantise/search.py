"""Quantise as much of a network as its accuracy allows."""

import logging
from collections.abc import Iterator
from functools import cache

from msgspec.structs import replace

from yoloship.artefact.manifest import Precision
from yoloship.artefact.reader import OnnxModel
from yoloship.artefact.records import GateResult, Target
from yoloship.errors import ModelError, ParityError
from yoloship.export.quantise.calibration import calibrate
from yoloship.export.quantise.gate import Gate
from yoloship.export.quantise.plan import QuantisationPlan, as_written, float_network
from yoloship.export.quantise.qdq import dequantised
from yoloship.export.quantise.samples import Samples
from yoloship.export.quantise.sensitivity import most_sensitive_first
from yoloship.export.quantise.topology import Topology
from yoloship.runtime.backends import open_runner
from yoloship.runtime.runner import PLAIN

log = logging.getLogger(__name__)


def quantise_within_limit(
    model: OnnxModel, precision: Precision, target: Target, samples: Samples, max_loss: float
) -> OnnxModel:
    """Keep ever more of the most sensitive layers in float, up to half, until the gate passes."""
    manifest = model.manifest
    network = float_network(model.proto, manifest)
    reference = open_runner(model._replace(proto=network.proto), PLAIN)
    gate, layers = Gate(reference, samples, max_loss), network.layers(precision)
    plan = QuantisationPlan(calibrate(network, manifest, samples.calibration), precision, target)

    @cache
    def ranking() -> list[str]:
        log.info("Finding the most sensitive of %d layers", len(layers))
        return most_sensitive_first(network, plan, reference, samples.calibration)

    def search(network: Topology, target: Target, least: int) -> tuple[OnnxModel, GateResult]:
        earlier = None
        for count in _counts(least, len(layers) // 2):
            kept = tuple(ranking()[:count] if count else ())
            candidate = replace(plan, target=target, float_layers=kept).apply(network, manifest)
            result = gate.measure(as_written(candidate))
            log.info("%s for %s: %s", precision, result.target, result)
            # AP is noisy, so of several tries one may scrape through by luck. After a failure, a
            # pass must be clear, or be the second in a row.
            if result.passed and (earlier is None or earlier.passed or result.loss <= max_loss / 2):
                break
            earlier = result
        return candidate, result

    chosen, result = search(network, target, 0)
    if result.undecided:
        raise ParityError(
            f"{result.images} images cannot show that {precision} keeps its accuracy, so nothing "
            f"was written: {result}. Give more with --data (four times as many halve the "
            "interval), use --precision fp16, or raise --max-loss."
        )
    if not result.passed:
        raise ParityError(
            f"{precision} loses too much, so nothing was written: {result}. Use --precision fp16, "
            "calibrate on more typical images, or raise --max-loss."
        )
    results = [result]
    if target == "cpu":  # whoever builds an engine from this file will have no images to gate on
        rounded = Topology(dequantised(chosen.proto))
        results.append(search(rounded, "tensorrt", len(result.float_layers))[1])
    return _with_gates(chosen, results)


def keep_or_place_anew(model: OnnxModel, target: Target, max_loss: float | None) -> OnnxModel:
    """For a file that is quantised already. The gate's stored results stand in for the images."""
    (proto, manifest, origin), plan = model, QuantisationPlan.stored_in(model)
    record = manifest.quantisation
    assert record is not None
    again = f"Export the float model with --precision {manifest.precision} --target {target}."
    if (canvas := plan.calibration.canvas) != manifest.canvas:
        raise ModelError(f"{origin}: its accuracy was measured at size {canvas} only. {again}")
    result = next((gate for gate in record.gates if gate.target == target), None)
    if result is None:
        raise ModelError(f"{origin}: its accuracy was never measured for {target}. {again}")
    if max_loss is not None:
        result = replace(result, limit=max_loss)
    if not result.passed:
        raise ModelError(f"{origin}: placed for {target}, it fails the gate: {result}. {again}")
    if target == record.target:
        return model
    plan = replace(plan, target=target, float_layers=result.float_layers)
    return _with_gates(plan.apply(Topology(dequantised(proto)), manifest), [result])


def _with_gates(model: OnnxModel, results: list[GateResult]) -> OnnxModel:
    assert model.manifest.quantisation is not None
    record = replace(model.manifest.quantisation, gates=tuple(results))
    return model._replace(manifest=replace(model.manifest, quantisation=record))


def _counts(count: int, most: int) -> Iterator[int]:
    """0, 1, 2, 3, 5, 8 and so on: each costs an evaluation."""
    while count < most:
        yield count
        count += max(1, (count + 1) // 2)
    yield most
