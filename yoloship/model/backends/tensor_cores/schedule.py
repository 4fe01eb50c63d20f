"""Run a fused graph with one launch for a convolution, its bias and its activation.

Each layer writes straight into the concat that holds it, and readers use that slice in place.
Convolutions that read one input alike and lie side by side there, as ELAN's do, run as one.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence

import msgspec
import torch
from torch import Tensor

from yoloship.model import ops
from yoloship.model.backends.tensor_cores import tiles
from yoloship.model.backends.tensor_cores.launches import (
    Convolution,
    is_channels_last,
    launch_window,
)
from yoloship.model.graph import INPUT, Model, Node, infer_shapes
from yoloship.model.network import Network

NO_ACTIVATION = ops.Activation("leaky_relu", 1.0)


class Schedule:
    def __init__(self, model: Model, device: torch.device, chip: tiles.Chip) -> None:
        self._graph, self._chip = model.graph, chip
        self._shapes = infer_shapes(model.graph, model.manifest.canvas)
        self._homes = self._find_homes()
        self._convolutions: dict[str, tuple[Convolution, list[str]]] = {}
        absorbed: set[str] = set()
        for group in self._convolution_groups():
            nodes, results, activations = zip(*group, strict=True)
            weights, biases = (
                [model.weights[f"{node.name}.{tensor}"] for node in nodes]
                for tensor in ("weight", "bias")
            )
            packed = Convolution.packed(nodes[0].op, activations[0], weights, biases, device)
            earliest = min(nodes, key=model.graph.nodes.index)
            self._convolutions[earliest.name] = packed, list(results)
            absorbed |= {*results, *(node.name for node in nodes)}
        self._steps = [
            (node, None if node.name in absorbed else layer.to(device, torch.float16))
            for node, layer in Network(model).named_layers()
            if node.name in self._convolutions or node.name not in absorbed
        ]
        self._last_reader = {name: node.name for node, _ in self._steps for name in node.inputs}

    def __call__(self, images: Tensor, outputs: Sequence[Tensor]) -> None:
        """Both are plain NCHW."""
        wanted = dict(zip(self._graph.outputs, outputs, strict=True))
        values = {INPUT: images}
        for node, layer in self._steps:
            sources = [values[name] for name in node.inputs]
            if layer is None:
                convolution, results = self._convolutions[node.name]
                if results[0] in wanted and results[0] not in self._last_reader:
                    target = wanted.pop(results[0])
                else:
                    parts = [self._tensor(name, values, images) for name in results]
                    channels = sum(part.shape[1] for part in parts)
                    shape = len(images), channels, *parts[0].shape[2:]
                    target = parts[0].as_strided(shape, parts[0].stride())
                tile = tiles.choose_tile(convolution.product(sources[0], target), self._chip)
                convolution.launch(sources[0], target, tile)
            elif isinstance(node.op, ops.Slice):
                values[node.name] = layer(*sources)
            else:
                self._run_other(node, layer, sources, self._tensor(node.name, values, images))
            for name in node.inputs:
                if self._last_reader[name] == node.name and name not in wanted:
                    values.pop(name, None)
        for name, output in wanted.items():
            output.copy_(values[name])

    def _run_other(
        self, node: Node, layer: torch.nn.Module, sources: list[Tensor], target: Tensor
    ) -> None:
        op = node.op
        if isinstance(op, ops.Concat):
            parts = target.split([source.shape[1] for source in sources], dim=1)
            for source, part in zip(sources, parts, strict=True):
                if source.data_ptr() != part.data_ptr():
                    part.copy_(source)
        elif isinstance(op, ops.MaxPool | ops.Upsample) and is_channels_last(sources[0]):
            launch_window(op, sources[0], target)
        elif isinstance(op, ops.Add) and len(sources) == 2:
            torch.add(sources[0], sources[1], out=target)
        else:
            target.copy_(layer(*sources))

    def _tensor(self, name: str, values: dict[str, Tensor], images: Tensor) -> Tensor:
        """Memory for a result: its slice of a concat, else its own."""
        if name not in values:
            channels, height, width = self._shapes[name]
            if name in self._homes:
                concat, start = self._homes[name]
                values[name] = self._tensor(concat, values, images).narrow(1, start, channels)
            else:
                own = images.new_empty(len(images), height, width, channels)
                values[name] = own.permute(0, 3, 1, 2)
        return values[name]

    def _find_homes(self) -> dict[str, tuple[str, int]]:
        """For a result that can be written in place: the first concat of it, and the channel."""
        views = {node.name for node in self._graph.nodes if isinstance(node.op, ops.Slice)}
        homes: dict[str, tuple[str, int]] = {}
        for node in self._graph.nodes:
            start = 0
            for name in node.inputs if isinstance(node.op, ops.Concat) else ():
                if name not in (INPUT, *views, *self._graph.outputs):
                    homes.setdefault(name, (node.name, start))
                start += self._shapes[name].channels
        return homes

    def _convolution_groups(self) -> list[list[tuple[Node, str, ops.Activation]]]:
        """What each launch computes, in memory order: convolution, result's name, activation."""
        graph = self._graph
        reads = Counter([*graph.outputs, *(name for node in graph.nodes for name in node.inputs)])
        folded = {
            node.inputs[0]: (node.name, node.op)
            for node in graph.nodes
            if isinstance(node.op, ops.Activation)
            and node.op.kind in ("silu", "leaky_relu", "relu")
            and reads[node.inputs[0]] == 1
        }
        alike = defaultdict(list)
        for node in graph.nodes:
            if isinstance(op := node.op, ops.Conv) and op.bias and op.groups == 1:
                result, activation = folded.get(node.name, (node.name, NO_ACTIVATION))
                concat, start = self._homes.get(result, (result, 0))
                key = node.inputs, msgspec.structs.replace(op, channels=1), activation, concat
                alike[key].append((start, (node, result, activation)))
        groups: list[list[tuple[Node, str, ops.Activation]]] = []
        for members in alike.values():
            end = None
            for start, member in sorted(members, key=lambda pair: pair[0]):
                if start != end:
                    groups.append([])
                groups[-1].append(member)
                end = start + self._shapes[member[1]].channels
        return groups
