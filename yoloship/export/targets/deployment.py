"""Append a host's layout to a `decoded` ONNX file; `onnx_file.remove_host` undoes it.

Only operators that read the same from opset 11 on are used, so that other tools' files fit too,
and every output has a fixed size, as TensorRT and Triton's batcher need.
"""

from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper

from yoloship.artefact.manifest import BOX_FIELDS, Manifest
from yoloship.artefact.onnx_file import (
    HOST_INPUT,
    HOST_PREFIX,
    HOST_TABLE,
    SHADOWED_SUFFIX,
    opset_of,
    rename_values,
)
from yoloship.artefact.onnx_graph import OnnxBuilder
from yoloship.artefact.records import TOP_K_LIMIT, FrozenNms
from yoloship.errors import ModelError
from yoloship.runtime.decode import OBJECTNESS

MIN_OPSET = 11


class Tensor(NamedTuple):
    name: str
    type: int  # a TensorProto.DataType
    shape: tuple[int, ...]  # without the batch axis


def host_tensors(manifest: Manifest) -> list[Tensor]:
    """The input and then the outputs, as the host sees them."""
    assert manifest.host
    floats, integers = TensorProto.FLOAT, TensorProto.INT32
    name = "input" if manifest.host.layout == "deepstream" else "images"
    images = Tensor(name, floats, manifest.input_shape)
    if nms := manifest.host.nms:
        return [
            images,
            Tensor("num_dets", integers, (1,)),
            Tensor("det_boxes", floats, (nms.max_detections, 4)),
            Tensor("det_scores", floats, (nms.max_detections,)),
            Tensor("det_classes", integers, (nms.max_detections,)),
        ]
    if manifest.host.layout == "deepstream":
        return [images, Tensor("output", floats, (manifest.cells, 6))]
    return [images, Tensor("output", floats, (4 + len(manifest.names), manifest.cells))]


def append_host(proto: onnx.ModelProto, manifest: Manifest) -> None:
    """Give `proto` the input and outputs of `manifest.host`. The network's nodes stay whole."""
    assert manifest.host
    opset = opset_of(proto)
    if opset < MIN_OPSET:
        raise ModelError(
            f"--layout {manifest.host.layout} needs an ONNX file of opset {MIN_OPSET} or later, "
            f"not {opset}. Export the weights instead."
        )
    graph, tensors = proto.graph, host_tensors(manifest)
    public = [tensor.name for tensor in tensors]
    rename_values(graph, lambda name: name + SHADOWED_SUFFIX if name in public else name)

    tail = _Tail(manifest)
    if manifest.host.nms:
        results = tail.nms(manifest.host.nms)
    else:
        results = [tail.deepstream() if manifest.host.layout == "deepstream" else tail.frigate()]
    outputs = dict(zip(results, public[1:], strict=True))
    rename_values(tail.graph, lambda name: outputs.get(name, HOST_PREFIX + name))
    for node in tail.graph.node:
        node.name = HOST_PREFIX + node.name

    entry = helper.make_node("Identity", public[:1], [graph.input[0].name], HOST_INPUT)
    table = helper.make_node("Identity", [graph.output[0].name], [HOST_TABLE], HOST_TABLE)
    graph.node.insert(0, entry)
    graph.node.extend([table, *tail.graph.node])
    graph.initializer.extend(tail.graph.initializer)
    batch = "batch" if manifest.batch.dynamic else manifest.batch.max
    values = [helper.make_tensor_value_info(t.name, t.type, [batch, *t.shape]) for t in tensors]
    del graph.input[:], graph.output[:]
    graph.input.append(values[0])
    graph.output.extend(values[1:])


class _Tail:
    """The nodes from the decoded table, (batch, boxes, 5 + classes), to a host's outputs."""

    def __init__(self, manifest: Manifest) -> None:
        self.graph = onnx.GraphProto()
        self._out, self._manifest = OnnxBuilder(self.graph), manifest
        self._table = HOST_TABLE.removeprefix(HOST_PREFIX)

    def deepstream(self) -> str:
        score, class_id = self._best_class()
        class_id = self._step("Cast", class_id, to=TensorProto.FLOAT)
        return self._step("Concat", self._corners(), score, class_id, axis=2)

    def frigate(self) -> str:
        scores = self._scored(self._fields(BOX_FIELDS, self._manifest.fields))
        rows = self._step("Concat", self._fields(0, OBJECTNESS), scores, axis=2)
        return self._step("Transpose", rows, perm=[0, 2, 1])

    def nms(self, frozen: FrozenNms) -> list[str]:
        out, step, zero = self._out, self._step, self._out.floats(0)
        flat = out.integers(0, -1)  # in a Reshape, 0 keeps the batch axis as it comes
        score, class_id = (step("Reshape", column, flat) for column in self._best_class())
        count = min(TOP_K_LIMIT, self._manifest.cells)
        score, order = self._top(score, count)  # (batch, count)
        boxes = self._rows(self._corners(), order)
        class_id = step(
            "GatherElements", step("Cast", class_id, to=TensorProto.INT32), order, axis=1
        )

        # (batch, classes, count): a box scores in its best class alone, so no other suppresses it.
        ids = out.tensor("ids", np.arange(len(self._manifest.names), dtype=np.int32)[None, :, None])
        row = out.integers(0, 1, -1)
        own = step("Equal", step("Reshape", class_id, row), ids)
        by_class = step("Where", own, step("Reshape", score, row), zero)
        limits = out.integers(frozen.max_detections), out.floats([frozen.iou])
        chosen = step("NonMaxSuppression", boxes, by_class, *limits, out.floats([frozen.conf]))

        # `chosen` lists (batch, class, box) in any number. Scattering makes the size fixed again.
        at = step("Gather", chosen, out.integers(0, 2), axis=1)
        kept = step("ScatterND", step("Mul", score, zero), at, step("GatherND", score, at))
        det_scores, order = self._top(kept, frozen.max_detections)
        valid = step("Greater", det_scores, zero)
        ones = out.floats(np.ones((frozen.max_detections, 1)))
        total = step("MatMul", step("Cast", valid, to=TensorProto.FLOAT), ones)
        valid_rows = step("Reshape", valid, out.integers(0, -1, 1))
        classes = step("GatherElements", class_id, order, axis=1)
        return [
            step("Cast", total, to=TensorProto.INT32),
            step("Where", valid_rows, self._rows(boxes, order), zero),
            det_scores,
            step("Mul", classes, step("Cast", valid, to=TensorProto.INT32)),
        ]

    def _step(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        return self._out.node(op_type, f"{len(self.graph.node)}.{op_type}", *inputs, **attributes)

    def _fields(self, start: int, stop: int) -> str:
        return self._step("Slice", self._table, *map(self._out.integers, (start, stop, 2)))

    def _corners(self) -> str:
        centre, half = (
            self._fields(0, 2),
            self._step("Mul", self._fields(2, 4), self._out.floats(0.5)),
        )
        low, high = self._step("Sub", centre, half), self._step("Add", centre, half)
        return self._step("Concat", low, high, axis=2)

    def _scored(self, probabilities: str) -> str:
        objectness = self._fields(OBJECTNESS, BOX_FIELDS)
        if self._manifest.score_rule == "objectness":
            return objectness
        return self._step("Mul", objectness, probabilities)

    def _best_class(self) -> tuple[str, str]:
        """Each box's score and class id, (batch, boxes, 1)."""
        classes = self._fields(BOX_FIELDS, self._manifest.fields)
        best = self._step("ArgMax", classes, axis=2, keepdims=1)
        if self._manifest.score_rule == "product":
            classes = self._step("GatherElements", classes, best, axis=2)
        return self._scored(classes), best

    def _top(self, scores: str, count: int) -> tuple[str, str]:
        values = self._step("TopK", scores, self._out.integers(count), axis=1)
        self.graph.node[-1].output.append(indices := f"{values}.indices")
        return values, indices

    def _rows(self, boxes: str, order: str) -> str:
        column = self._step("Reshape", order, self._out.integers(0, -1, 1))
        spread = self._step("Tile", column, self._out.integers(1, 1, 4))
        return self._step("GatherElements", boxes, spread, axis=1)
