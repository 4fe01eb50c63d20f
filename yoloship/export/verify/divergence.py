"""Name the first layer at which an export parts from its source."""

import copy
from collections.abc import Iterable

import numpy as np
import onnx

from yoloship.artefact.manifest import Manifest
from yoloship.artefact.onnx_file import restore_float
from yoloship.artefact.onnx_graph import OnnxView
from yoloship.artefact.onnx_session import open_session
from yoloship.artefact.reader import OnnxModel
from yoloship.export.quantise.formats import MIN_SCALE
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
BIAS_ROUNDING = 0.01  # of a layer's largest bias, plus one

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


def first_changed_layer(model: OnnxModel, exact: Topology) -> str | None:
    """The first convolution whose weights lie further from the source's than rounding goes."""
    found, expected = _parameters(Topology(dequantised(model.proto))), _parameters(exact)
    for layer, (weights, bias) in expected.items():
        if layer not in found or found[layer][0].shape != weights.shape:
            return layer
        largest = np.abs(weights).max(axis=(1, 2, 3), keepdims=True)
        allowed = WEIGHT_ROUNDING[model.manifest.precision] * largest + MIN_SCALE["tensorrt"]
        if not (
            (np.abs(found[layer][0] - weights) <= allowed).all()
            and np.abs(found[layer][1] - bias).max() <= BIAS_ROUNDING * (np.abs(bias).max() + 1)
        ):
            return layer
    return None


def _parameters(network: Topology) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    return {
        layer: (
            network.array(node.input[1]),
            network.array(node.input[2]) if any(node.input[2:]) else np.zeros(1),
        )
        for layer, node in network.convolutions.items()
    }
