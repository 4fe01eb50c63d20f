"""Make an ONNX file compute its heads only for the pixels whose objectness passes.

The heads' 1x1 convolutions take a tenth of a small INT8 network's time, and the threshold throws
nearly all of their results away. The file is changed in memory only.
"""

from itertools import pairwise

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from yoloship.artefact.manifest import Manifest
from yoloship.runtime.decode import OBJECTNESS, Floats, Survivors, finite

FLOOR = "sparse/floor"
_OUTPUTS = {"objectness": TensorProto.FLOAT, "pixels": TensorProto.INT64, "rows": TensorProto.FLOAT}
_PLAIN = {"group": 1, "strides": [1, 1], "pads": [0] * 4, "kernel_shape": [1, 1]}


def make_sparse(proto: onnx.ModelProto, manifest: Manifest) -> bool:
    """Rewrite the graph in place; False, and unchanged, unless each head is a float convolution.

    It then also takes FLOOR, and gives for each level: the objectness of all (image, pixel)s,
    (P, anchors); those of them in which any passes, (K,); and their rows, (K, anchors * fields).
    """
    graph = proto.graph
    producers = {node.output[0]: node for node in graph.node}
    constants = {tensor.name: tensor for tensor in graph.initializer}
    read = {name for node in graph.node for name in node.input}
    heads = [producers.get(output.name) for output in graph.output if output.name not in read]
    plain = [head for head in heads if head is not None and _is_plain(head, constants)]
    if manifest.layout != "heads" or len(plain) != len(graph.output):
        return False
    del graph.output[:]
    graph.input.append(helper.make_tensor_value_info(FLOOR, TensorProto.FLOAT, []))
    for head in plain:
        weight, bias = (numpy_helper.to_array(constants[name]) for name in head.input[1:])
        _append_head(graph, head, weight[:, :, 0, 0].T, bias, manifest.fields)
        graph.node.remove(head)
    return True


def read_survivors(
    outputs: list[np.ndarray], images: int, manifest: Manifest, floor: float
) -> list[Survivors]:
    """Each image's survivors, from the outputs of a graph that `make_sparse` rewrote."""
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


def read_maps(outputs: list[np.ndarray], images: int, manifest: Manifest) -> list[Floats]:
    """The whole maps, from a run whose floor let every pixel through."""
    return [
        rows.reshape(images, *shape[1:], shape[0]).transpose(0, 3, 1, 2)
        for rows, shape in zip(outputs[2::3], manifest.output_shapes, strict=True)
    ]


def _is_plain(node: onnx.NodeProto, constants: dict[str, TensorProto]) -> bool:
    given = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    floats = [constants.get(name, TensorProto()).data_type for name in node.input[1:]]
    return (
        node.op_type == "Conv"
        and floats == [TensorProto.FLOAT] * 2
        and all(given.get(name) == value for name, value in _PLAIN.items())
    )


def _append_head(
    graph: onnx.GraphProto, head: onnx.NodeProto, weight: Floats, bias: Floats, fields: int
) -> None:
    """`weight` is (input channels, anchors * fields)."""
    prefix = f"sparse/{head.output[0]}/"

    def node(op_type: str, name: str, *inputs: str | np.ndarray, **attributes: object) -> str:
        names = [x if isinstance(x, str) else f"{prefix}{name}/{n}" for n, x in enumerate(inputs)]
        for label, value in zip(names, inputs, strict=True):
            if not isinstance(value, str):
                graph.initializer.append(numpy_helper.from_array(value, label))
        graph.node.append(helper.make_node(op_type, names, [prefix + name], **attributes))  # type: ignore[arg-type]
        return prefix + name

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
    graph.output.extend(
        helper.make_tensor_value_info(prefix + name, kind, None) for name, kind in _OUTPUTS.items()
    )
