"""Recognise another tool's ONNX file, and give it one of our layouts and a manifest."""

import logging
from graphlib import CycleError
from pathlib import Path

import onnx
from msgspec.structs import replace
from onnx import TensorProto, ValueInfoProto

from yoloship.artefact.foreign_onnx import edits
from yoloship.artefact.foreign_onnx.anatomy import Anatomy, is_nms
from yoloship.artefact.foreign_onnx.metadata import Metadata
from yoloship.artefact.foreign_onnx.probe import Tail, UnrecognisedError, read_raw_maps, read_table
from yoloship.artefact.manifest import BatchRange, Canvas, Level, Manifest, Precision
from yoloship.artefact.onnx_file import describe, opset_of
from yoloship.artefact.onnx_graph import dimensions, hoist_constants
from yoloship.artefact.options import (
    ModelOptions,
    default_canvas,
    log_default_canvas,
    numbered_names,
    read_anchors,
    renamed,
)
from yoloship.errors import ModelError

ANCHORED, ANCHOR_FREE = "yolov7/onnx", "anchor-free/onnx"
DYNAMIC_BATCH = BatchRange(1, 1, 32)
MASK_PROTOTYPES = 32  # channels of a segmentation model's second output
MIN_OPSET = 10  # from which Slice takes its bounds as inputs
_PRECISIONS: dict[int, Precision] = {TensorProto.FLOAT: "fp32", TensorProto.FLOAT16: "fp16"}
_ADVICE = (
    "Give its weights instead, or a detector exported by YOLOv7, Ultralytics or DeepStream-Yolo."
)

log = logging.getLogger(__name__)


def adopt(proto: onnx.ModelProto, path: Path, options: ModelOptions) -> Manifest:
    """Edit the file to end in raw maps or a decoded table, with a fixed size and a manifest."""
    if options.cfg is not None:
        raise ModelError(f"{path}: it holds its own layers, so --cfg does not apply.")
    _check_undamaged(proto.graph, path)
    images, metadata = _keep_image_input(proto, path), Metadata(proto, path)
    hoist_constants(proto.graph)
    try:
        edits.sort_nodes(proto.graph)
    except CycleError:
        raise ModelError(f"{path}: damaged: its graph has a cycle.") from None
    proto.ir_version = max(proto.ir_version, 4)  # before that, weights had to be inputs too
    original = _endings(proto)
    try:
        manifest = _Adoption(proto, path, options, images, metadata).manifest()
    except UnrecognisedError as error:
        raise ModelError(f"{path}: not recognised: {error}. {_ADVICE}") from None
    describes_a_plan = options.manifest is not None and Path(options.manifest) == path
    if describes_a_plan and not _endings(proto) <= original:
        raise ModelError(
            f"{path}: yoloship changes its outputs as it opens it, so it cannot describe a plan "
            "that another tool built from it. Export it with yoloship, and build from that file."
        )
    if options.names is None:
        if (names := metadata.names(len(manifest.names))) is None:
            log.info("%s has no class names: they are numbered. Give them with --names.", path)
        manifest = replace(manifest, names=names or manifest.names)
    manifest = renamed(manifest, options.names)
    describe(proto, manifest)
    return manifest


class _Adoption:
    def __init__(
        self,
        proto: onnx.ModelProto,
        path: Path,
        options: ModelOptions,
        images: ValueInfoProto,
        metadata: Metadata,
    ) -> None:
        self._proto, self._path, self._options = proto, path, options
        self._images, self._metadata = images, metadata
        batch = dimensions(images)[0]
        self._batch = BatchRange(batch, batch, batch) if batch else DYNAMIC_BATCH
        # Some FP16 files take and give FP32.
        kernels = (tensor for tensor in proto.graph.initializer if len(tensor.dims) == 4)
        types = {images.type.tensor_type.elem_type, *(tensor.data_type for tensor in kernels)}
        self._half = TensorProto.FLOAT16 in types

    def manifest(self) -> Manifest:
        shapes = {value.name: dimensions(value) for value in self._proto.graph.output}
        maps = [name for name, shape in shapes.items() if len(shape) == 5]
        tables = [name for name, shape in shapes.items() if len(shape) < 4]
        if self._metadata.task != "detect":
            raise ModelError(
                f"{self._path}: its task is '{self._metadata.task:.40}'. Only detectors open."
            )
        if len(shapes) > 1 and any(
            len(shape) == 4 and shape[1] == MASK_PROTOTYPES for shape in shapes.values()
        ):
            raise ModelError(
                f"{self._path}: a segmentation model (it outputs masks), which is not supported."
            )
        if Anatomy(self._proto).rescales_its_input():
            raise UnrecognisedError("it rescales its input, so it may not take RGB from 0 to 1")
        if not (tables or maps):
            raise UnrecognisedError(
                "it outputs raw heads of four axes, and does not say by which rule to decode them"
            )
        return self._from_table(tables) if tables else self._from_raw_maps(maps)

    def _from_table(self, outputs: list[str]) -> Manifest:
        proto, view = self._proto, Anatomy(self._proto)
        if self._options.anchors is not None:
            raise ModelError(
                f"{self._path}: it decodes its own boxes, so --anchors does not apply."
            )
        selectors = view.selectors(outputs)
        suppresses = any(map(is_nms, selectors))
        ranks = any(node.op_type == "TopK" for node in selectors)
        if not selectors and len(outputs) == 1:
            edits.end_at(proto, outputs)
        elif table := view.before_selection(outputs):
            edits.end_in_float(proto, [table], self._half)
        else:
            raise UnrecognisedError("its outputs do not follow from one table of boxes and scores")
        edits.unmask_expectations(proto)
        canvas = self._fix_size()
        form = read_table(Tail(proto, self._path))
        if form.fields_first or form.corners or not form.objectness:
            if (opset := opset_of(proto)) < MIN_OPSET:
                raise UnrecognisedError(f"its opset is {opset}, not {MIN_OPSET} or later")
            edits.end_in_float(proto, [proto.graph.output[0].name], self._half)
            edits.rewrite_table(proto, form)
        declared = self._metadata.end2end
        nms_free = not (form.objectness or suppresses) and (ranks if declared is None else declared)
        manifest = self._described(canvas, form.classes, form.objectness)
        manifest = replace(manifest, layout="decoded", foreign_rows=form.boxes)
        return replace(manifest, nms_free=True, eval_iou=1.0) if nms_free else manifest

    def _from_raw_maps(self, outputs: list[str]) -> Manifest:
        edits.end_at(self._proto, outputs)
        canvas = self._fix_size()
        heads, classes = read_raw_maps(Tail(self._proto, self._path))
        counts = [count for _, count in heads]
        if self._options.anchors is None:
            raise ModelError(
                f"{self._path}: it outputs raw heads, and does not hold their {sum(counts)} "
                "anchors. Give those that it was trained with in a file, with --anchors."
            )
        anchors = read_anchors(self._options.anchors, counts)
        levels = (Level(head.stride, own) for (head, _), own in zip(heads, anchors, strict=True))
        edits.end_in_float(self._proto, [head.name for head, _ in heads], self._half)
        return replace(self._described(canvas, classes, anchored=True), levels=tuple(levels))

    def _described(self, canvas: Canvas, classes: int, anchored: bool) -> Manifest:
        return Manifest(
            architecture=ANCHORED if anchored else ANCHOR_FREE,
            names=numbered_names(classes),
            levels=(),
            canvas=canvas,
            score_rule="objectness" if anchored and classes == 1 else "product",
            precision="fp16" if self._half else "fp32",
            batch=self._batch,
        )

    def _fix_size(self) -> Canvas:
        _, _, height, width = dimensions(self._images)
        if self._options.size is not None:
            canvas = Canvas.parse(self._options.size)
        elif width and height:
            canvas = Canvas(width, height)
        else:
            canvas = self._metadata.canvas() or self._guessed_canvas(width, height)
        if (fixed := Canvas(width or canvas.width, height or canvas.height)) != canvas:
            raise ModelError(f"{self._path}: exported for size {fixed} only, not {canvas}.")
        axes = self._images.type.tensor_type.shape.dim
        for axis, size in zip(axes, (self._batch.min, 3, canvas.height, canvas.width), strict=True):
            axis.dim_value = size
        return canvas

    def _guessed_canvas(self, width: int, height: int) -> Canvas:
        heads = Anatomy(self._proto).heads(value.name for value in self._proto.graph.output)
        # Six heads or more are those of an anchor-free model, which has two a level.
        default = default_canvas(len(heads) // 2 if len(heads) >= 6 else len(heads))
        canvas = Canvas(width or default.width, height or default.height)
        log_default_canvas(self._path, canvas)
        return canvas


def _endings(proto: onnx.ModelProto) -> set[bytes]:
    """The nodes that write the outputs."""
    outputs = {value.name for value in proto.graph.output}
    return {node.SerializeToString() for node in proto.graph.node if outputs & {*node.output}}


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
    if len(graph.input) > 1:
        del graph.input[:]
        graph.input.extend(inputs)
    return graph.input[0]
