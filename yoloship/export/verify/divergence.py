"""Name the first layer at which an export parts from its source."""

import copy
from collections.abc import Iterable
from itertools import zip_longest

import numpy as np
import onnx
from onnx import NodeProto, helper

from yoloship.artefact.manifest import Manifest
from yoloship.artefact.onnx_file import restore_float
from yoloship.artefact.onnx_graph import QDQ, OnnxView
from yoloship.artefact.onnx_session import open_session
from yoloship.artefact.reader import OnnxModel
from yoloship.export.onnx.decode import append_decode
from yoloship.export.quantise import formats
from yoloship.export.quantise.plan import QuantisationPlan
from yoloship.export.quantise.qdq import dequantised
from yoloship.export.quantise.topology import Topology
from yoloship.export.source import SourceModel
from yoloship.runtime.decode import Floats

# Of a tensor's largest value. Folding on another machine moves the last bits, and no more.
WEIGHT_TOLERANCE = 1e-5
# Of a layer's largest result: well over rounding, and under any fault that fails the outputs.
LAYER_TOLERANCE = {"fp32": 1e-4, "fp16": 3e-2}
# Of a channel's largest weight. FP8 has three bits after the point; INT8 may be a whole
# step out, and a file that was placed anew has been rounded twice.
WEIGHT_ROUNDING = {"int8": 1 / 40, "fp8": 1 / 16}
# Of a step of its grid. Half is rounding; the rest lets the step come from weights in FP16.
BIAS_ROUNDING = 0.51
_FP16 = np.finfo(np.float16)
OTHER_WEIGHTS = "its weights are not the source's"

Trace = Iterable[tuple[str, Floats]]


def first_changed_weight(proto: onnx.ModelProto, source: SourceModel) -> str | None:
    """The layer of the first tensor that is not the source's, however little the outputs move."""
    view = OnnxView(proto)
    for key, expected in source.constants().items():
        if key in view.constants:
            found = view.array(key)
            if found.shape != expected.shape:
                return key.rpartition(".")[0] or key
            if np.array_equal(found, expected.astype(found.dtype, copy=False)):
                continue
            rounding = np.finfo(found.dtype).eps * np.abs(expected)
            allowed = rounding + WEIGHT_TOLERANCE * np.abs(expected).max()
            if not (np.abs(found - expected) <= allowed).all():
                return key.rpartition(".")[0] or key
    return None


def first_divergent_result(expected: Trace, found: Trace, tolerance: float) -> str | None:
    """Compare by name: a layer that survives fusion and export keeps its name and its value."""
    results = dict(found)
    for name, reference in expected:
        if (result := results.get(name)) is not None and (
            result.shape != reference.shape
            or not np.abs(result - reference).max() <= tolerance * np.abs(reference).max()
        ):
            return name
    return None


def trace_onnx(proto: onnx.ModelProto, manifest: Manifest, image: Floats) -> Trace:
    """Every value that a file computes for one image, (1, 3, height, width)."""
    proto = copy.deepcopy(proto)
    restore_float(proto)
    del proto.graph.output[:]
    names = [name for node in proto.graph.node for name in node.output]
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    session = open_session(proto, "The exported file", literal=True)
    feed = {session.get_inputs()[0].name: image.repeat(manifest.batch.min, axis=0)}
    for name, value in zip(names, session.run(names, feed), strict=True):
        yield name, np.atleast_1d(value)[:1]


def first_change(model: OnnxModel, exact: Topology, source: Manifest) -> tuple[str, str] | None:
    """A layer of a quantised file that is not as its source and its calibration say, and how.

    Rounding noise would hide many such changes in the outputs.
    """
    plain, expected = dequantised(model.proto), copy.deepcopy(exact.proto)
    if model.manifest.layout != source.layout:
        append_decode(expected if source.layout == "heads" else plain, model.manifest)
    found, wanted = OnnxView(plain), OnnxView(expected)
    plan = QuantisationPlan.stored_in(model)
    for ours, theirs in zip_longest(found.graph.node, wanted.graph.node, fillvalue=NodeProto()):
        layer = (theirs.output or ours.output)[0]
        if _operator(ours, found) != _operator(theirs, wanted):
            return layer, "its operators, their inputs or their attributes are not the source's"
        rounding = _rounding(layer, exact, plan)
        for pair in zip(ours.input, theirs.input, strict=True):
            if pair[1] in wanted.constants:
                values = found.array(pair[0]), wanted.array(pair[1])
                if not _same_constant(*values, rounding.get(pair[1], 0)):
                    return layer, OTHER_WEIGHTS
    if [end.name for end in found.graph.output] != [end.name for end in wanted.graph.output]:
        return found.graph.output[0].name, "its outputs are not the source's"
    if value := _first_changed_grid(model, plan.apply(exact, source)):
        return value, "it does not round where and as its calibration says"
    return None


def _operator(node: NodeProto, view: OnnxView) -> object:
    inputs = [None if name in view.constants else name for name in node.input]
    attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    return node.op_type, inputs, list(node.output), attributes


def _rounding(layer: str, exact: Topology, plan: QuantisationPlan) -> dict[str, np.ndarray]:
    """How far quantisation may move each tensor of a convolution. The file's scales have no say."""
    if (node := exact.convolutions.get(layer)) is None:
        return {}
    weights, (source, weights_name, *others) = exact.array(node.input[1]), node.input
    largest = np.abs(weights).reshape(len(weights), -1).max(axis=1)
    allowed = {
        weights_name: formats.per_channel(WEIGHT_ROUNDING[plan.precision] * largest, weights)
    }
    if not (others and others[0] in exact.constants):
        return allowed
    bias = np.abs(exact.array(others[0]))
    allowed[others[0]] = WEIGHT_TOLERANCE * bias.max()
    ranges = [each for name in exact.tied[source] if (each := plan.calibration.ranges.get(name))]
    # A CPU's bias lies on the grid of the layer's sums, whose step grows with the input's range and
    # may exceed the bias itself. A file that was placed anew for TensorRT keeps that rounding.
    if plan.precision == "int8" and layer in exact.body_values and ranges:
        input_step = formats.activation_grid(ranges, "int8", "cpu").scale
        least = bias / input_step / formats.LARGEST_BIAS_CODE  # or the bias would not fit 32 bits
        weight_step = formats.weight_grid(weights, "int8", "cpu", least).scale
        allowed[weights_name] += formats.per_channel(least, weights)
        allowed[others[0]] += BIAS_ROUNDING * input_step * weight_step
    return allowed


def _same_constant(found: np.ndarray, expected: np.ndarray, rounding: np.ndarray | float) -> bool:
    """The file may hold any constant in FP16 too."""
    return found.shape == expected.shape and np.allclose(
        found, expected, rtol=_FP16.eps, atol=rounding + float(_FP16.smallest_normal)
    )


def _first_changed_grid(model: OnnxModel, planned: OnnxModel) -> str | None:
    """Compare the Q/DQ nodes. A weight's scale is left out: it was compared with its codes."""

    def grids(proto: onnx.ModelProto) -> dict[str, object]:
        view, found = OnnxView(proto), {}
        for node in proto.graph.node:
            if node.op_type in QDQ:
                terms = node.input[2:] if node.input[0] in view.constants else node.input[1:]
                arrays = [view.array(name) for name in terms if name in view.constants]
                values = [(array.dtype, array.astype(np.float32).tolist()) for array in arrays]
                found[node.output[0]] = values, list(node.attribute)
        return dict(found)

    restore_float(proto := copy.deepcopy(model.proto))
    found, expected = grids(proto), grids(planned.proto)
    changed = (name for name in expected | found if found.get(name) != expected.get(name))
    return next((name.rpartition("/")[0] or name for name in changed), None)
