"""Put FP16 into an ONNX graph, since TensorRT 11 and TensorRT-RTX have no precision flags.

Everything up to the last convolutions becomes FP16. The input, the outputs and any decoding stay
FP32: a host cannot feed the wrong type, and coordinates keep their precision.
"""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from yoloship.artefact.manifest import Precision
from yoloship.artefact.onnx_file import HALF_SUFFIX
from yoloship.artefact.onnx_graph import SHAPED_BY_OPERANDS, OnnxView, replace_nodes
from yoloship.errors import ModelError

FP16_MAX = float(np.finfo(np.float16).max)


def convert_to_half(proto: onnx.ModelProto) -> None:
    """Edit an FP32 file in place. A value that is cast keeps its name on the FP32 side."""
    graph = proto.graph
    network = _network_values(graph)
    tensors = (view := OnnxView(proto)).constants
    read_as_float = {value.name for value in graph.output}
    read_as_float |= {x for node in graph.node if node.output[0] not in network for x in node.input}
    half_name: dict[str, str] = {}
    nodes = []

    def as_half(name: str) -> str:
        if name in half_name or not name:
            return half_name.get(name, name)
        if name not in tensors:
            half_name[name] = name + HALF_SUFFIX
            nodes.append(_cast(name, half_name[name], TensorProto.FLOAT16))
        elif tensors[name].data_type != TensorProto.FLOAT:
            half_name[name] = name
        elif len(view.readers[name]) == 1:
            half_name[name] = name
            tensors[name].CopyFrom(_half_tensor(tensors[name], name))
        else:
            half_name[name] = name + HALF_SUFFIX
            graph.initializer.append(_half_tensor(tensors[name], half_name[name]))
        return half_name[name]

    for node in graph.node:
        casts = []
        if node.output[0] in network:
            data = _data_inputs(node)
            node.input[:data] = [as_half(name) for name in node.input[:data]]
            for index, name in enumerate(node.output):
                half_name[name] = name + HALF_SUFFIX if name in read_as_float else name
                if name in read_as_float:
                    node.output[index] = half_name[name]
                    casts.append(_cast(half_name[name], name, TensorProto.FLOAT))
        nodes += [node, *casts]
    replace_nodes(graph, nodes)


def simulate_half(proto: onnx.ModelProto, precision: Precision = "fp16") -> None:
    """Edit an FP32 file so that it rounds what `convert_to_half` would store in 16 bits."""
    narrow = TensorProto.BFLOAT16 if precision == "bf16" else TensorProto.FLOAT16
    graph = proto.graph
    network = _network_values(graph)
    rounded: dict[str, str] = {}
    nodes = []
    tensors = {tensor.name: tensor.data_type for tensor in graph.initializer}
    for node in graph.node:
        in_network = node.output[0] in network
        for index, name in enumerate(node.input[: _data_inputs(node)]):
            if (
                name
                and (in_network or name in network)
                and tensors.get(name, 1) == TensorProto.FLOAT
            ):
                if name not in rounded:
                    rounded[name] = f"{name}/rounded"
                    nodes.append(_cast(name, f"{name}/narrowed", narrow))
                    nodes.append(_cast(f"{name}/narrowed", rounded[name], TensorProto.FLOAT))
                node.input[index] = rounded[name]
        nodes.append(node)
    replace_nodes(graph, nodes)


def _network_values(graph: onnx.GraphProto) -> set[str]:
    """The outputs of every convolution, and of every node whose data reaches one."""
    needed: set[str] = set()
    values: set[str] = set()
    for node in reversed(graph.node):
        if node.op_type == "Conv" or (needed & set(node.output) and node.op_type != "Cast"):
            values.update(node.output)
            needed.update(node.input[: _data_inputs(node)])
    return values


def _data_inputs(node: onnx.NodeProto) -> int:
    """How many leading inputs are data; the rest are shapes, indices or FP32 scales."""
    return 1 if node.op_type in SHAPED_BY_OPERANDS else len(node.input)


def _half_tensor(tensor: TensorProto, name: str) -> TensorProto:
    values = numpy_helper.to_array(tensor)
    if (largest := np.abs(values).max(initial=0)) > FP16_MAX:
        raise ModelError(f"Tensor {name} holds {largest:.3g}, past FP16. Use --precision fp32.")
    return numpy_helper.from_array(values.astype(np.float16), name)


def _cast(source: str, target: str, dtype: int) -> onnx.NodeProto:
    return helper.make_node("Cast", [source], [target], f"{target}/cast", to=dtype)
