"""Assemble a graph node by node, with shapes and size checked as it grows."""

import math
from collections.abc import Sequence
from typing import Any

from yoloship.artefact.manifest import Canvas, Level, Manifest
from yoloship.artefact.options import default_canvas
from yoloship.errors import ModelError
from yoloship.model import ops
from yoloship.model.graph import INPUT, Graph, Model, Node, Shape, output_shape, tensor_shapes

# Any multiple of every stride serves: only channels and strides are read from these shapes.
NOMINAL_CANVAS = Canvas(1024, 1024)
# yolov7-e6e, the largest published network, has under 1,000 nodes and 170 million values.
MAX_NODES = 20_000
MAX_VALUES = 500_000_000
MAX_CHANNELS = 1 << 17


class GraphBuilder:
    def __init__(self) -> None:
        self._nodes: list[Node] = []
        self._shapes = {INPUT: Shape(3, NOMINAL_CANVAS.height, NOMINAL_CANVAS.width)}
        self._values = 0

    def add(self, name: str, op: ops.Op, *inputs: str) -> str:
        """Append a node and return its name."""
        node = Node(name, op, inputs)
        shape = output_shape(node, [self._shapes[source] for source in inputs])
        self._values += sum(map(math.prod, tensor_shapes(op, self.channels(inputs[0])).values()))
        for amount, limit, what in (
            (len(self._nodes), MAX_NODES, "operators in a network"),
            (self._values, MAX_VALUES, "weights in a network"),
            (shape.channels, MAX_CHANNELS, "channels"),
            (shape.height // NOMINAL_CANVAS.height, 4, "times the input's size"),
        ):
            if amount > limit:
                raise ModelError(f"layer {name}: over the limit of {limit:,} {what}")
        self._shapes[name] = shape
        self._nodes.append(node)
        return name

    def channels(self, name: str) -> int:
        return self._shapes[name].channels

    def stride(self, name: str) -> int:
        """Input pixels for each cell of a head's map."""
        stride, rest = divmod(NOMINAL_CANVAS.height, self._shapes[name].height)
        if rest:
            raise ModelError(
                f"layer {name}: its map is not the input divided by a power of two. "
                "Check the strides and padding before it"
            )
        return stride

    def build(
        self,
        heads: Sequence[tuple[str, Level]],
        aux_outputs: Sequence[str] = (),
        canvas: Canvas | None = None,
        **manifest: Any,
    ) -> Model:
        """A model that has no weights yet, with its heads put finest first."""
        order = sorted(range(len(heads)), key=lambda index: heads[index][1].stride)
        outputs, levels = zip(*(heads[index] for index in order), strict=True)
        aux = tuple(aux_outputs[index] for index in order) if aux_outputs else ()
        needed = {*outputs, *aux, *(name for node in self._nodes for name in node.inputs)}
        # A head's own sigmoid belongs to the decode, so its node is usually left unread.
        nodes = (n for n in self._nodes if n.name in needed or not isinstance(n.op, ops.Activation))
        return Model(
            Graph(tuple(nodes), outputs, aux),
            {},
            Manifest(levels=levels, canvas=canvas or default_canvas(len(levels)), **manifest),
        )
