"""Turn an ONNX file of raw maps into the `decoded` layout."""

import numpy as np
import onnx
from onnx import TensorProto, helper

from yoloship.artefact.manifest import Level, Manifest
from yoloship.artefact.onnx_graph import OnnxBuilder
from yoloship.runtime import formulas

OUTPUT = "output"


def append_decode(proto: onnx.ModelProto, manifest: Manifest) -> None:
    """Replace the outputs of `proto` with one, (batch, boxes, 5 + classes)."""
    out = OnnxBuilder(proto.graph)
    tables = [
        _decode_level(out, raw.name, level, manifest)
        for raw, level in zip(proto.graph.output, manifest.levels, strict=True)
    ]
    out.node("Concat", OUTPUT, *tables, axis=1)
    del proto.graph.output[:]
    proto.graph.output.append(helper.make_tensor_value_info(OUTPUT, TensorProto.FLOAT, None))


def _decode_level(out: OnnxBuilder, raw: str, level: Level, manifest: Manifest) -> str:
    def step(label: str, op_type: str, *inputs: str, **attributes: object) -> str:
        return out.node(op_type, f"{raw}/{label}", *inputs, **attributes)

    def fields(label: str, source: str, start: int, stop: int) -> str:
        return out.slice(f"{raw}/{label}", source, 3, start, stop)

    rows, columns = manifest.grid(level)
    # In a Reshape, 0 keeps the batch axis as it comes.
    split = out.integers(0, len(level.anchors), manifest.fields, rows * columns)
    logits = step("logits", "Transpose", step("split", "Reshape", raw, split), perm=[0, 1, 3, 2])
    activated = step("activated", "Sigmoid", logits)  # (batch, anchor, cell, field)

    # The centre is linear in the sigmoid, so the shared formula gives both of its terms.
    cells = np.mgrid[:rows, :columns][::-1].reshape(2, -1).T
    origins = formulas.box_centre(0, cells, level.stride, level.scale_xy)
    slope = out.floats(level.scale_xy * level.stride)
    offsets = step("offsets", "Mul", fields("xy", activated, 0, 2), slope)
    centres = step("centres", "Add", offsets, out.floats(origins[None, None]))

    anchors = np.array(level.anchors)[None, :, None]
    if level.size_rule == "squared":
        sides = fields("wh", activated, 2, 4)
        growth, anchors = step("growth", "Mul", sides, sides), formulas.squared_size(1, anchors)
    else:
        bound = out.floats(formulas.MAX_EXPONENT)
        growth = step("growth", "Exp", step("bounded", "Min", fields("wh", logits, 2, 4), bound))
    sizes = step("sizes", "Mul", growth, out.floats(anchors))

    scores = fields("scores", activated, 4, manifest.fields)
    table = step("table", "Concat", centres, sizes, scores, axis=3)
    flat = out.integers(0, len(level.anchors) * rows * columns, manifest.fields)
    return step("rows", "Reshape", table, flat)
