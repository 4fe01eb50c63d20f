"""Prove a host layout: the whole file runs, and its outputs must follow from its decoded table.

NMS and the best class jump at near ties, so they cannot be compared across precisions. The table is
compared with the source's as in any export, and the outputs with `Detector`'s reading of the table.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from msgspec.structs import replace
from onnx import TensorProto, helper

from yoloship.artefact.manifest import BOX_FIELDS, Manifest
from yoloship.artefact.onnx_file import HOST_INPUT, HOST_PREFIX, HOST_TABLE, dimensions, read_onnx
from yoloship.artefact.records import TOP_K_LIMIT, FrozenNms, Host
from yoloship.errors import ModelError
from yoloship.export.targets.deployment import host_tensors
from yoloship.runtime import formulas
from yoloship.runtime.backends.onnx_runtime import CpuNetwork, open_session
from yoloship.runtime.decode import OBJECTNESS, Floats, decode
from yoloship.runtime.detections import Settings
from yoloship.runtime.nms import nms

ROUNDING = 1e-6  # relative: a few steps of float32


class HostedNetwork:
    """The file as written. It gives its decoded table, and checks its own outputs on every run."""

    backend = "onnxruntime"

    def __init__(self, path: Path, manifest: Manifest, label: Path) -> None:
        assert manifest.host
        self._host: Host = manifest.host
        self.manifest = replace(manifest, host=None)
        proto = read_onnx(path)
        _check_tensors(proto, manifest, label)
        # Pictures may hold no object at all, and then prove little: a crowd always does.
        crowd = _crowded_tables(manifest)
        outputs = open_session(_tail_of(proto), label).run(None, {HOST_TABLE: crowd})
        self.faithful = self._follow(crowd, outputs)
        proto.graph.output.insert(0, _table_value())
        # Without levels, the adapter takes the outputs as the graph declares them.
        self._network = CpuNetwork(proto, replace(manifest, levels=()), label)

    def run(self, batch: Floats) -> list[Floats]:
        tables, *outputs = self._network.run(batch)
        self.faithful &= bool(np.isfinite(tables).all()) and self._follow(tables, outputs)
        return [tables]

    def _follow(self, tables: Floats, outputs: Sequence[np.ndarray]) -> bool:
        return all(
            any(_same(found, expected) for expected in self._readings(table))
            for table, *found in zip(tables, *outputs, strict=True)
        )

    def _readings(self, table: Floats) -> list[list[np.ndarray]]:
        """What one image's outputs may be."""
        if frozen := self._host.nms:
            # An IoU that rounds to the threshold may fall on either side of it.
            ious = (min(frozen.iou * (1 + side * ROUNDING), 1) for side in (0, -1, 1))
            return [self._final_boxes(table, replace(frozen, iou=iou)) for iou in ious]
        classes, scores = table[:, BOX_FIELDS:], table[:, OBJECTNESS, None]
        if self.manifest.score_rule == "product":
            scores = scores * classes
        if self._host.layout == "frigate":
            return [[np.hstack([table[:, :OBJECTNESS], scores]).T]]
        corners = formulas.corners(*table[:, :OBJECTNESS].T)
        return [[np.stack([*corners, scores.max(axis=1), classes.argmax(axis=1)], axis=1)]]

    def _final_boxes(self, table: Floats, frozen: FrozenNms) -> list[np.ndarray]:
        rows = frozen.max_detections
        settings = Settings(
            conf=frozen.conf, iou=frozen.iou, max_candidates=TOP_K_LIMIT, max_detections=rows
        )
        kept = nms(decode([table], self.manifest, settings), settings)
        padding = 0, rows - len(kept.score)
        return [
            np.array([len(kept.score)]),
            np.pad(kept.xyxy, (padding, (0, 0))),
            np.pad(kept.score, padding),
            np.pad(kept.class_id, padding),
        ]


def _same(found: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> bool:
    return all(
        a.shape == b.shape and np.allclose(a, b, rtol=ROUNDING, atol=ROUNDING)
        for a, b in zip(found, expected, strict=True)
    )


def _check_tensors(proto: onnx.ModelProto, manifest: Manifest, label: Path) -> None:
    found = [
        (value.name, value.type.tensor_type.elem_type, tuple(dimensions(value)[1:]))
        for value in (*proto.graph.input, *proto.graph.output)
    ]
    if found != (expected := [tuple(tensor) for tensor in host_tensors(manifest)]):
        raise ModelError(f"{label}: its manifest needs tensors {expected}, but it has {found}.")


def _table_value() -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(HOST_TABLE, TensorProto.FLOAT, None)


def _tail_of(proto: onnx.ModelProto) -> onnx.ModelProto:
    graph = proto.graph
    nodes = [node for node in graph.node if node.name.startswith(HOST_PREFIX)]
    tail = helper.make_graph(
        [node for node in nodes if node.name not in (HOST_INPUT, HOST_TABLE)],
        "tail",
        [_table_value()],
        graph.output,
        [tensor for tensor in graph.initializer if tensor.name.startswith(HOST_PREFIX)],
    )
    return helper.make_model(tail, opset_imports=proto.opset_import, ir_version=proto.ir_version)


def _crowded_tables(manifest: Manifest) -> Floats:
    """Seeded boxes that overlap at every IoU, with scores from 0 to 1."""
    shape = manifest.batch.min, manifest.cells, manifest.fields
    table = np.random.default_rng(0).random(shape[1:], np.float32)
    table[:, :2] *= 64
    table[:, 2:OBJECTNESS] = 32 + 32 * table[:, 2:OBJECTNESS]
    return np.broadcast_to(table, shape).copy()
