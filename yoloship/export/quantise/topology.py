"""What quantisation needs to know of a float ONNX graph. A layer is named by its output."""

import math
from collections.abc import Callable, Iterable
from functools import cached_property

import numpy as np
import onnx
from onnx import NodeProto

from yoloship.artefact.manifest import Precision
from yoloship.artefact.onnx_graph import OnnxView, attribute
from yoloship.runtime.formulas import sigmoid

Curve = Callable[[np.ndarray], np.ndarray]
# FP8 has no fast kernel for a grouped convolution, or for one outside these sizes.
FP8_MIN_CHANNELS, FP8_MAX_KERNEL_AREA = 17, 32


class Topology(OnnxView):
    def __init__(self, proto: onnx.ModelProto) -> None:
        super().__init__(proto)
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
                needed.update(node.input)  # shapes and bounds too, which nodes may compute
        self.body_values = [name for node in self.body for name in node.output]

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
        names = [name for name in self.convolutions if name in self.body_values]
        return [name for name in names if precision == "int8" or self._suits_fp8(name)]

    def share(self, layers: Iterable[str]) -> float:
        """Of the network's multiply-adds."""
        return sum(map(self._multiply_adds, layers)) / sum(
            map(self._multiply_adds, self.convolutions)
        )

    @cached_property
    def tied(self) -> dict[str, list[str]]:
        """For each value, all that must have its scale so that copying them needs no arithmetic."""
        groups = {name: [name] for name in (self.input, *self.body_values)}
        for node in filter(self.copies, self.body):
            joined = [*self.data_inputs(node), *node.output]
            members = sorted({member for name in joined for member in groups[name]})
            groups.update(dict.fromkeys(members, members))
        return groups

    def _multiply_adds(self, layer: str) -> int:
        weights = self.constants[self.convolutions[layer].input[1]]
        return math.prod(weights.dims) * math.prod(self.shape(layer)[1:])

    def _suits_fp8(self, layer: str) -> bool:
        node = self.convolutions[layer]
        outputs, inputs, *kernel = self.constants[node.input[1]].dims
        return (
            attribute(node, "group", 1) == 1
            and min(outputs, inputs) >= FP8_MIN_CHANNELS
            and math.prod(kernel) <= FP8_MAX_KERNEL_AREA
        )
