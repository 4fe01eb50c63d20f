"""Put FP16 into an ONNX graph, since TensorRT 11 and TensorRT-RTX have no precision flags.

Everything up to the last convolutions becomes FP16. The input, the outputs and any decoding stay
FP32: a host cannot feed the wrong type, and coordinates keep their precision. So do the
layers that write or read a wide value: one too large for FP16.
"""

from collections.abc import Iterable

import msgspec
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from yoloship.artefact.manifest import Precision
from yoloship.artefact.onnx_file import HALF_SUFFIX, metadata, set_metadata
from yoloship.artefact.onnx_graph import QDQ, SHAPED_BY_OPERANDS, OnnxView, replace_nodes
from yoloship.errors import ModelError

FP16_MAX = float(np.finfo(np.float16).max)
METADATA_KEY = "yoloship.wide_values"


def mark_wide(proto: onnx.ModelProto, values: Iterable[str]) -> None:
    """Add to the file's own list, which a later export with no pictures at hand then follows."""
    set_metadata(
        proto, METADATA_KEY, msgspec.json.encode(sorted({*values, *_marked(proto)})).decode()
    )


def convert_to_half(proto: onnx.ModelProto) -> None:
    """Edit an FP32 file in place. A value that is cast keeps its name on the FP32 side."""
    graph = proto.graph
    network = _half_values(proto, _marked(proto))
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


def simulate_half(
    proto: onnx.ModelProto, precision: Precision = "fp16", wide: Iterable[str] | None = None
) -> None:
    """Edit an FP32 file so that it rounds its network to 16 bits.

    Given the `wide` values, it passes over the layers that `convert_to_half` would.
    """
    narrow = TensorProto.BFLOAT16 if precision == "bf16" else TensorProto.FLOAT16
    graph = proto.graph
    network = network_values(graph) if wide is None else _half_values(proto, wide)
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


def network_values(graph: onnx.GraphProto) -> set[str]:
    """The outputs of every convolution, and of every node whose data reaches one."""
    needed: set[str] = set()
    values: set[str] = set()
    for node in reversed(graph.node):
        if node.op_type == "Conv" or (needed & set(node.output) and node.op_type != "Cast"):
            values.update(node.output)
            needed.update(node.input[: _data_inputs(node)])
    return values


def held_in_fp32(proto: onnx.ModelProto) -> set[str]:
    """The values of a file that are FP32 and never cast to FP16, whatever its metadata says."""
    view = OnnxView(proto)
    narrowed = {
        node.input[0]
        for node in proto.graph.node
        if node.op_type == "Cast" and not view.is_float(node.output[0])
    }
    return {
        name
        for name, node in view.producer.items()
        if view.is_float(name) and node.op_type != "Cast" and name not in narrowed
    }


def _marked(proto: onnx.ModelProto) -> list[str]:
    try:
        return msgspec.json.decode(metadata(proto).get(METADATA_KEY, "[]"), type=list[str])
    except msgspec.DecodeError as error:
        raise ModelError(f"The ONNX file's entry {METADATA_KEY} is damaged: {error}") from error


def _half_values(proto: onnx.ModelProto, values: Iterable[str]) -> set[str]:
    """The outputs of the nodes that compute in FP16."""
    view, wide = OnnxView(proto), set(values)
    wide.update(
        name
        for name, tensor in view.constants.items()
        if tensor.data_type == TensorProto.FLOAT
        if np.abs(view.array(name)).max(initial=0) > FP16_MAX
    )
    kept: set[str] = set()
    for node in proto.graph.node:
        if not wide.isdisjoint([*node.input, *node.output]):
            kept.update(node.output)
            if node.op_type in QDQ:
                wide.update(node.output)
    # TensorRT fuses a layer with its Q/DQ nodes only if no cast lies between them.
    for node in reversed(proto.graph.node):
        if node.op_type in QDQ and any(r.output[0] in kept for r in view.readers[node.output[0]]):
            kept.update(node.output)
    return network_values(proto.graph) - kept


def _data_inputs(node: onnx.NodeProto) -> int:
    """How many leading inputs are data; the rest are shapes, indices or FP32 scales."""
    return 1 if node.op_type in SHAPED_BY_OPERANDS else len(node.input)


def _half_tensor(tensor: TensorProto, name: str) -> TensorProto:
    return numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float16), name)


def _cast(source: str, target: str, dtype: int) -> onnx.NodeProto:
    return helper.make_node("Cast", [source], [target], f"{target}/cast", to=dtype)
