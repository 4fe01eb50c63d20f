"""What quantisation needs to know of a float ONNX graph. A layer is named by its output."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, helper, numpy_helper

from yoloship.artefact.manifest import Precision
from yoloship.runtime.formulas import sigmoid

Curve = Callable[[np.ndarray], np.ndarray]
COPIES = ("Concat", "MaxPool", "Resize", "Slice", "Split")  # they select values and change none
# FP8 has no fast kernel for a grouped convolution, or for one outside these sizes.
FP8_MIN_CHANNELS, FP8_MAX_KERNEL_AREA = 17, 32


class Topology:
    def __init__(self, proto: onnx.ModelProto) -> None:
        self.proto = proto
        self.constants = {tensor.name: tensor for tensor in proto.graph.initializer}
        self.input = proto.graph.input[0].name
        self.readers: dict[str, list[NodeProto]] = defaultdict(list)
        self.body: list[NodeProto] = []  # every node before the heads, in order
        self.convolutions: dict[str, NodeProto] = {}  # the heads too
        needed: set[str] = set()
        for node in reversed(proto.graph.node):
            in_body = not needed.isdisjoint(node.output)
            if in_body:
                self.body.insert(0, node)
            if node.op_type == "Conv" and node.input[1] in self.constants:
                self.convolutions = {node.output[0]: node, **self.convolutions}
            if in_body or node.op_type == "Conv":
                needed.update(self.data_inputs(node))
            for name in node.input:
                self.readers[name].append(node)
        self.producer = {name: node for node in self.body for name in node.output}

    def data_inputs(self, node: NodeProto) -> list[str]:
        """The inputs that depend on the image."""
        first_only = node.op_type in ("Conv", "Reshape", "Resize", "Slice", "Split")
        names = node.input[:1] if first_only else node.input
        return [name for name in names if name and name not in self.constants]

    def array(self, name: str) -> np.ndarray:
        return numpy_helper.to_array(self.constants[name])

    def copies(self, node: NodeProto) -> bool:
        if node.op_type == "Resize":
            return attribute(node, "mode", b"nearest") == b"nearest"
        return node.op_type in COPIES and node.input[0] not in self.constants

    def adds(self, node: NodeProto) -> bool:
        return node.op_type == "Add" and len(self.data_inputs(node)) == 2

    def activation(self, name: str) -> tuple[list[NodeProto], Curve | None]:
        """The nodes and the function of an activation with integer kernels that alone reads it."""
        readers = self.readers[name]
        match sorted(readers, key=lambda node: node.op_type):
            case [node] if node.op_type in ("LeakyRelu", "Relu"):
                slope = attribute(node, "alpha", 0.01) if node.op_type == "LeakyRelu" else 0
                return [node], lambda x: np.where(x > 0, x, slope * x)
            case [product, gate] if (product.op_type, gate.op_type) == ("Mul", "Sigmoid"):
                if self.readers[gate.output[0]] == [product]:
                    return [gate, product], lambda x: x * sigmoid(x)
        return [], None

    def layers(self, precision: Precision) -> list[str]:
        """The convolutions that can be quantised. The heads never are."""
        names = [name for name in self.convolutions if name in self.producer]
        return [name for name in names if precision == "int8" or self._suits_fp8(name)]

    def share(self, layers: Iterable[str]) -> float:
        """Of the network's multiply-adds."""
        return sum(map(self._multiply_adds, layers)) / sum(
            map(self._multiply_adds, self.convolutions)
        )

    @cached_property
    def tied(self) -> dict[str, list[str]]:
        """For each value, all that must have its scale so that copying them needs no arithmetic."""
        groups = {name: [name] for name in (self.input, *self.producer)}
        for node in filter(self.copies, self.body):
            joined = [*self.data_inputs(node), *node.output]
            members = sorted({member for name in joined for member in groups[name]})
            groups.update(dict.fromkeys(members, members))
        return groups

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of each float value, without its batch axis."""
        graph = self.proto.graph
        # Shapes need no weights, and inference would copy them all.
        large = [tensor for tensor in graph.initializer if len(tensor.dims) == 4]
        inputs = [helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in large]
        small = [tensor for tensor in graph.initializer if len(tensor.dims) != 4]
        light = helper.make_graph(graph.node, "shapes", [*graph.input, *inputs], [], small)
        model = helper.make_model(light, opset_imports=self.proto.opset_import)
        types = {
            value.name: value.type.tensor_type
            for value in [*graph.input, *onnx.shape_inference.infer_shapes(model).graph.value_info]
        }
        return {
            name: tuple(side.dim_value for side in kind.shape.dim[1:])
            for name, kind in types.items()
            if kind.elem_type == onnx.TensorProto.FLOAT
        }

    def _multiply_adds(self, layer: str) -> int:
        weights = self.constants[self.convolutions[layer].input[1]]
        return math.prod(weights.dims) * math.prod(self.shapes[layer][1:])

    def _suits_fp8(self, layer: str) -> bool:
        node = self.convolutions[layer]
        outputs, inputs, *kernel = self.constants[node.input[1]].dims
        return (
            attribute(node, "group", 1) == 1
            and min(outputs, inputs) >= FP8_MIN_CHANNELS
            and math.prod(kernel) <= FP8_MAX_KERNEL_AREA
        )


def attribute(node: NodeProto, name: str, default: Any) -> Any:
    return next((helper.get_attribute_value(a) for a in node.attribute if a.name == name), default)
