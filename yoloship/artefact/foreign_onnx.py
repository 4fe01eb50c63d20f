"""Give a manifest to an ONNX file that upstream YOLOv7 exported with its decode (`--grid`)."""

import logging
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, ValueInfoProto

from yoloship.artefact.manifest import BOX_FIELDS, BatchRange, Canvas, Manifest, Precision
from yoloship.artefact.onnx_file import describe
from yoloship.artefact.onnx_graph import OnnxView, dimensions
from yoloship.artefact.options import (
    ModelOptions,
    default_canvas,
    log_default_canvas,
    numbered_names,
    renamed,
)
from yoloship.errors import ModelError

DYNAMIC_BATCH = BatchRange(1, 1, 32)
MASK_PROTOTYPES = 32  # channels of a segmentation model's second output
_PRECISIONS: dict[int, Precision] = {TensorProto.FLOAT: "fp32", TensorProto.FLOAT16: "fp16"}
_ADVICE = "Give the .pt file instead, or an ONNX file exported with --grid and no NMS."
_ANCHOR_FREE = "its output is YOLOv8-style, [batch, 4 + classes, boxes], which is not supported."

log = logging.getLogger(__name__)


def adopt(proto: onnx.ModelProto, path: Path, options: ModelOptions) -> Manifest:
    """Edit the file to have its decoded output alone, a fixed height and width, and a manifest."""
    for option in ("cfg", "anchors"):
        if getattr(options, option) is not None:
            raise ModelError(f"{path}: it decodes its own boxes, so --{option} does not apply.")
    _check_undamaged(proto.graph, path)
    images = _keep_image_input(proto, path)
    output = _keep_decoded_output(proto.graph, path)
    heads, raw = _head_convolutions(OnnxView(proto), output.name)

    batch, _, height, width = dimensions(images)
    canvas = _canvas(path, options, width, height, len(heads))
    _, rows, fields = dimensions(output) or (0, 0, 0)
    if not (height and width and rows and fields):
        rows, fields = _measure_output(proto, path, batch or 1, canvas)
    cells = sum((canvas.width // stride) * (canvas.height // stride) for stride in (8, 16, 32))
    if rows < fields and (raw or fields == cells):
        raise ModelError(f"{path}: {_ANCHOR_FREE}")
    if raw or not heads or fields <= BOX_FIELDS:
        raise ModelError(
            f"{path}: its output is not decoded boxes and probabilities alone. It is a pose, "
            f"segmentation or anchor-free model, or holds raw heads. {_ADVICE}"
        )

    classes = fields - BOX_FIELDS
    manifest = Manifest(
        architecture="yolov7/onnx",
        names=numbered_names(classes),
        levels=(),
        canvas=canvas,
        foreign_rows=rows,
        score_rule="objectness" if classes == 1 else "product",
        precision=_PRECISIONS[images.type.tensor_type.elem_type],
        layout="decoded",
        batch=BatchRange(batch, batch, batch) if batch else DYNAMIC_BATCH,
    )
    if options.names is None:
        log.info("%s has no class names: they are numbered. Give them with --names.", path)
    manifest = renamed(manifest, options.names)
    describe(proto, manifest)
    return manifest


def _check_undamaged(graph: onnx.GraphProto, path: Path) -> None:
    """protobuf accepts any number as a type, and hands over a name that is not text as bytes."""
    values = [*graph.input, *graph.output]
    names = [value.name for value in values]
    names += [axis.dim_param for value in values for axis in value.type.tensor_type.shape.dim]
    names += [name for n in graph.node for name in (n.name, n.op_type, *n.input, *n.output)]
    types = {value.type.tensor_type.elem_type for value in values}
    types |= {tensor.data_type for tensor in graph.initializer}
    if not all(isinstance(name, str) for name in names) or types - {*TensorProto.DataType.values()}:
        raise ModelError(f"{path}: damaged: its graph has an unreadable name or type.")


def _keep_image_input(proto: onnx.ModelProto, path: Path) -> ValueInfoProto:
    graph = proto.graph
    constants = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in constants]
    shape = dimensions(inputs[0]) if len(inputs) == 1 else []
    if len(shape) != 4 or shape[1] != 3 or inputs[0].type.tensor_type.elem_type not in _PRECISIONS:
        found = ", ".join(onnx.helper.printable_value_info(value) for value in inputs[:4])
        raise ModelError(
            f"{path}: it must take one float image [batch, 3, height, width], not {found}."
        )
    if len(graph.input) > 1:  # before IR version 4, weights had to be inputs too
        del graph.input[:]
        graph.input.extend(inputs)
        proto.ir_version = max(proto.ir_version, 4)
    return graph.input[0]


def _keep_decoded_output(graph: onnx.GraphProto, path: Path) -> ValueInfoProto:
    for node in graph.node:
        if node.op_type in ("NonMaxSuppression", "TopK") or "NMS" in node.op_type:
            raise ModelError(
                f"{path}: an end2end graph, with its own NMS ({node.op_type}) and frozen "
                f"thresholds, which is not supported. {_ADVICE}"
            )
    shapes = [dimensions(value) for value in graph.output]
    tables = [v for v, shape in zip(graph.output, shapes, strict=True) if len(shape) in (0, 3)]
    if tables and any(len(shape) == 4 and shape[1] == MASK_PROTOTYPES for shape in shapes):
        raise ModelError(
            f"{path}: a segmentation model (it outputs masks), which is not supported."
        )
    if all(len(shape) in (4, 5) for shape in shapes):
        raise ModelError(
            f"{path}: it outputs raw heads, and does not hold their anchors. {_ADVICE}"
        )
    if len(tables) != 1 or tables[0].type.tensor_type.elem_type not in _PRECISIONS:
        found = ", ".join(onnx.helper.printable_value_info(value) for value in graph.output[:8])
        raise ModelError(
            f"{path}: it needs one float output [batch, boxes, 5 + classes], not {found}. {_ADVICE}"
        )
    del graph.output[:]
    graph.output.extend(tables)
    return graph.output[0]


def _head_convolutions(view: OnnxView, output: str) -> tuple[set[str], bool]:
    """The last convolutions behind an output, and whether any of their logits reach it undecoded.

    Shapes alone cannot tell key points or mask coefficients from classes; but only those, of all
    that a head gives, pass no sigmoid.
    """
    pending, seen = [(output, False)], set()
    heads, raw = set(), False
    while pending:
        name, activated = state = pending.pop()
        if state in seen or (node := view.producer.get(name)) is None or node.op_type == "Shape":
            continue
        seen.add(state)
        if node.op_type in ("Conv", "QLinearConv", "ConvInteger"):
            heads.add(name)
            raw |= not activated
        else:
            activated |= node.op_type in ("Sigmoid", "Exp")
            pending += [(source, activated) for source in node.input]
    return heads, raw


def _canvas(path: Path, options: ModelOptions, width: int, height: int, levels: int) -> Canvas:
    if options.size is None:
        default = default_canvas(levels)
        canvas = Canvas(width or default.width, height or default.height)
        if not (width and height):
            log_default_canvas(path, canvas)
        return canvas
    canvas = Canvas.parse(options.size)
    if (fixed := Canvas(width or canvas.width, height or canvas.height)) != canvas:
        raise ModelError(f"{path}: exported for size {fixed} only, not {canvas}.")
    return canvas


def _measure_output(proto: onnx.ModelProto, path: Path, batch: int, canvas: Canvas) -> list[int]:
    """Run the file once: upstream's dynamic files hold a grid that fits one size only."""
    from yoloship.artefact.onnx_session import onnxruntime, open_session

    images, output = proto.graph.input[0], proto.graph.output[0]
    output.type.tensor_type.ClearField("shape")  # upstream declares axes that it does not have
    del proto.graph.value_info[:]
    session = open_session(proto, path)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(images.type.tensor_type.elem_type)
    feed = {images.name: np.zeros((batch, 3, canvas.height, canvas.width), dtype)}
    quiet = onnxruntime.RunOptions()
    quiet.log_severity_level = 4
    try:
        (result,) = session.run(None, feed, quiet)
    except Exception as error:  # ONNX Runtime's errors share no narrower base class
        raise ModelError(
            f"{path}: it does not run at size {canvas}. Give the size that it was exported "
            "for with --size."
        ) from error
    if result.ndim != 3:
        raise ModelError(f"{path}: its output has shape {list(result.shape)}. {_ADVICE}")
    return list(result.shape[1:])
