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

from yoloship.artefact.manifest import Manifest
from yoloship.artefact.onnx_file import HOST_INPUT, HOST_PREFIX, HOST_TABLE
from yoloship.artefact.onnx_graph import dimensions
from yoloship.artefact.onnx_session import open_session
from yoloship.artefact.reader import OnnxModel
from yoloship.errors import ModelError
from yoloship.export.targets import DEPLOYMENTS
from yoloship.export.targets.deployment import Tensor
from yoloship.export.verify.compare import Outputs, run
from yoloship.runtime.backends import open_runner
from yoloship.runtime.decode import OBJECTNESS, Floats
from yoloship.runtime.letterbox import Canvases
from yoloship.runtime.runner import PLAIN

ROUNDING = 1e-6  # relative: a few steps of float32


def run_whole_file(
    proto: onnx.ModelProto, manifest: Manifest, label: Path, batches: list[Canvases]
) -> tuple[Outputs, bool]:
    """The decoded tables inside the file as written, and whether its outputs follow from them."""
    assert manifest.host
    deployment = DEPLOYMENTS[manifest.host.layout]
    found = [
        Tensor(value.name, tuple(dimensions(value)[1:]), value.type.tensor_type.elem_type)
        for value in (*proto.graph.input, *proto.graph.output)
    ]
    if found != (expected := deployment.tensors(manifest)):
        raise ModelError(f"{label}: its manifest needs tensors {expected}, but it has {found}.")
    # Pictures may hold no object at all, and then prove little: a crowd always does.
    crowd = _crowded_tables(manifest)
    outputs = open_session(_tail_of(proto), label).run(None, {HOST_TABLE: crowd})
    proto.graph.output.insert(0, _table_value())
    # Without levels, the runner takes the outputs as the graph declares them.
    whole = run(open_runner(OnnxModel(proto, replace(manifest, levels=()), label), PLAIN), batches)
    tables = Outputs(replace(manifest, host=None), [image[:1] for image in whole.images])
    return tables, tables.finite() and all(
        any(_same(given, way) for way in deployment.expected_outputs(table, manifest))
        for table, *given in [*zip(crowd, *outputs, strict=True), *whole.images]
    )


def _same(found: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> bool:
    return all(
        a.shape == b.shape and np.allclose(a, b, rtol=ROUNDING, atol=ROUNDING)
        for a, b in zip(found, expected, strict=True)
    )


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
