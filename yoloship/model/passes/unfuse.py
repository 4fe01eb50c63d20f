"""Give batch norm back to the convolutions that have none. `fold_batch_norm` undoes it."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
from msgspec.structs import replace as edited

from yoloship.model import ops
from yoloship.model.graph import Model, Node, infer_shapes
from yoloship.model.initialise import head_convolution

_RAW = "/unnormalised"  # on the convolution, since the norm takes over its name and its value
_MIN_ROW_NORM = 1e-6  # a smaller kernel has died, and has no direction to keep


def bare_convolutions(model: Model) -> list[str]:
    """Those before the heads that have a bias in place of a batch norm, as fusion leaves them."""
    graph = model.graph
    shapes = infer_shapes(graph, model.manifest.canvas)
    others = {head_convolution(graph, name).name for name in (*graph.outputs, *graph.aux_outputs)}
    others |= {node.inputs[0] for node in graph.nodes if isinstance(node.op, ops.BatchNorm)}
    return [
        node.name
        for node in graph.nodes
        if isinstance(node.op, ops.Conv) and node.op.bias and node.name not in others
        if shapes[node.name][1:] != (1, 1)  # one cell of one image has no variance
    ]


def restore_batch_norm(model: Model, convolutions: Collection[str]) -> Model:
    """Split each into a convolution and a batch norm whose statistics are yet to be measured.

    Fusion made some kernels far longer than others, and a step that suits the long ones would wipe
    out the short ones. So each gets length 1, and the norm's gain takes the rest.
    """
    nodes, weights, norm = [], dict(model.weights), ops.BatchNorm()
    for node in model.graph.nodes:
        if (name := node.name) not in convolutions:
            nodes.append(node)
            continue
        nodes.append(Node(name + _RAW, edited(node.op, bias=False), node.inputs))
        nodes.append(Node(name, norm, (name + _RAW,)))
        kernels = weights[f"{name}.weight"]
        lengths = np.linalg.norm(kernels.reshape(len(kernels), -1), axis=1)
        gain = np.where(lengths > _MIN_ROW_NORM, lengths, 1).astype(np.float32)
        weights |= {
            f"{name}{_RAW}.weight": kernels / gain[:, None, None, None],
            f"{name}.weight": gain,
            f"{name}.running_mean": np.zeros_like(gain),
            f"{name}.running_var": np.full_like(gain, 1 - norm.eps),
        }
    return replace(model, graph=edited(model.graph, nodes=tuple(nodes)), weights=weights)
