"""Pure passes that make a fused model faster. Every name keeps its value, as in `fuse`."""

from dataclasses import replace

import msgspec

from yoloship.model import ops
from yoloship.model.graph import Model, Node


def optimise(model: Model) -> Model:
    return chain_pools(model)


def chain_pools(model: Model) -> Model:
    """Compute SPP's wide pools from the narrower ones: a 9 is a 5 of a 5, and a 13 a 5 of that.

    The result is exact, reads a quarter as much, and has no kernel too wide for Jetson's DLA.
    """
    widest: dict[str, tuple[str, int]] = {}  # for each source: its widest pool so far, and radius
    nodes = []
    for node in model.graph.nodes:
        op, source = node.op, node.inputs[0]
        if isinstance(op, ops.MaxPool) and op == _same_size_pool(radius := op.kernel // 2):
            earlier, reached = widest.get(source, (source, 0))
            if radius > reached:
                node = Node(node.name, _same_size_pool(radius - reached), (earlier,))
                widest[source] = node.name, radius
        nodes.append(node)
    return replace(model, graph=msgspec.structs.replace(model.graph, nodes=tuple(nodes)))


def _same_size_pool(radius: int) -> ops.MaxPool:
    return ops.MaxPool(2 * radius + 1, 1, radius, radius)
