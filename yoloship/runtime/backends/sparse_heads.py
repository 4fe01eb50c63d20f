"""Make an ONNX file compute its heads only for the pixels whose objectness passes.

The heads' 1x1 convolutions take a tenth of a small INT8 network's time, and the threshold throws
nearly all of their results away. The file is changed in memory only.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from yoloship.artefact.manifest import Manifest
from yoloship.artefact.onnx_graph import OnnxBuilder, OnnxView, attribute
from yoloship.runtime.decode import OBJECTNESS, Floats, Survivors, finite
from yoloship.runtime.runner import CpuNetwork

FLOOR = "sparse/floor"
_OUTPUTS = {"objectness": TensorProto.FLOAT, "pixels": TensorProto.INT64, "rows": TensorProto.FLOAT}
_PLAIN = {"group": 1, "strides": [1, 1], "pads": [0] * 4, "kernel_shape": [1, 1]}


def make_sparse(proto: onnx.ModelProto, manifest: Manifest) -> bool:
    """Rewrite the graph in place; False, and unchanged, unless each head is a float convolution.

    It then also takes FLOOR, and gives for each level: the objectness of all (image, pixel)s,
    (P, anchors); those of them in which any passes, (K,); and their rows, (K, anchors * fields).
    """
    graph, view = proto.graph, OnnxView(proto)
    heads = [view.producer.get(end.name) for end in graph.output if not view.readers[end.name]]
    plain = [head for head in heads if head is not None and _is_plain(head, view)]
    if manifest.layout != "heads" or len(plain) != len(graph.output):
        return False
    del graph.output[:]
    graph.input.append(helper.make_tensor_value_info(FLOOR, TensorProto.FLOAT, []))
    for head in plain:
        weight, bias = map(view.array, head.input[1:])
        _append_head(OnnxBuilder(graph), head, weight[:, :, 0, 0].T, bias, manifest.fields)
        graph.node.remove(head)
    return True


class SparseNetwork(CpuNetwork):
    """A graph that `make_sparse` has rewritten. `evaluate` takes the batch and the floor."""

    def __init__(
        self, manifest: Manifest, backend: str, evaluate: Callable[..., list[Any]]
    ) -> None:
        self.manifest, self.backend, self._evaluate = manifest, backend, evaluate

    def run(self, batch: np.ndarray) -> list[Floats]:
        outputs = self._evaluate(batch, np.array(np.nan, np.float32))
        return [
            rows.reshape(len(batch), *shape[1:], shape[0]).transpose(0, 3, 1, 2)
            for rows, shape in zip(outputs[2::3], self.manifest.output_shapes, strict=True)
        ]

    def survivors(self, batch: np.ndarray, floor: float) -> list[Survivors]:
        outputs = self._evaluate(batch, np.array(floor, np.float32))
        return _read_survivors(outputs, len(batch), self.manifest, floor)


def _read_survivors(
    outputs: list[np.ndarray], images: int, manifest: Manifest, floor: float
) -> list[Survivors]:
    keys, rows, first, cells = [], [], 0, manifest.cells
    for objectness, pixels, values in zip(outputs[::3], outputs[1::3], outputs[2::3], strict=True):
        area, anchors = len(objectness) // images, objectness.shape[1]
        which, anchor = np.nonzero(finite(objectness, manifest)[pixels] > floor)
        image, place = np.divmod(pixels[which], area)
        keys.append(image * cells + anchor * area + place + first)
        rows.append(values.reshape(-1, anchors, manifest.fields)[which, anchor])
        first += anchors * area
    key = np.concatenate(keys)
    order = key.argsort()
    key, table = key[order], np.concatenate(rows)[order]
    bounds = key.searchsorted(np.arange(images + 1) * cells).tolist()
    return [
        Survivors(key[start:stop] % cells, table[start:stop]) for start, stop in pairwise(bounds)
    ]


def _is_plain(node: onnx.NodeProto, view: OnnxView) -> bool:
    floats = [view.constants.get(name, TensorProto()).data_type for name in node.input[1:]]
    return (
        node.op_type == "Conv"
        and floats == [TensorProto.FLOAT] * 2
        and all(attribute(node, name) == value for name, value in _PLAIN.items())
    )


def _append_head(
    out: OnnxBuilder, head: onnx.NodeProto, weight: Floats, bias: Floats, fields: int
) -> None:
    """`weight` is (input channels, anchors * fields)."""
    prefix = f"sparse/{head.output[0]}/"

    def node(op_type: str, name: str, *inputs: str | np.ndarray, **attributes: object) -> str:
        return out.node(op_type, prefix + name, *inputs, **attributes)

    by_pixel = node("Transpose", "by_pixel", head.input[0], perm=[0, 2, 3, 1])
    features = node("Reshape", "features", by_pixel, np.array([-1, len(weight)], np.int64))
    own = slice(OBJECTNESS, None, fields)
    objectness = node("Gemm", "objectness", features, weight[:, own], bias[own])
    # Asked this way round, NaN passes, and a floor of NaN lets every pixel through.
    passed = node("Not", "passed", node("LessOrEqual", "failed", objectness, FLOOR))
    votes = node("Cast", "votes", passed, to=TensorProto.FLOAT)
    count = node("Gemm", "count", votes, np.ones((len(bias[own]), 1), np.float32))
    pixels = node("Gather", "pixels", node("NonZero", "found", count), np.array(0, np.int64))
    node("Gemm", "rows", node("Gather", "chosen", features, pixels, axis=0), weight, bias)
    out.graph.output.extend(
        helper.make_tensor_value_info(prefix + name, kind, None) for name, kind in _OUTPUTS.items()
    )
