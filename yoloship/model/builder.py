"""Assemble a graph node by node, with shapes checked as it grows."""

from yoloship.model import ops
from yoloship.model.graph import INPUT, Graph, Node, Shape, output_shape
from yoloship.runtime.manifest import Canvas

# Any multiple of every stride serves: only channels and strides are read from these shapes.
NOMINAL_CANVAS = Canvas(1024, 1024)


class GraphBuilder:
    def __init__(self) -> None:
        self._nodes: list[Node] = []
        self._shapes = {INPUT: Shape(3, NOMINAL_CANVAS.height, NOMINAL_CANVAS.width)}

    def add(self, name: str, op: ops.Op, *inputs: str) -> str:
        """Append a node and return its name."""
        node = Node(name, op, inputs)
        self._shapes[name] = output_shape(node, [self._shapes[source] for source in inputs])
        self._nodes.append(node)
        return name

    def conv_block(
        self,
        name: str,
        source: str,
        conv: ops.Conv,
        norm: ops.BatchNorm | None,
        activation: ops.Activation | None,
    ) -> str:
        """Append `<name>.conv`, `<name>.bn` and `<name>.act`, and return the last present."""
        result = self.add(f"{name}.conv", conv, source)
        if norm is not None:
            result = self.add(f"{name}.bn", norm, result)
        if activation is not None:
            result = self.add(f"{name}.act", activation, result)
        return result

    def channels(self, name: str) -> int:
        return self._shapes[name].channels

    def stride(self, name: str) -> int:
        """Input pixels for each cell of a node's result."""
        return round(NOMINAL_CANVAS.height / self._shapes[name].height)

    def build(self, outputs: list[str], aux_outputs: list[str] | None = None) -> Graph:
        return Graph(tuple(self._nodes), tuple(outputs), tuple(aux_outputs or ()))
