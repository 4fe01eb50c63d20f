"""The one form that every model takes: a typed graph, its weights and a manifest. No torch."""

import hashlib
from dataclasses import dataclass, replace
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from yoloship.artefact.manifest import Canvas, Manifest
from yoloship.errors import ModelError
from yoloship.model import ops

INPUT = "images"
Weights = dict[str, NDArray[np.float32]]


class Node(Struct, frozen=True):
    """An operator. Its name also names its result."""

    name: str
    op: ops.Op
    inputs: tuple[str, ...]


class Graph(Struct, frozen=True):
    nodes: tuple[Node, ...]  # each after its inputs
    outputs: tuple[str, ...]  # raw head maps, finest first
    aux_outputs: tuple[str, ...] = ()  # maps of the same shapes that only the loss reads


class Shape(NamedTuple):
    channels: int
    height: int
    width: int


@dataclass(frozen=True, eq=False)
class Model:
    """Passes return a new model and share the arrays, so never edit one in place."""

    graph: Graph
    weights: Weights
    manifest: Manifest
    darknet: "DarknetSource | None" = None

    def with_manifest(self, **changes: object) -> "Model":
        return replace(self, manifest=msgspec.structs.replace(self.manifest, **changes))

    def sha256(self) -> str:
        """A hash of the graph and the weights, whichever file they came from."""
        digest = hashlib.sha256(msgspec.json.encode(self.graph))
        for key in sorted(self.weights):
            digest.update(np.ascontiguousarray(self.weights[key]).data)
        return digest.hexdigest()


class DarknetSource(Struct, frozen=True):
    """What writing a Darknet model back needs besides its graph."""

    cfg: str  # the file's text
    header: bytes = b""  # of the .weights file: version and images seen


def output_shape(node: Node, inputs: list[Shape]) -> Shape:
    """Raises ModelError, naming the node, if the inputs do not suit it."""
    op, (channels, height, width) = node.op, inputs[0]

    def window(kernel: int, stride: int, padding: int, channels: int) -> Shape:
        rows, columns = ((side + padding - kernel) // stride + 1 for side in (height, width))
        if min(rows, columns) < 1:
            raise refuse("its window is larger than its input")
        return Shape(channels, rows, columns)

    def refuse(reason: str) -> ModelError:
        shapes = ", ".join("x".join(map(str, shape)) for shape in inputs)
        return ModelError(f"layer {node.name}: {reason} (channels x height x width: {shapes})")

    match op:
        case ops.Conv():
            if channels % op.groups or op.channels % op.groups:
                raise refuse(f"{op.groups} groups do not divide its input and output channels")
            return window(op.dilation * (op.kernel - 1) + 1, op.stride, 2 * op.padding, op.channels)
        case ops.MaxPool():
            return window(op.kernel, op.stride, op.pad_before + op.pad_after, channels)
        case ops.Add() if len(set(inputs)) > 1:
            raise refuse("it adds inputs of different shapes")
        case ops.GlobalAveragePool():
            return Shape(channels, 1, 1)
        case ops.ScaleChannels() if inputs[1:] != [Shape(channels, 1, 1)]:
            raise refuse("it needs one scale for each channel")
        case ops.Concat():
            if any(shape[1:] != (height, width) for shape in inputs):
                raise refuse("it joins inputs of different sizes")
            return Shape(sum(shape.channels for shape in inputs), height, width)
        case ops.Slice():
            if not op.start < op.stop <= channels:
                raise refuse(f"channels {op.start} to {op.stop} are out of range")
            return Shape(op.stop - op.start, height, width)
        case ops.Upsample():
            return Shape(channels, height * op.factor, width * op.factor)
        case ops.SpaceToDepth():
            return window(2, 2, 0, 4 * channels)
    return inputs[0]


def infer_shapes(graph: Graph, canvas: Canvas) -> dict[str, Shape]:
    shapes = {INPUT: Shape(3, canvas.height, canvas.width)}
    for node in graph.nodes:
        if node.name in shapes or not node.inputs or not shapes.keys() >= set(node.inputs):
            raise ModelError(f"layer {node.name}: its name is taken or an input is undefined")
        shapes[node.name] = output_shape(node, [shapes[name] for name in node.inputs])
    return shapes


def tensor_shapes(op: ops.Op, input_channels: int) -> dict[str, tuple[int, ...]]:
    """The tensors that an operator holds, by name."""
    match op:
        case ops.Conv():
            weight = (op.channels, input_channels // op.groups, op.kernel, op.kernel)
            return {"weight": weight, "bias": (op.channels,)} if op.bias else {"weight": weight}
        case ops.BatchNorm():
            names = ("weight", "bias", "running_mean", "running_var")
            return dict.fromkeys(names, (input_channels,))
        case ops.Shift() | ops.Scale():
            return {"implicit": (1, input_channels, 1, 1)}
    return {}


def weight_shapes(graph: Graph, canvas: Canvas) -> dict[str, tuple[int, ...]]:
    """Every key of the graph's weights, in node order."""
    shapes = infer_shapes(graph, canvas)
    return {
        f"{node.name}.{tensor}": shape
        for node in graph.nodes
        for tensor, shape in tensor_shapes(node.op, shapes[node.inputs[0]].channels).items()
    }


def check_model(model: Model) -> None:
    """Raise ModelError unless graph, weights and manifest agree. Callers add the file's name."""
    graph, manifest = model.graph, model.manifest
    for key, shape in weight_shapes(graph, manifest.canvas).items():
        if key not in model.weights:
            raise ModelError(f"tensor {key} is missing")
        if model.weights[key].shape != shape:
            raise ModelError(f"tensor {key} has shape {model.weights[key].shape}, not {shape}")
        if not np.isfinite(model.weights[key]).all():
            raise ModelError(f"tensor {key} holds NaN or infinite values")
    for node in graph.nodes:
        key = f"{node.name}.running_var"
        # Real files hold variances just under zero, which epsilon covers.
        if isinstance(node.op, ops.BatchNorm) and model.weights[key].min() < -node.op.eps / 10:
            raise ModelError(f"tensor {key} holds a negative variance")
    shapes = infer_shapes(graph, manifest.canvas)
    expected = [
        Shape(len(level.anchors) * manifest.fields, *manifest.grid(level))
        for level in manifest.levels
    ]
    for outputs in (graph.outputs, graph.aux_outputs or graph.outputs):
        if (found := [shapes.get(name) for name in outputs]) != expected:
            raise ModelError(f"its classes, anchors and strides need maps {expected}, not {found}")


def count_parameters(model: Model) -> int:
    """Learnable values: BN statistics are left out."""
    return sum(value.size for key, value in model.weights.items() if ".running_" not in key)


def multiply_adds(model: Model) -> dict[str, int]:
    """The multiply-adds of each convolution for one image."""
    shapes = infer_shapes(model.graph, model.manifest.canvas)
    return {
        name: model.weights[f"{name}.weight"].size * shapes[name].height * shapes[name].width
        for name in (node.name for node in model.graph.nodes if isinstance(node.op, ops.Conv))
    }
