"""The PyTorch module of a graph."""

from collections.abc import Callable, Iterator
from functools import partial, reduce

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from yoloship.model import ops
from yoloship.model.graph import INPUT, Model, Node, Weights, infer_shapes

BN_MOMENTUM = 0.03

_ACTIVATIONS: dict[ops.ActivationKind, Callable[[Tensor], Tensor]] = {
    "elu": F.elu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "hardswish": F.hardswish,
    "hardtanh": F.hardtanh,
    "mish": F.mish,
    "relu": F.relu,
    "relu6": F.relu6,
    "selu": F.selu,
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
    "tanh": torch.tanh,
}


class Network(nn.Module):
    """Maps (N, 3, H, W) RGB in 0 to 1 to raw head maps, finest first, then any auxiliary maps."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.graph = graph = model.graph
        shapes = infer_shapes(graph, model.manifest.canvas)
        # Built without storage, since the model's weights replace whatever would be drawn here.
        with torch.device("meta"):
            self.layers = nn.ModuleList(
                _layer(node.op, shapes[node.inputs[0]].channels) for node in graph.nodes
            )
        for node, layer in self.named_layers():
            state = {
                key: torch.tensor(model.weights.get(f"{node.name}.{key}", 0), dtype=value.dtype)
                for key, value in layer.state_dict().items()
            }
            layer.load_state_dict(state, assign=True)
        self._outputs = (*graph.outputs, *graph.aux_outputs)
        self._last_reader = {name: node.name for node in graph.nodes for name in node.inputs}
        self.eval()

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = {name: value for name, value in self.trace(images) if name in self._outputs}
        return [maps[name] for name in self._outputs]

    def trace(self, images: Tensor) -> Iterator[tuple[str, Tensor]]:
        """Yield each node's name and result in order, holding only results still to be read."""
        values = {INPUT: images}
        for node, layer in self.named_layers():
            values[node.name] = result = layer(*[values[name] for name in node.inputs])
            for name in node.inputs:
                if self._last_reader[name] == node.name:
                    values.pop(name, None)
            yield node.name, result

    def named_layers(self) -> Iterator[tuple[Node, nn.Module]]:
        return zip(self.graph.nodes, self.layers, strict=True)

    def weights(self) -> Weights:
        """A float32 copy of the current weights, keyed as in `Model`."""
        return {
            f"{node.name}.{key}": value.to("cpu", torch.float32).numpy().copy(order="C")
            for node, layer in self.named_layers()
            for key, value in layer.state_dict().items()
            if value.is_floating_point()
        }


def _layer(op: ops.Op, channels: int) -> nn.Module:
    match op:
        case ops.Conv():
            geometry = op.kernel, op.stride, op.padding, op.dilation, op.groups
            return nn.Conv2d(channels, op.channels, *geometry, bias=op.bias)
        case ops.BatchNorm():
            return nn.BatchNorm2d(channels, op.eps, BN_MOMENTUM)
        case ops.Shift() | ops.Scale():
            return _Implicit(op, channels)
    return _Weightless(op)


class _Implicit(nn.Module):
    def __init__(self, op: ops.Shift | ops.Scale, channels: int) -> None:
        super().__init__()
        self.op = op
        self.implicit = nn.Parameter(torch.empty(1, channels, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.implicit if isinstance(self.op, ops.Shift) else x * self.implicit


class _Weightless(nn.Module):
    def __init__(self, op: ops.Op) -> None:
        super().__init__()
        self.op = op

    def forward(self, x: Tensor, *others: Tensor) -> Tensor:
        match op := self.op:
            case ops.Activation(kind="leaky_relu"):
                return F.leaky_relu(x, op.slope)
            case ops.Activation():
                return _ACTIVATIONS[op.kind](x)
            case ops.Concat():
                return torch.cat([x, *others], 1)
            case ops.Add():
                return reduce(torch.add, others, x)
            case ops.GlobalAveragePool():
                return x.mean((2, 3), keepdim=True)
            case ops.ScaleChannels():
                return x * others[0]
            case ops.Slice():
                return x[:, op.start : op.stop]
            case ops.MaxPool() if op.pad_before == op.pad_after <= op.kernel // 2:
                return F.max_pool2d(x, op.kernel, op.stride, op.pad_before)
            case ops.MaxPool():
                padded = F.pad(x, (op.pad_before, op.pad_after) * 2, value=-torch.inf)
                return F.max_pool2d(padded, op.kernel, op.stride)
            case ops.Upsample():
                return F.interpolate(x, scale_factor=op.factor, mode="nearest")
            case ops.SpaceToDepth():
                parts = [x[..., row::2, column::2] for row, column in ops.SPACE_TO_DEPTH_OFFSETS]
                return torch.cat(parts, 1)
        raise TypeError(f"{op} has weights")
