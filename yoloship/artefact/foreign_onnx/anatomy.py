"""Find the parts of another tool's graph: its heads, its table of boxes, and what selects rows."""

from collections.abc import Iterable

import onnx
from onnx import NodeProto

from yoloship.artefact.onnx_graph import QDQ, OnnxView

CONVOLUTIONS = ("Conv", "QLinearConv", "ConvInteger")
_ARITHMETIC = ("Add", "Sub", "Mul", "Div")
_RETYPING = ("Cast", "Identity", *QDQ)


def is_nms(node: NodeProto) -> bool:
    """ONNX's own, or one of TensorRT's plugins."""
    return node.op_type == "NonMaxSuppression" or "NMS" in node.op_type


class Anatomy(OnnxView):
    def __init__(self, proto: onnx.ModelProto) -> None:
        super().__init__(proto)
        # Constants may be computed, from others or from shapes.
        self._varying = {self.input}
        for node in self.graph.node:
            if node.op_type != "Shape" and self.varying_inputs(node):
                self._varying.update(node.output)

    def varying_inputs(self, node: NodeProto) -> list[str]:
        """Those that depend on the pixels."""
        return [name for name in node.input if name and name in self._varying]

    def rescales_its_input(self) -> bool:
        pending = [self.input]
        for name in pending:
            for node in self.readers[name]:
                if node.op_type in _ARITHMETIC:
                    return True
                if node.op_type in (*_RETYPING, "Transpose"):
                    pending += [result for result in node.output if result not in pending]
        return False

    def selectors(self, outputs: list[str]) -> list[NodeProto]:
        """The nodes after the last convolutions that choose classes or boxes."""
        convolutions = [node for node in self.graph.node if node.op_type in CONVOLUTIONS]
        network = self.upstream(name for node in convolutions for name in node.output)
        inside = {name for node in network for name in node.output}
        return [
            node
            for node in self.upstream(outputs)
            if (is_nms(node) or node.op_type in ("ArgMax", "TopK"))
            and inside.isdisjoint(node.output)
        ]

    def before_selection(self, outputs: list[str]) -> str | None:
        """The last value from which all the outputs follow, and in which nothing is chosen yet."""
        frontier, selectors = set(outputs), self.selectors(outputs)
        for node in reversed(self.graph.node):
            if frontier.isdisjoint(node.output):
                continue
            if node.op_type in CONVOLUTIONS:
                break
            if len(frontier) == 1 and not selectors and node.op_type != "Transpose":
                return frontier.pop()
            selectors = [other for other in selectors if other.output != node.output]
            frontier = frontier.difference(node.output).union(self.varying_inputs(node))
        return None

    def heads(self, values: Iterable[str]) -> list[str]:
        """The results of the last convolutions behind these values, in the graph's order."""
        needed, heads = set(values), []
        for node in reversed(self.graph.node):
            if needed.isdisjoint(node.output):
                continue
            if self._behind(node, (*_ARITHMETIC, *_RETYPING)).op_type in CONVOLUTIONS:
                heads.append(node.output[0])  # YOLOv7's implicit layers may be left unfolded
            else:
                needed.update(self.varying_inputs(node))
        return heads[::-1]

    def expectations(self) -> list[NodeProto]:
        """Convolutions that only take the mean of a softmax over a box side's distances."""
        return [
            node
            for node in self.graph.node
            if node.op_type == "Conv"
            and len(node.input) == 2
            and (kernel := self.constants.get(node.input[1])) is not None
            and [*kernel.dims[:1], *kernel.dims[2:]] == [1, 1, 1]
            and (source := self.producer.get(node.input[0])) is not None
            and self._behind(source, ("Transpose", *_RETYPING)).op_type == "Softmax"
        ]

    def _behind(self, node: NodeProto, passed: tuple[str, ...]) -> NodeProto:
        """The node that feeds a chain of such operators."""
        while node.op_type in passed and len(sources := self.varying_inputs(node)) == 1:
            if sources[0] not in self.producer:
                break
            node = self.producer[sources[0]]
        return node
