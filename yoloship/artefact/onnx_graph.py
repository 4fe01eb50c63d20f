"""Append nodes and constants to an ONNX graph."""

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper


class OnnxBuilder:
    def __init__(self, graph: onnx.GraphProto) -> None:
        self._graph = graph
        self._constants: dict[tuple[object, ...], str] = {}

    def node(self, op_type: str, name: str, *inputs: str, **attributes: Any) -> str:
        """Append a node whose one output carries its name."""
        self._graph.node.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def tensor(self, name: str, value: np.ndarray) -> str:
        self._graph.initializer.append(numpy_helper.from_array(value, name))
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
            self._constants[key] = self.tensor(f"constant.{len(self._graph.initializer)}", value)
        return self._constants[key]


def replace_nodes(graph: onnx.GraphProto, nodes: list[onnx.NodeProto]) -> None:
    """Make `nodes` the graph's, and drop the tensors that none of them reads."""
    copies = onnx.GraphProto(node=nodes)
    del graph.node[:], graph.value_info[:]
    graph.node.extend(copies.node)
    used = {name for node in graph.node for name in node.input}
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in used:
            del graph.initializer[index]
