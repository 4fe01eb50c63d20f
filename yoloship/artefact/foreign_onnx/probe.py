"""Run what follows a graph's heads on logits that we choose, and so learn what its outputs mean.

Shapes cannot tell key points from classes, corners from sizes, or fractions from pixels, and a
picture proves nothing if the network sees no object in it. The weights play no part here.
"""

from collections.abc import Callable, Iterator
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper

from yoloship.artefact.foreign_onnx.anatomy import Anatomy
from yoloship.artefact.manifest import BOX_FIELDS, Canvas
from yoloship.artefact.onnx_file import restore_float
from yoloship.artefact.onnx_graph import OnnxView, dimensions
from yoloship.errors import ModelError

BOX_SIDES = 4
SCORE_TOLERANCE = 0.01  # a quantised file rounds its logits
CELL_TOLERANCE = 0.2  # of a stride: an FP16 file rounds its grid

Arrays = dict[str, np.ndarray]


class Head(NamedTuple):
    name: str
    channels: int
    rows: int
    columns: int
    stride: int


class TableForm(NamedTuple):
    """How a table of decoded boxes is laid out."""

    boxes: int
    classes: int
    objectness: bool
    fields_first: bool  # [batch, fields, boxes]
    corners: bool  # x1, y1, x2, y2, in place of centre and size


class UnrecognisedError(Exception):
    """Says what an output is not."""


class Tail:
    """The nodes from the heads to the outputs, of a graph whose input has a fixed size."""

    def __init__(self, proto: onnx.ModelProto, path: Path) -> None:
        self._view, self._path = (view := Anatomy(proto)), path
        batch, _, height, width = dimensions(proto.graph.input[0])
        self._batch, self._canvas = batch, Canvas(width, height)
        self._blank = {view.input: np.zeros((batch, 3, height, width), np.float32)}
        outputs = [value.name for value in proto.graph.output]
        if not (names := view.heads(outputs)):
            raise UnrecognisedError("no convolution computes its output")
        self.heads = list(map(self._head, names, self._shapes(names)))
        self._run = self._compile(names, outputs)

    def run(self, logits: Arrays) -> list[np.ndarray]:
        """For one image. Heads that are not given are 0."""
        feed = {
            name: np.broadcast_to(logits.get(name, 0), (self._batch, *shape)).astype(np.float32)
            for name, *shape, _ in self.heads
        }
        results = self._run(self._blank | feed)
        if any(result.shape[:1] != (self._batch,) for result in results):
            raise UnrecognisedError("its output has no batch axis")
        return [result[0] for result in results]

    def _head(self, name: str, shape: tuple[int, ...]) -> Head:
        stride = self._canvas.width // shape[2] if len(shape) == 3 and all(shape) else 0
        if not stride or f"{shape[2] * stride}x{shape[1] * stride}" != str(self._canvas):
            raise UnrecognisedError(f"its last maps are no grid over size {self._canvas}")
        return Head(name, shape[0], shape[1], shape[2], stride)

    def _shapes(self, names: list[str]) -> list[tuple[int, ...]]:
        try:
            shapes = [self._view.shape(name) for name in names]
        except (onnx.shape_inference.InferenceError, ValueError) as error:
            raise ModelError(f"{self._path}: damaged: {str(error)[:200]}") from error
        if all(shape and all(shape) for shape in shapes):
            return shapes
        return [result.shape[1:] for result in self._compile([], names)(self._blank)]

    def _compile(self, given: list[str], wanted: list[str]) -> Callable[[Arrays], list[np.ndarray]]:
        view = self._view
        inputs, outputs = (
            [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names]
            for names in ([view.input, *given], wanted)
        )
        rest = [node for node in view.graph.node if set(given).isdisjoint(node.output)]
        loose = onnx.ModelProto(graph=onnx.GraphProto(node=rest, input=inputs))
        nodes = OnnxView(loose).upstream(wanted)
        read = {name for node in nodes for name in node.input}
        tensors = [tensor for tensor in view.graph.initializer if tensor.name in read]
        part = onnx.ModelProto(
            graph=helper.make_graph(nodes, "part", inputs, outputs, tensors),
            opset_import=view.proto.opset_import,
            ir_version=view.proto.ir_version,
        )
        evaluate = _evaluator(part, self._path)

        def run(feed: Arrays) -> list[np.ndarray]:
            try:
                return evaluate(feed)
            except Exception as error:  # neither evaluator's errors share a narrower base class
                raise ModelError(
                    f"{self._path}: it does not run at size {self._canvas}. Give the size that it "
                    "was exported for with --size."
                ) from error

        return run


def _evaluator(proto: onnx.ModelProto, path: Path) -> Callable[[Arrays], list[np.ndarray]]:
    try:
        restore_float(proto)
        if not find_spec("onnxruntime"):  # `inspect` and engines need none
            from onnx.reference import ReferenceEvaluator

            reference: Any = ReferenceEvaluator(proto)
            return lambda feed: list(reference.run(None, feed))
    except (ValueError, LookupError, RuntimeError, TypeError) as error:
        raise ModelError(f"{path}: damaged: {str(error)[:200]}") from error
    from yoloship.artefact.onnx_session import onnxruntime, open_session

    session, quiet = open_session(proto, path, literal=True, threads=1), onnxruntime.RunOptions()
    quiet.log_severity_level = 4
    return lambda feed: session.run(None, feed, quiet)


def read_raw_maps(tail: Tail) -> tuple[list[tuple[Head, int]], int]:
    """Each head with its count of anchors, finest first, and the count of classes."""
    logits = {head.name: _noise(head) for head in tail.heads}
    maps = tail.run(logits)
    fields = maps[0].shape[-1]
    heads = sorted(tail.heads, key=lambda head: head.stride)
    if len({head.stride for head in heads}) != len(maps) or len(heads) != len(maps):
        raise UnrecognisedError("it has not one raw map for each stride")
    for head, found in zip(heads, sorted(maps, key=lambda raw: -raw.shape[-2]), strict=True):
        fits = fields > BOX_FIELDS and found.shape[1:] == (head.rows, head.columns, fields)
        if not (fits and _near(found.reshape(-1, fields), _by_box(logits[head.name], fields))):
            raise UnrecognisedError("its maps are not logits [anchors, rows, columns, 5 + classes]")
    return [(head, head.channels // fields) for head in heads], fields - BOX_FIELDS


def read_table(tail: Tail) -> TableForm:
    (blank,) = tail.run({})
    if blank.ndim != 2:
        raise UnrecognisedError("its output is not a table of boxes")
    for fields_first in (False, True):
        boxes, fields = blank.shape[::-1] if fields_first else blank.shape
        for levels, logits, objectness in _readings(tail.heads, boxes, fields):
            (table,) = tail.run(logits)
            table = table.T if fields_first else table
            columns = fields if objectness else fields - BOX_SIDES
            scores = fields - BOX_SIDES
            parts = [_by_box(logits[head.name], columns)[:, -scores:] for head in levels]
            if _near(table[:, BOX_SIDES:], 1 / (1 + np.exp(-np.concatenate(parts)))):
                cells = np.concatenate([_cells(head, head.channels // columns) for head in levels])
                corners = _holds_corners(table[:, :BOX_SIDES], cells)
                return TableForm(boxes, scores - objectness, objectness, fields_first, corners)
    raise UnrecognisedError(
        "its table is not boxes and probabilities alone, as in a pose, segmentation or "
        "rotated-box model, or one whose scores are still logits"
    )


def _readings(
    heads: list[Head], boxes: int, fields: int
) -> Iterator[tuple[list[Head], Arrays, bool]]:
    """Each way in which these heads could make such a table.

    It gives the heads that hold the scores, in the table's order; logits for which every box is
    centred on its cell; and whether there is an objectness.
    """
    strides = sorted({head.stride for head in heads})
    groups = [[head for head in heads if head.stride == stride] for stride in strides]
    sizes = {len(group) for group in groups}
    for levels in (groups, groups[::-1]):
        if sizes == {1} and fields > BOX_FIELDS and all(h.channels % fields == 0 for h in heads):
            if sum(h.channels // fields * h.rows * h.columns for h in heads) == boxes:
                logits = {head.name: _noise(head) for head in heads}
                for head, field in product(heads, range(BOX_SIDES)):
                    logits[head.name][field::fields] = 0
                yield [head for (head,) in levels], logits, True
        elif sizes == {2} and sum(head.rows * head.columns for head in heads) == 2 * boxes:
            # One head of a pair gives the distances to the four sides, and the other the classes.
            choices = ([h for h in pair if h.channels == fields - BOX_SIDES] for pair in levels)
            for scoring in product(*choices):
                equal = {head.name: np.ones(()) for head in heads}
                yield list(scoring), equal | {head.name: _noise(head) for head in scoring}, False


def _holds_corners(boxes: np.ndarray, cells: np.ndarray) -> bool:
    first, second = boxes[:, :2], boxes[:, 2:]
    forms = {False: (first, second), True: ((first + second) / 2, second - first)}
    for corners, (centres, sizes) in forms.items():
        centred = np.abs(centres - cells[:, :2]) <= CELL_TOLERANCE * cells[:, 2:]
        if centred.all() and sizes.min() >= 0 and np.median(sizes) > 1:
            return corners
    raise UnrecognisedError(
        "its boxes are not in pixels of its input: they are undecoded, fractions of the image, "
        "or in another order"
    )


def _cells(head: Head, anchors: int) -> np.ndarray:
    """For each box of a head, its cell's centre and its stride."""
    row, column = np.indices((head.rows, head.columns)).reshape(2, -1) + 0.5
    return np.tile(np.column_stack([column, row, np.ones_like(row)]) * head.stride, (anchors, 1))


def _by_box(logits: np.ndarray, fields: int) -> np.ndarray:
    """(anchors * fields, rows, columns) as (boxes, fields)."""
    return logits.reshape(-1, fields, logits[0].size).transpose(0, 2, 1).reshape(-1, fields)


def _noise(head: Head) -> np.ndarray:
    shape = head.channels, head.rows, head.columns
    return np.random.default_rng(head.stride).random(shape, np.float32) * 2 - 1


def _near(found: np.ndarray, expected: np.ndarray) -> bool:
    return found.shape == expected.shape and bool(np.abs(found - expected).max() <= SCORE_TOLERANCE)
