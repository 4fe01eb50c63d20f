"""The quantised forms of one float network: any precision, target and set of float layers."""

import copy
from collections.abc import Callable, Collection
from functools import partial

import msgspec
import onnx

from yoloship.artefact.manifest import Manifest, Precision
from yoloship.artefact.onnx_file import describe, opset_of
from yoloship.artefact.records import Quantisation, Target
from yoloship.errors import ModelError
from yoloship.export.onnx.half import convert_to_half
from yoloship.export.quantise.calibration import Calibration
from yoloship.export.quantise.qdq import dequantised, quantised
from yoloship.export.quantise.topology import Topology
from yoloship.runtime.backends.onnx_runtime import CpuNetwork

MIN_OPSET, MIN_IR_VERSION = 19, 9  # for FP8, and for FP16 scales


class Candidate:
    """A Q/DQ graph, still FP32 between its quantised layers."""

    def __init__(
        self,
        network: Topology,
        manifest: Manifest,
        calibration: Calibration,
        precision: Precision,
        target: Target,
        float_layers: Collection[str] = (),
    ) -> None:
        possible = network.layers(precision)
        if unknown := set(float_layers) - set(network.convolutions):
            raise ModelError(f"{manifest.architecture} has no convolution named {min(unknown)}.")
        layers = {layer for layer in possible if layer not in float_layers}
        if not layers:
            raise ModelError(f"{manifest.architecture} has no convolution that suits {precision}.")
        self.record = record = Quantisation(target, tuple(float_layers), network.share(layers))
        self.manifest = msgspec.structs.replace(manifest, precision=precision, quantisation=record)
        self.proto = quantised(network, calibration, precision, target, layers)

    def runnable(self, *, literal: bool = False) -> CpuNetwork:
        """As the written file will run."""
        proto = self.proto
        if self.manifest.holds_fp16:
            convert_to_half(proto := copy.deepcopy(proto))
        return CpuNetwork(proto, self.manifest, "The quantised model", literal=literal)


def placed_for_tensorrt(
    proto: onnx.ModelProto, manifest: Manifest, origin: object
) -> Callable[[Collection[str]], Candidate]:
    """From a file that was quantised for the CPU: a candidate for any set of float layers."""
    network, calibration = Topology(dequantised(proto)), Calibration.stored_in(proto, origin)
    return partial(Candidate, network, manifest, calibration, manifest.precision, "tensorrt")


def float_network(proto: onnx.ModelProto, manifest: Manifest) -> Topology:
    """Ready an FP32 file for Q/DQ."""
    describe(proto, manifest)
    if opset_of(proto) < MIN_OPSET:
        proto = onnx.version_converter.convert_version(proto, MIN_OPSET)
        proto.ir_version = max(proto.ir_version, MIN_IR_VERSION)
        describe(proto, manifest)
    if any(node.op_type == "QuantizeLinear" for node in proto.graph.node):
        raise ModelError(f"{manifest.architecture}: it is quantised already. Give the float model.")
    return Topology(proto)
