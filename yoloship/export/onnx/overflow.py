"""Find the values of an ONNX network that FP16 cannot be trusted to hold."""

import copy
from collections.abc import Iterable, Mapping

import numpy as np
import onnx

from yoloship.artefact.onnx_graph import OnnxBuilder, OnnxView
from yoloship.artefact.onnx_session import open_session
from yoloship.artefact.reader import OnnxModel
from yoloship.export.onnx.half import FP16_MAX, network_values
from yoloship.runtime.letterbox import Canvases, as_floats

# Other pictures drive a layer harder than the few that were measured: up to 1.7 times was seen.
HEADROOM = 4
_SATURATING = ("Sigmoid", "Tanh")  # they give the right result even for infinity


def measure_peaks(model: OnnxModel, canvases: Canvases) -> dict[str, float]:
    """The largest magnitude of each value of an FP32 file, up to its last convolutions."""
    view, network = OnnxView(model.proto), network_values(model.proto.graph)
    proto, values = copy.deepcopy(model.proto), []
    del proto.graph.node[:], proto.graph.output[:]
    out = OnnxBuilder(proto.graph)
    for node in view.graph.node:  # each value is reduced at once, so that its memory is freed
        proto.graph.node.append(node)
        for value in filter(view.is_float, filter(network.__contains__, node.output)):
            size = out.node("Abs", f"{value}/magnitude", value)
            proto.graph.output.add(name=out.node("ReduceMax", f"{value}/peak", size, keepdims=0))
            values.append(value)
    if not values:
        return {}
    session = open_session(proto, model.origin, in_order=True)
    batches = (as_floats(each[None].repeat(model.manifest.batch.min, 0)) for each in canvases)
    peaks = np.max([session.run(None, {view.input: batch}) for batch in batches], axis=0)
    return dict(zip(values, peaks.tolist(), strict=True))


def values_over(
    proto: onnx.ModelProto, peaks: Mapping[str, float], limit: float = FP16_MAX / HEADROOM
) -> list[str]:
    """Those whose peak passes the limit, in order, unless their overflow would change nothing."""
    view, harmless = OnnxView(proto), set[str]()

    def ignored_by(readers: Iterable[onnx.NodeProto]) -> bool:
        return all(
            node.op_type in _SATURATING or (node.output[0] in harmless and _keeps_sign(node, view))
            for node in readers
        )

    values = [name for node in proto.graph.node for name in node.output]
    for name in reversed(values):  # such as the cubic inside GELU
        if view.readers[name] and ignored_by(view.readers[name]):
            harmless.add(name)
    over: list[str] = []
    for name in values:
        follows = any(source in over for source in view.producer[name].input)
        if peaks.get(name, 0) > limit and (follows or name not in harmless):
            over.append(name)
    return over


def _keeps_sign(node: onnx.NodeProto, view: OnnxView) -> bool:
    """Of an infinite input. A sum of two results might give NaN."""
    return node.op_type == "Mul" or (node.op_type == "Add" and len(view.data_inputs(node)) == 1)
