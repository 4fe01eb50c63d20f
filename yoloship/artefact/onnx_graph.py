"""Walk an ONNX graph, and add to it."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, helper, numpy_helper

QDQ = ("QuantizeLinear", "DequantizeLinear")
COPIES = ("Concat", "MaxPool", "Resize", "Slice", "Split")  # they select values and change none
SHAPED_BY_OPERANDS = ("Reshape", "Resize", "Slice", "Split")  # only their first input is data


class OnnxView:
    """Who writes and reads each value, as the graph stood when the view was made."""

    def __init__(self, proto: onnx.ModelProto) -> None:
        self.proto, self.graph = proto, proto.graph
        self.constants = {tensor.name: tensor for tensor in proto.graph.initializer}
        self.input = proto.graph.input[0].name
        self.producer = {name: node for node in proto.graph.node for name in node.output}
        self.readers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in proto.graph.node:
            for name in node.input:
                self.readers[name].append(node)

    def data_inputs(self, node: NodeProto) -> list[str]:
        """The inputs that depend on the image."""
        names = node.input[:1] if node.op_type in ("Conv", *SHAPED_BY_OPERANDS) else node.input
        return [name for name in names if name and name not in self.constants]

    def array(self, name: str) -> np.ndarray:
        return numpy_helper.to_array(self.constants[name])

    def copies(self, node: NodeProto) -> bool:
        if node.op_type == "Resize":
            return attribute(node, "mode", b"nearest") == b"nearest"
        return node.op_type in COPIES and node.input[0] not in self.constants

    def upstream(self, values: Iterable[str]) -> list[NodeProto]:
        """The nodes that computing these values needs, in order."""
        needed, nodes = set(values), []
        for node in reversed(self.graph.node):
            if not needed.isdisjoint(node.output):
                needed.update(node.input)
                nodes.append(node)
        return nodes[::-1]

    def shape(self, name: str) -> tuple[int, ...]:
        """Without the batch axis; empty if unknown."""
        return tuple(dimensions(self._inferred.get(name, onnx.ValueInfoProto()))[1:])

    def is_float(self, name: str) -> bool:
        value = self._inferred.get(name, onnx.ValueInfoProto())
        return value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT

    @cached_property
    def _inferred(self) -> dict[str, onnx.ValueInfoProto]:
        # Shapes need no weights, and inference would copy them all.
        large = [tensor for tensor in self.graph.initializer if len(tensor.dims) == 4]
        inputs = [helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in large]
        small = [tensor for tensor in self.graph.initializer if len(tensor.dims) != 4]
        ends = [*self.graph.input, *inputs], self.graph.output
        light = helper.make_graph(self.graph.node, "shapes", *ends, small)
        model = helper.make_model(light, opset_imports=self.proto.opset_import)
        graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
        return {value.name: value for value in (*graph.input, *graph.value_info, *graph.output)}


class OnnxBuilder:
    """Appends to a graph."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.graph = graph
        self._constants: dict[tuple[object, ...], str] = {}

    def node(self, op_type: str, name: str, *inputs: str | np.ndarray, **attributes: Any) -> str:
        """Append a node whose one output carries its name. An array becomes a constant."""
        names = [
            x if isinstance(x, str) else self.tensor(f"{name}/{n}", x) for n, x in enumerate(inputs)
        ]
        self.graph.node.append(helper.make_node(op_type, names, [name], name, **attributes))
        return name

    def tensor(self, name: str, value: np.ndarray) -> str:
        self.graph.initializer.append(numpy_helper.from_array(value, name))
        return name

    def floats(self, value: Any) -> str:
        return self._constant(np.asarray(value, np.float32))

    def integers(self, *values: int) -> str:
        return self._constant(np.array(values, np.int64))

    def slice(self, name: str, source: str, axis: int, start: int, stop: int) -> str:
        bounds = map(self.integers, (start, stop, axis))
        return self.node("Slice", name, source, *bounds)

    def _constant(self, value: np.ndarray) -> str:
        """Store each distinct small constant once."""
        key = value.dtype, value.shape, value.tobytes()
        if key not in self._constants:
            self._constants[key] = self.tensor(f"constant.{len(self.graph.initializer)}", value)
        return self._constants[key]


def replace_nodes(graph: onnx.GraphProto, nodes: Iterable[NodeProto]) -> None:
    """Make `nodes` the graph's, and drop the tensors that none of them reads."""
    copies = onnx.GraphProto(node=nodes)
    del graph.node[:], graph.value_info[:]
    graph.node.extend(copies.node)
    used = {name for node in graph.node for name in node.input}
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in used:
            del graph.initializer[index]


def hoist_constants(graph: onnx.GraphProto) -> None:
    """Make a tensor of each Constant node, since our passes know constants by that alone."""
    outputs = {value.name for value in graph.output}
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        plain = node.op_type == "Constant" and [a.name for a in node.attribute] == ["value"]
        if plain and len(node.output) == 1 and node.output[0] not in outputs:
            graph.initializer.append(node.attribute[0].t)
            graph.initializer[-1].name = node.output[0]
            del graph.node[index]


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    return next((helper.get_attribute_value(a) for a in node.attribute if a.name == name), default)


def dimensions(value: onnx.ValueInfoProto) -> list[int]:
    """0 stands for a dynamic axis."""
    return [max(axis.dim_value, 0) for axis in value.type.tensor_type.shape.dim]


def rename_values(graph: onnx.GraphProto, rename: Callable[[str], str]) -> None:
    for values in (graph.input, graph.output, graph.value_info, graph.initializer):
        for value in values:
            value.name = rename(value.name)
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [rename(name) for name in names]
