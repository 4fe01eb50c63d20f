"""Pure passes that turn a training-form model into its inference form.

A node that absorbs others takes the name of the last of them. So a name means the same value
before and after every pass, and parity can compare the two models node by node.
"""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from yoloship.model import ops
from yoloship.model.graph import Graph, Model, Node, weight_shapes


class _Linear(NamedTuple):
    """A convolution, with its tensors, reading `source`."""

    op: ops.Conv
    source: str
    weight: NDArray[np.float32]
    bias: NDArray[np.float32]

    def then(self, gain: np.ndarray, offset: np.ndarray | float) -> "_Linear":
        """Follow with `gain * y + offset` on each channel."""
        gain = gain.astype(np.float32)
        bias = (gain * self.bias + offset).astype(np.float32)
        return self._replace(weight=self.weight * gain[:, None, None, None], bias=bias)


class _View:
    """Look-ups on a model while a pass rewrites it."""

    def __init__(self, model: Model) -> None:
        graph = model.graph
        self.nodes = {node.name: node for node in graph.nodes}
        self.weights = dict(model.weights)
        self.readers = Counter(name for node in graph.nodes for name in node.inputs)
        self.readers.update(graph.outputs + graph.aux_outputs)

    def linear(self, node: Node) -> _Linear | None:
        if not isinstance(node.op, ops.Conv):
            return None
        zeros = np.zeros(node.op.channels, np.float32)
        bias = self.weights[f"{node.name}.bias"] if node.op.bias else zeros
        return _Linear(node.op, node.inputs[0], self.weights[f"{node.name}.weight"], bias)

    def absorbable(self, name: str) -> _Linear | None:
        """The convolution called `name`, if it has only one reader."""
        if name in self.nodes and self.readers[name] == 1:
            return self.linear(self.nodes[name])
        return None

    def norm_terms(self, name: str, op: ops.BatchNorm) -> tuple[np.ndarray, np.ndarray]:
        """A batch norm as gain and offset."""
        scale, shift, mean, variance = (
            self.weights[f"{name}.{tensor}"].astype(np.float64)
            for tensor in ("weight", "bias", "running_mean", "running_var")
        )
        gain = scale / np.sqrt(variance + op.eps)
        return gain, shift - gain * mean


def fuse(model: Model) -> Model:
    """Drop auxiliary heads, then fold BN, RepConv's branches and the implicit layers."""
    return fold_implicit(fold_branches(fold_batch_norm(drop_aux_heads(model))))


def drop_aux_heads(model: Model) -> Model:
    return prune(replace(model, graph=Graph(model.graph.nodes, model.graph.outputs)))


def prune(model: Model) -> Model:
    """Remove the nodes and tensors that no output needs."""
    graph = model.graph
    live = {*graph.outputs, *graph.aux_outputs}
    for node in reversed(graph.nodes):
        if node.name in live:
            live.update(node.inputs)
    graph = msgspec.structs.replace(graph, nodes=tuple(n for n in graph.nodes if n.name in live))
    keys = weight_shapes(graph, model.manifest.canvas)
    return replace(model, graph=graph, weights={key: model.weights[key] for key in keys})


def fold_batch_norm(model: Model, only: Collection[str] | None = None) -> Model:
    def rule(view: _View, node: Node) -> _Linear | None:
        if only is not None and node.name not in only:
            return None
        if isinstance(node.op, ops.BatchNorm) and (conv := view.absorbable(node.inputs[0])):
            return conv.then(*view.norm_terms(node.name, node.op))
        return None

    return _rewrite(model, rule)


def fold_implicit(model: Model) -> Model:
    def rule(view: _View, node: Node) -> _Linear | None:
        if isinstance(node.op, ops.Scale) and (conv := view.absorbable(node.inputs[0])):
            return conv.then(view.weights[f"{node.name}.implicit"].ravel(), 0.0)
        conv, before = view.linear(node), view.nodes.get(node.inputs[0])
        # With padding, the border would see zeros where the shift should be.
        if conv and before and isinstance(before.op, ops.Shift) and conv.op.padding == 0:
            shift = view.weights[f"{before.name}.implicit"].reshape(conv.op.groups, -1, 1)
            grouped = conv.weight.sum(axis=(2, 3)).reshape(conv.op.groups, -1, shift.shape[1])
            return conv._replace(
                source=before.inputs[0], bias=conv.bias + (grouped @ shift).ravel()
            )
        return None

    return _rewrite(model, rule)


def fold_branches(model: Model) -> Model:
    """Merge a sum of parallel convolutions and a lone BN on one input (RepConv) into one."""

    def rule(view: _View, node: Node) -> _Linear | None:
        if not isinstance(node.op, ops.Add):
            return None
        convs = [conv for name in node.inputs if (conv := view.absorbable(name))]
        if not convs:
            return None
        widest = max(convs, key=lambda conv: conv.op.kernel)
        weight, bias = np.zeros_like(widest.weight), np.zeros_like(widest.bias)
        for name in node.inputs:
            branch = view.absorbable(name) or _identity_branch(view, name, widest.op)
            if branch is None or branch.source != widest.source:
                return None
            margin = (widest.op.kernel - branch.op.kernel) // 2
            if _centred(branch.op, margin) != _centred(widest.op, 0):
                return None
            centre = slice(margin, margin + branch.op.kernel)
            weight[:, :, centre, centre] += branch.weight
            bias += branch.bias
        return widest._replace(weight=weight, bias=bias)

    return _rewrite(model, rule)


def _centred(op: ops.Conv, margin: int) -> ops.Conv:
    """The same convolution with `margin` rings of zeros around its kernel."""
    padding = op.padding + margin * op.dilation
    return msgspec.structs.replace(op, kernel=op.kernel + 2 * margin, padding=padding, bias=True)


def _identity_branch(view: _View, name: str, like: ops.Conv) -> _Linear | None:
    """A lone batch norm as a 1x1 convolution."""
    node = view.nodes.get(name)
    if node is None or not isinstance(node.op, ops.BatchNorm):
        return None
    identity = np.tile(np.eye(like.channels // like.groups, dtype=np.float32), (like.groups, 1))
    op = ops.Conv(like.channels, groups=like.groups)
    zeros = np.zeros(like.channels, np.float32)
    branch = _Linear(op, node.inputs[0], identity[:, :, None, None], zeros)
    return branch.then(*view.norm_terms(name, node.op))


def _rewrite(model: Model, rule: Callable[[_View, Node], _Linear | None]) -> Model:
    """Replace each node for which `rule` finds one equivalent convolution."""
    view = _View(model)
    for node in model.graph.nodes:
        if conv := rule(view, node):
            op = msgspec.structs.replace(conv.op, bias=True)
            view.nodes[node.name] = Node(node.name, op, (conv.source,))
            view.weights |= {f"{node.name}.weight": conv.weight, f"{node.name}.bias": conv.bias}
    graph = msgspec.structs.replace(model.graph, nodes=tuple(view.nodes.values()))
    return prune(replace(model, graph=graph, weights=view.weights))
