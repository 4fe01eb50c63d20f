"""Write ONNX from the graph, with standard operators only. Nothing is traced."""

import math

import onnx
from onnx import TensorProto, helper

from yoloship import __version__
from yoloship.artefact.manifest import Layout
from yoloship.artefact.onnx_file import describe
from yoloship.artefact.onnx_graph import OnnxBuilder
from yoloship.export.onnx.decode import append_decode
from yoloship.model import ops
from yoloship.model.graph import INPUT, Model, Node

# The one pair that TensorRT 10.0, TensorRT-RTX and ONNX Runtime 1.22 all read, with FP8 too.
OPSET, IR_VERSION = 19, 9
_TO_THE_END = 2**31 - 1
_PLAIN_ACTIVATIONS = {
    "elu": "Elu",
    "hardswish": "HardSwish",
    "relu": "Relu",
    "selu": "Selu",
    "sigmoid": "Sigmoid",
    "tanh": "Tanh",
}


def to_onnx(model: Model, layout: Layout = "heads") -> onnx.ModelProto:
    """An FP32 file for the manifest's canvas and batch. Each value carries its node's name."""
    inputs, outputs = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names]
        for names in ([INPUT], model.graph.outputs)
    )
    proto = helper.make_model(
        helper.make_graph([], model.manifest.architecture, inputs, outputs),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="yoloship",
        producer_version=__version__,
    )
    builder = OnnxBuilder(proto.graph)
    for node in model.graph.nodes:
        _write(builder, node, model)
    if layout == "decoded":
        append_decode(proto, model.manifest)
    describe(proto, model.with_manifest(layout=layout).manifest)
    return proto


def _write(out: OnnxBuilder, node: Node, model: Model) -> None:
    name, x = node.name, node.inputs[0]

    def tensors(*keys: str) -> list[str]:
        return [out.tensor(f"{name}.{key}", model.weights[f"{name}.{key}"]) for key in keys]

    match op := node.op:
        case ops.Conv():
            out.node(
                "Conv",
                name,
                x,
                *(tensors("weight", "bias") if op.bias else tensors("weight")),
                kernel_shape=[op.kernel] * 2,
                strides=[op.stride] * 2,
                pads=[op.padding] * 4,
                dilations=[op.dilation] * 2,
                group=op.groups,
            )
        case ops.BatchNorm():
            terms = tensors("weight", "bias", "running_mean", "running_var")
            out.node("BatchNormalization", name, x, *terms, epsilon=op.eps)
        case ops.Activation():
            _write_activation(out, name, x, op)
        case ops.Shift() | ops.Scale():
            out.node("Add" if isinstance(op, ops.Shift) else "Mul", name, x, *tensors("implicit"))
        case ops.Add():
            for count, other in enumerate(node.inputs[1:], 2):
                x = out.node(
                    "Add", name if count == len(node.inputs) else f"{name}/{count}", x, other
                )
        case ops.GlobalAveragePool():
            out.node("GlobalAveragePool", name, x)
        case ops.ScaleChannels():
            out.node("Mul", name, *node.inputs)
        case ops.Concat():
            out.node("Concat", name, *node.inputs, axis=1)
        case ops.Slice():
            out.slice(name, x, 1, op.start, op.stop)
        case ops.MaxPool():
            pads = [op.pad_before] * 2 + [op.pad_after] * 2
            window = {"kernel_shape": [op.kernel] * 2, "strides": [op.stride] * 2, "pads": pads}
            out.node("MaxPool", name, x, **window)
        case ops.Upsample():
            scales = out.floats([1, 1, op.factor, op.factor])
            rule = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
            out.node("Resize", name, x, "", scales, mode="nearest", **rule)
        case ops.SpaceToDepth():  # ONNX's own operator orders the four copies differently
            rest = out.integers(_TO_THE_END, _TO_THE_END), out.integers(2, 3), out.integers(2, 2)
            parts = [
                out.node("Slice", f"{name}/{row}{column}", x, out.integers(row, column), *rest)
                for row, column in ops.SPACE_TO_DEPTH_OFFSETS
            ]
            out.node("Concat", name, *parts, axis=1)


def _write_activation(out: OnnxBuilder, name: str, x: str, op: ops.Activation) -> None:
    def step(label: str, op_type: str, *inputs: str) -> str:
        return out.node(op_type, f"{name}/{label}", *inputs)

    match op.kind:
        case "leaky_relu":
            out.node("LeakyRelu", name, x, alpha=op.slope)
        case "silu":
            out.node("Mul", name, x, step("gate", "Sigmoid", x))
        case "mish":
            out.node("Mul", name, x, step("gate", "Tanh", step("softplus", "Softplus", x)))
        case "hardtanh" | "relu6":
            low, high = (-1, 1) if op.kind == "hardtanh" else (0, 6)
            out.node("Clip", name, x, out.floats(low), out.floats(high))
        case "gelu_tanh":  # (1 + tanh(u)) / 2 = sigmoid(2u); the Gelu operator needs opset 20
            gain = 2 * math.sqrt(2 / math.pi)
            cubic = step("cubic", "Mul", step("square", "Mul", x, x), out.floats(gain * 0.044715))
            inner = step("inner", "Mul", x, step("factor", "Add", cubic, out.floats(gain)))
            out.node("Mul", name, x, step("gate", "Sigmoid", inner))
        case _:
            out.node(_PLAIN_ACTIVATIONS[op.kind], name, x)
