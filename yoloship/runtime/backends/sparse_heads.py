"""Make an ONNX file compute its heads only for the pixels whose objectness passes.

The heads' 1x1 convolutions take a tenth of a small INT8 network's time, and the threshold throws
nearly all of their results away. The file is changed in memory only.
"""

from itertools import pairwise

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper

from yoloship.artefact.manifest import Manifest
from yoloship.artefact.onnx_graph import OnnxBuilder, OnnxView, attribute, replace_nodes
from yoloship.runtime.decode import OBJECTNESS, Floats, Survivors, finite

FLOOR = "sparse/floor"
_OUTPUTS = {"keys": TensorProto.INT32, "objectness": TensorProto.FLOAT, "rows": TensorProto.FLOAT}
_PLAIN = {"group": 1, "strides": [1, 1], "pads": [0] * 4, "kernel_shape": [1, 1]}
_FAR_BELOW = np.array(-1e30, np.float32)  # in bf16 too; minus infinity lies under it


def make_sparse(proto: onnx.ModelProto, manifest: Manifest) -> bool:
    """Rewrite the graph in place; False, and unchanged, unless each head is a float convolution.

    It then takes the smallest batch, and FLOOR. For every anchor of each pixel in which any anchor
    passes, it gives a key (image * cells + cell), the objectness, and a row of all the fields.
    """
    graph, view = proto.graph, OnnxView(proto)
    heads = [view.producer.get(end.name) for end in graph.output if not view.readers[end.name]]
    plain = [head for head in heads if head is not None and _is_plain(head, view)]
    if manifest.layout != "heads" or len(plain) != len(graph.output):
        return False
    out, levels = OnnxBuilder(graph), []
    for head, keys in zip(plain, _keys(manifest), strict=True):
        features, weight, bias = _linear_ending(head, view)
        levels.append(_append_head(out, f"sparse/{head.output[0]}/", features, weight, bias, keys))
    del graph.output[:]
    for (name, kind), parts in zip(_OUTPUTS.items(), zip(*levels, strict=True), strict=True):
        joined = out.node("Concat", f"sparse/{name}", *parts, axis=0)
        graph.output.append(helper.make_tensor_value_info(joined, kind, None))
    graph.input.append(helper.make_tensor_value_info(FLOOR, TensorProto.FLOAT, []))
    replace_nodes(graph, OnnxView(proto).upstream(end.name for end in graph.output))
    return True


def read_survivors(outputs: list[np.ndarray], manifest: Manifest, floor: float) -> list[Survivors]:
    """Each image's, from the outputs of a graph that `make_sparse` rewrote."""
    keys, objectness, rows = outputs
    (passed,) = (finite(objectness, manifest) > floor).nonzero()
    order = passed[keys[passed].argsort()]
    keys, rows = keys[order], rows[order]
    if manifest.batch.min == 1:
        return [Survivors(keys, rows)]
    bounds = keys.searchsorted(np.arange(manifest.batch.min + 1) * manifest.cells).tolist()
    return [Survivors(keys[a:b] % manifest.cells, rows[a:b]) for a, b in pairwise(bounds)]


def read_maps(outputs: list[np.ndarray], manifest: Manifest) -> list[Floats]:
    """The whole maps, from a run whose floor was NaN. Parity sees all three outputs in them."""
    keys, objectness, rows = outputs
    table = np.full((manifest.batch.min * manifest.cells, manifest.fields), np.nan, np.float32)
    table[keys], table[keys, OBJECTNESS] = rows, objectness
    return [
        table[level].reshape(manifest.batch.min, *shape[1:], shape[0]).transpose(0, 3, 1, 2)
        for level, shape in zip(_keys(manifest), manifest.output_shapes, strict=True)
    ]


def _keys(manifest: Manifest) -> list[np.ndarray]:
    """For each level, (images * pixels, anchors)."""
    images = manifest.batch.min
    keys = np.arange(images * manifest.cells, dtype=np.int32).reshape(images, -1)
    levels = []
    for level in manifest.levels:
        anchors, (rows, columns) = len(level.anchors), manifest.grid(level)
        own, keys = np.split(keys, [anchors * rows * columns], axis=1)
        levels.append(own.reshape(images, anchors, -1).transpose(0, 2, 1).reshape(-1, anchors))
    return levels


def _is_plain(node: NodeProto, view: OnnxView) -> bool:
    floats = [view.constants.get(name, TensorProto()).data_type for name in node.input[1:]]
    return (
        node.op_type == "Conv"
        and floats == [TensorProto.FLOAT] * 2
        and all(attribute(node, name) == value for name, value in _PLAIN.items())
    )


def _linear_ending(head: NodeProto, view: OnnxView) -> tuple[str, Floats, Floats]:
    """The head as one product with any linear 1x1s before it: input, (inputs, outputs), bias."""
    weight, bias = view.array(head.input[1])[:, :, 0, 0].T, view.array(head.input[2])
    before = view.producer.get(source := head.input[0])
    if before is None or not _is_plain(before, view) or len(view.readers[source]) > 1:
        return source, weight, bias
    source, first, shift = _linear_ending(before, view)
    return source, np.einsum("ij,jk", first, weight), np.einsum("j,jk", shift, weight) + bias


def _append_head(
    out: OnnxBuilder, prefix: str, source: str, weight: Floats, bias: Floats, keys: np.ndarray
) -> tuple[str, str, str]:
    def node(op_type: str, name: str, *inputs: str | np.ndarray, **attributes: object) -> str:
        return out.node(op_type, prefix + name, *inputs, **attributes)

    def reshaped(value: str, *shape: int) -> str:
        return out.node("Reshape", f"{value}/reshaped", value, np.array(shape, np.int64))

    anchors = keys.shape[1]
    own = slice(OBJECTNESS, None, fields := len(bias) // anchors)
    features = reshaped(node("Transpose", "by_pixel", source, perm=[0, 2, 3, 1]), -1, len(weight))
    objectness = node("Gemm", "objectness", features, weight[:, own], bias[own])
    # Asked this way round, what is not finite passes, and a floor of NaN lets every pixel through.
    low = (
        node("LessOrEqual", "low", objectness, FLOOR),
        node("Less", "finite", _FAR_BELOW, objectness),
    )
    votes = node(
        "Cast", "votes", node("Not", "passed", node("And", "failed", *low)), to=TensorProto.FLOAT
    )
    count = node("Gemm", "count", votes, np.ones((anchors, 1), np.float32))
    pixels = node("Gather", "pixels", node("NonZero", "found", count), np.array(0, np.int64))
    rows = node("Gemm", "rows", node("Gather", "features", features, pixels), weight, bias)
    return (
        reshaped(node("Gather", "keys", keys, pixels), -1),
        reshaped(node("Gather", "decisive", objectness, pixels), -1),
        reshaped(rows, -1, fields),
    )
