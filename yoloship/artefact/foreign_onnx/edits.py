"""Edit another tool's graph until it ends as one of ours does."""

from graphlib import TopologicalSorter

import numpy as np
import onnx
from onnx import TensorProto, helper

from yoloship.artefact.foreign_onnx.anatomy import Anatomy
from yoloship.artefact.foreign_onnx.probe import BOX_SIDES, TableForm
from yoloship.artefact.onnx_file import opset_of
from yoloship.artefact.onnx_graph import OnnxBuilder, OnnxView, rename_values, replace_nodes

OUTPUT, _PREFIX = "output", "yoloship.table/"
# Under `eval`'s threshold, and far over the error of a backend's sigmoid, which a division by a
# smaller number would magnify.
LEAST_OBJECTNESS = 2.0**-10
_AXES_AS_INPUT = 18  # the opset from which ReduceMax takes them so


def sort_nodes(graph: onnx.GraphProto) -> None:
    """Put each node after those that it reads: FP16 converters append their casts at the end."""
    writer = {name: index for index, node in enumerate(graph.node) for name in node.output if name}
    needs = {
        index: [writer[name] for name in node.input if name in writer]
        for index, node in enumerate(graph.node)
    }
    if any(earlier >= index for index, needed in needs.items() for earlier in needed):
        replace_nodes(graph, [graph.node[i] for i in TopologicalSorter(needs).static_order()])


def end_at(proto: onnx.ModelProto, names: list[str]) -> None:
    """Make these values the outputs, and drop all that they do not need."""
    graph = proto.graph
    types = {value.name: value.type.tensor_type.elem_type for value in graph.output}
    del graph.output[:]
    graph.output.extend(
        helper.make_tensor_value_info(name, types.get(name, TensorProto.FLOAT), None)
        for name in names
    )
    replace_nodes(graph, OnnxView(proto).upstream(names))
    domains = {"", "ai.onnx", *(node.domain for node in graph.node)}
    for index in reversed(range(len(proto.opset_import))):
        if proto.opset_import[index].domain not in domains:
            del proto.opset_import[index]


def end_in_float(proto: onnx.ModelProto, names: list[str], half: bool) -> None:
    """As `end_at`, for values inside a graph that may be FP16."""
    if half:
        out = OnnxBuilder(proto.graph)
        names = [out.node("Cast", f"{name}/float", name, to=TensorProto.FLOAT) for name in names]
    end_at(proto, names)


def unmask_expectations(proto: onnx.ModelProto) -> None:
    """Write as a product each convolution that is part of the decoding.

    Everything up to the last convolutions counts as the network, and may be rounded to 16 or 8
    bits. These work on coordinates, which must not be.
    """
    view = Anatomy(proto)
    masked = {node.output[0] for node in view.expectations()}
    out = OnnxBuilder(rebuilt := onnx.GraphProto())
    for node in proto.graph.node:
        if masked.isdisjoint(node.output):
            rebuilt.node.append(node)
            continue
        name, bins = node.output[0], view.constants[node.input[1]].dims[1]
        steps = onnx.TensorProto()
        steps.CopyFrom(view.constants[node.input[1]])
        steps.name, steps.dims[:] = f"{name}/steps", [1, 1, bins]
        rebuilt.initializer.append(steps)
        flat = out.node("Reshape", f"{name}/flat", node.input[0], _integers(0, bins, -1))
        means = out.node("MatMul", f"{name}/means", steps.name, flat)
        out.node("Reshape", name, means, _integers(0, 1, BOX_SIDES, -1))
    if masked:
        proto.graph.initializer.extend(rebuilt.initializer)
        replace_nodes(proto.graph, rebuilt.node)


def rewrite_table(proto: onnx.ModelProto, form: TableForm) -> None:
    """Turn the FP32 output into [batch, boxes, 5 + classes]: centre, size, objectness, classes.

    A model without an objectness gets its best score as one, and its scores are divided by that.
    Their product is the score again, and a threshold still passes over a box after one read.
    """
    graph = proto.graph
    rename_values(graph, lambda name: f"{_PREFIX}original" if name == OUTPUT else name)
    out, axis = OnnxBuilder(graph), 1 if form.fields_first else 2
    table = graph.output[0].name

    def step(op_type: str, label: str, *inputs: str | np.ndarray, **attributes: object) -> str:
        return out.node(op_type, _PREFIX + label, *inputs, **attributes)

    def fields(label: str, start: int, stop: int) -> str:
        return step("Slice", label, table, *map(_integers, (start, stop, axis)))

    if form.corners:
        low, high = fields("low", 0, 2), fields("high", 2, BOX_SIDES)
        centres = step("Mul", "centres", step("Add", "sums", low, high), np.array(0.5, np.float32))
        # Free distances can turn a box inside out, and its negative area would upset an IoU.
        parts = [centres, step("Relu", "sizes", step("Sub", "spans", high, low))]
    else:
        parts = [fields("boxes", 0, BOX_SIDES)]
    scores = fields("scores", BOX_SIDES, BOX_SIDES + form.objectness + form.classes)
    if form.objectness:
        parts.append(scores)
    else:
        if opset_of(proto) >= _AXES_AS_INPUT:
            best = step("ReduceMax", "best", scores, _integers(axis))
        else:
            best = step("ReduceMax", "best", scores, axes=[axis])
        objectness = step("Max", "objectness", best, np.array(LEAST_OBJECTNESS, np.float32))
        parts += [objectness, step("Div", "classes", scores, objectness)]
    if form.fields_first:
        out.node("Transpose", OUTPUT, step("Concat", "joined", *parts, axis=1), perm=[0, 2, 1])
    else:
        out.node("Concat", OUTPUT, *parts, axis=2)
    end_at(proto, [OUTPUT])


def _integers(*values: int) -> np.ndarray:
    return np.array(values, np.int64)
