"""Name the first layer at which an export parts from its source."""

import copy
from collections.abc import Iterable

import numpy as np
import onnx
from onnx import numpy_helper

from yoloship.artefact.manifest import Manifest
from yoloship.artefact.onnx_file import restore_float
from yoloship.export.onnx.half import HALF_SUFFIX
from yoloship.export.source import SourceModel, Trace
from yoloship.runtime.backends.onnx_runtime import open_session
from yoloship.runtime.decode import Floats

# Of a tensor's largest value. Folding on another machine moves the last bits, and no more.
WEIGHT_TOLERANCE = 1e-5
# Of a layer's largest result: well over rounding, and under any fault that fails the outputs.
LAYER_TOLERANCE = {"fp32": 1e-4, "fp16": 3e-2}


def first_changed_weight(proto: onnx.ModelProto, source: SourceModel) -> str | None:
    """The layer of the first tensor that is not the source's, however little the outputs move."""
    stored = {tensor.name: tensor for tensor in proto.graph.initializer}
    for key, expected in source.constants().items():
        if key in stored:
            found = numpy_helper.to_array(stored[key])
            if found.shape != expected.shape:
                return key.rpartition(".")[0] or key
            if np.array_equal(found, expected.astype(found.dtype, copy=False)):
                continue
            rounding = np.finfo(found.dtype).eps * np.abs(expected)
            allowed = rounding + WEIGHT_TOLERANCE * np.abs(expected).max()
            if not (np.abs(found - expected) <= allowed).all():
                return key.rpartition(".")[0] or key
    return None


def first_divergent_result(
    expected: Trace, found: Iterable[tuple[str, Floats]], tolerance: float
) -> str | None:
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
        yield name.removesuffix(HALF_SUFFIX), np.atleast_1d(value)[:1]
