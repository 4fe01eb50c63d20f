"""Run a fused graph on a GPU with fewer launches and fewer passes over memory than its module.

PyTorch adds a bias, activates and concatenates in three passes; our epilogue kernel takes one.
Convolutions that read one input alike, as ELAN's two entries do, run as one.
"""

import math
from collections import defaultdict
from dataclasses import dataclass

import msgspec
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from yoloship.model import ops
from yoloship.model.graph import INPUT, Model, Node, infer_shapes
from yoloship.model.network import Network
from yoloship.runtime.gpu.epilogue_kernel import PIXELS_EACH, epilogue_kernel
from yoloship.runtime.gpu.interface import Cuda, DeviceArray

CHANNEL_MULTIPLE = 8  # tensor cores' multiple: a head's 255 channels are padded to it
THREADS = 256
NO_ACTIVATION = ops.Activation("leaky_relu", 1.0)


@dataclass(frozen=True)
class _Result:
    """One convolution's share of a merged one, and where its activated values go."""

    name: str
    first_channel: int
    bias: Tensor
    activation: ops.Activation
    alone: bool  # something other than `concat` reads it
    concat: str | None
    concat_channel: int


class Schedule:
    def __init__(self, model: Model, cuda: Cuda, device: torch.device, dtype: torch.dtype) -> None:
        self._cuda, self._graph = cuda, model.graph
        self._shapes = infer_shapes(model.graph, model.manifest.canvas)
        self._array_dtype = np.dtype(np.float16 if dtype == torch.float16 else np.float32)
        self._readers: dict[str, list[Node]] = defaultdict(list)
        siblings: dict[object, list[Node]] = defaultdict(list)
        for node in model.graph.nodes:
            for name in node.inputs:
                self._readers[name].append(node)
            if isinstance(op := node.op, ops.Conv) and op.bias:
                alike = node.inputs, msgspec.structs.replace(op, channels=1)
                siblings[alike if op.groups == 1 else node.name].append(node)

        self._convolutions: dict[str, tuple[Tensor, list[_Result]]] = {}
        absorbed: set[str] = set()
        for group in siblings.values():
            weights, results = [], []
            for node in group:
                bias = torch.tensor(model.weights[f"{node.name}.bias"], device=device)
                results.append(self._result(node, sum(map(len, weights)), bias))
                weights.append(torch.tensor(model.weights[f"{node.name}.weight"]))
                absorbed |= {node.name, results[-1].name}
            if group[0].op.groups == 1:  # type: ignore[union-attr]
                padding = -sum(map(len, weights)) % CHANNEL_MULTIPLE
                weights.append(torch.zeros(padding, *weights[0].shape[1:]))
            weight = torch.cat(weights).to(device, dtype, memory_format=torch.channels_last)
            self._convolutions[group[0].name] = weight, results
        self._in_place = {
            (result.concat, result.concat_channel)
            for _, results in self._convolutions.values()
            for result in results
        }
        self._steps = [
            (node, None if node.name in absorbed else layer.to(device, dtype))
            for node, layer in Network(model).named_layers()
            if node.name in self._convolutions or node.name not in absorbed
        ]
        self._last_reader = {name: node.name for node, _ in self._steps for name in node.inputs}

    def __call__(self, images: Tensor) -> list[Tensor]:
        values = {INPUT: images}
        for node, layer in self._steps:
            if layer is None:
                self._convolve(node, values)
            elif isinstance(node.op, ops.Concat):
                self._join(node, values, images)
            else:
                values[node.name] = layer(*[values[name] for name in node.inputs])
            for name in node.inputs:
                if self._last_reader[name] == node.name and name not in self._graph.outputs:
                    values.pop(name, None)
        return [values[name] for name in self._graph.outputs]

    def _result(self, node: Node, first_channel: int, bias: Tensor) -> _Result:
        name, activation = node.name, NO_ACTIVATION
        if len(readers := self._readers[name]) == 1 and name not in self._graph.outputs:
            op = readers[0].op
            if isinstance(op, ops.Activation) and op.kind in ("silu", "leaky_relu", "relu"):
                name, activation = readers[0].name, op
        readers = self._readers[name]
        concat = next((reader for reader in readers if isinstance(reader.op, ops.Concat)), None)
        if concat is None:
            return _Result(name, first_channel, bias, activation, True, None, 0)
        before = concat.inputs[: concat.inputs.index(name)]
        channel = sum(self._shapes[other].channels for other in before)
        alone = len(readers) > 1 or name in self._graph.outputs
        return _Result(name, first_channel, bias, activation, alone, concat.name, channel)

    def _convolve(self, node: Node, values: dict[str, Tensor]) -> None:
        op = node.op
        assert isinstance(op, ops.Conv)
        weight, results = self._convolutions[node.name]
        raw = F.conv2d(
            values[node.inputs[0]], weight, None, op.stride, op.padding, op.dilation, op.groups
        )
        raw = raw.contiguous(memory_format=torch.channels_last)
        pixels = raw.numel() // raw.shape[1]
        threads = min(THREADS, self._cuda.max_threads)
        for result in results:
            channels = len(result.bias)
            alone = self._tensor(result.name, values, raw) if result.alone else None
            joined = self._tensor(result.concat, values, raw) if result.concat else None
            blocks = math.ceil(math.ceil(pixels / PIXELS_EACH) * channels / threads)
            self._cuda.launch(
                epilogue_kernel,
                (min(blocks, self._cuda.max_blocks),),
                threads,
                *self._pointer_and_pitch(raw, result.first_channel),
                DeviceArray(result.bias.data_ptr(), (channels,), np.dtype(np.float32)),
                *(int(result.activation.kind == "silu"), float(result.activation.slope)),
                *self._pointer_and_pitch(alone, 0),
                *self._pointer_and_pitch(joined, result.concat_channel),
                *(pixels, channels),
            )

    def _join(self, node: Node, values: dict[str, Tensor], like: Tensor) -> None:
        """Copy in the parts that no epilogue has written."""
        joined, start = self._tensor(node.name, values, like), 0
        for name in node.inputs:
            stop = start + self._shapes[name].channels
            if (node.name, start) not in self._in_place:
                joined[:, start:stop] = values[name]
            start = stop

    def _tensor(self, name: str, values: dict[str, Tensor], like: Tensor) -> Tensor:
        if name not in values:
            channels, height, width = self._shapes[name]
            values[name] = like.new_empty(len(like), height, width, channels).permute(0, 3, 1, 2)
        return values[name]

    def _pointer_and_pitch(self, tensor: Tensor | None, channel: int) -> tuple[DeviceArray, int]:
        if tensor is None:
            return DeviceArray(0, (0,), self._array_dtype), 0
        address = tensor.data_ptr() + channel * tensor.element_size()
        return DeviceArray(address, (tensor.numel() - channel,), self._array_dtype), tensor.shape[1]
