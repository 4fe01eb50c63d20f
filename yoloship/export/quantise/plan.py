"""A quantisation plan is plain data, which calibration or training can supply."""

import copy

import onnx
from msgspec import Struct
from msgspec.structs import replace

from yoloship.artefact.manifest import Manifest, Precision
from yoloship.artefact.onnx_file import describe, opset_of
from yoloship.artefact.reader import OnnxModel
from yoloship.artefact.records import Quantisation, Target
from yoloship.errors import ModelError
from yoloship.export.onnx.half import convert_to_half
from yoloship.export.quantise.calibration import Calibration
from yoloship.export.quantise.qdq import quantised
from yoloship.export.quantise.topology import Topology

MIN_OPSET, MIN_IR_VERSION = 19, 9  # for FP8, and for FP16 scales


class QuantisationPlan(Struct, frozen=True):
    calibration: Calibration  # each value's range
    precision: Precision
    target: Target
    float_layers: tuple[str, ...] = ()

    @classmethod
    def stored_in(cls, model: OnnxModel) -> "QuantisationPlan":
        record = model.manifest.quantisation
        assert record is not None
        calibration = Calibration.stored_in(model.proto, model.origin)
        return cls(calibration, model.manifest.precision, record.target, record.float_layers)

    def apply(self, network: Topology, manifest: Manifest) -> OnnxModel:
        """A Q/DQ copy of a float network, still FP32 between its quantised layers."""
        name, precision = manifest.architecture, self.precision
        if unknown := set(self.float_layers) - set(network.convolutions):
            raise ModelError(f"{name} has no convolution named {min(unknown)}.")
        if not (layers := set(network.layers(precision)) - set(self.float_layers)):
            raise ModelError(f"{name} has no convolution that suits {precision}.")
        record = Quantisation(self.target, self.float_layers, network.share(layers))
        proto = quantised(network, self.calibration, precision, self.target, layers)
        manifest = replace(manifest, precision=precision, quantisation=record)
        return OnnxModel(proto, manifest, "The quantised model")


def as_written(model: OnnxModel) -> OnnxModel:
    """What `apply` gave, with the FP16 that its file will hold."""
    if not model.manifest.holds_fp16:
        return model
    convert_to_half(proto := copy.deepcopy(model.proto))
    return model._replace(proto=proto)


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
