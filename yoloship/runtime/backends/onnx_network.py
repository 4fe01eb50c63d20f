"""An ONNX file as every CPU backend runs it: 8-bit pixels in, and sparse heads out."""

import copy
from collections.abc import Sequence
from typing import Protocol

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from yoloship.artefact.manifest import Manifest
from yoloship.artefact.onnx_file import restore_float
from yoloship.artefact.onnx_graph import OnnxBuilder, OnnxView, attribute, replace_nodes
from yoloship.artefact.reader import OnnxModel
from yoloship.runtime.backends import sparse_heads
from yoloship.runtime.cpu import CpuNetwork
from yoloship.runtime.decode import Floats, Survivors
from yoloship.runtime.letterbox import PIXEL_SCALE, Canvases, as_floats

PIXELS = "pixels/bgr"
_TO_RGB = np.array([2, 1, 0], np.int64)
_EXACT_SCALE = np.float32(1 / 256)  # it rounds no pixel, even in bf16


class Session(Protocol):
    """A backend's compiled form of an ONNX graph, for one thread at a time."""

    inputs: Sequence[str]
    threads: int

    def run(self, *inputs: np.ndarray) -> list[np.ndarray]:
        """The next run may overwrite the result."""

    def split(self, count: int) -> Sequence["Session"]:
        """Sessions that run side by side, each on its share of the threads."""


class OnnxNetwork(CpuNetwork):
    """A session of a file as it came, or as `tuned` rewrote it."""

    def __init__(self, session: Session, manifest: Manifest, backend: str) -> None:
        self._session, self.manifest, self.backend = session, manifest, backend
        self.threads = session.threads
        self._pixels, self._sparse = PIXELS in session.inputs, sparse_heads.FLOOR in session.inputs
        self.batch = manifest.batch.min if self._pixels else None
        self._floor = np.zeros((), np.float32)

    def prepare(self, canvases: Canvases) -> np.ndarray:
        return canvases if self._pixels else as_floats(canvases)

    def run(self, batch: np.ndarray) -> list[Floats]:
        if not self._sparse:
            return self._session.run(batch)
        return sparse_heads.read_maps(self._over(batch, np.nan), self.manifest)

    def survivors(self, batch: np.ndarray, floor: float) -> list[Survivors]:
        if not self._sparse:
            return super().survivors(batch, floor)
        return sparse_heads.read_survivors(self._over(batch, floor), self.manifest, floor)

    def split(self, count: int) -> Sequence[CpuNetwork]:
        sessions = self._session.split(count)
        return [OnnxNetwork(session, self.manifest, self.backend) for session in sessions]

    def _over(self, batch: np.ndarray, floor: float) -> list[np.ndarray]:
        self._floor[()] = floor
        return self._session.run(batch, self._floor)


def tuned(model: OnnxModel) -> onnx.ModelProto:
    """A copy for the smallest batch alone: a fixed shape is faster, and a larger batch is not."""
    proto = copy.deepcopy(model.proto)
    if model.manifest.precision == "fp16":
        restore_float(proto)  # CPUs compute such a file in FP32
    take_pixels(proto, model.manifest)
    sparse_heads.make_sparse(proto, model.manifest)
    return proto


def take_pixels(proto: onnx.ModelProto, manifest: Manifest) -> None:
    """Edit a graph to take `Canvases`, with the colour swap in its first weights."""
    view, out = OnnxView(proto), OnnxBuilder(front := onnx.GraphProto())
    images = proto.graph.input[0]
    nodes, readers = list(proto.graph.node), view.readers[images.name]
    if weights := _quantised_stem(view):
        _swap_colours(view.constants[weights], 1)
        out.node("Transpose", readers[0].output[0], PIXELS, perm=[0, 3, 1, 2])
        nodes.remove(readers[0])
    elif all(_is_stem(node, view) and node.input[1] in view.constants for node in readers):
        for node in readers:
            _swap_colours(view.constants[node.input[1]], PIXEL_SCALE / _EXACT_SCALE)
        floats = out.node("Cast", "pixels/float", PIXELS, to=TensorProto.FLOAT)
        # With no product here, OpenVINO would transpose the pixels, convert, and transpose back.
        scaled = out.node("Mul", "pixels/scaled", floats, np.array(_EXACT_SCALE))
        out.node("Transpose", images.name, scaled, perm=[0, 3, 1, 2])
    else:
        planes = out.node("Transpose", "pixels/planes", PIXELS, perm=[0, 3, 1, 2])
        rgb = out.node("Gather", "pixels/rgb", planes, _TO_RGB, axis=1)
        floats = out.node("Cast", "pixels/float", rgb, to=TensorProto.FLOAT)
        out.node("Mul", images.name, floats, np.array(PIXEL_SCALE))
    proto.graph.initializer.extend(front.initializer)
    replace_nodes(proto.graph, [*front.node, *nodes])
    shape = manifest.batch.min, manifest.canvas.height, manifest.canvas.width, 3
    images.CopyFrom(helper.make_tensor_value_info(PIXELS, TensorProto.UINT8, shape))
    for output in proto.graph.output:
        output.type.tensor_type.ClearField("shape")


def _is_stem(node: onnx.NodeProto, view: OnnxView) -> bool:
    own_weights = node.op_type == "Conv" and len(view.readers[node.input[1]]) == 1
    return own_weights and attribute(node, "group", 1) == 1


def _quantised_stem(view: OnnxView) -> str | None:
    """The name of its weights, if the codes that the first convolution reads are the pixels."""
    chain: list[onnx.NodeProto] = []
    name = view.input
    while len(chain) < 4 and len(readers := view.readers[name]) == 1:
        chain.append(readers[0])
        name = readers[0].output[0]
    if [node.op_type for node in chain] != ["QuantizeLinear", "Pad", "DequantizeLinear", "Conv"]:
        return None
    grid = [view.array(name).tolist() for name in chain[0].input[1:] if name in view.constants]
    weights = view.producer.get(chain[3].input[1])
    if grid == [PIXEL_SCALE.item(), 0] and _is_stem(chain[3], view) and weights is not None:
        return weights.input[0] if weights.input[0] in view.constants else None
    return None


def _swap_colours(weights: TensorProto, gain: float | np.float32) -> None:
    values = numpy_helper.to_array(weights).copy()
    values[:, :3] = values[:, _TO_RGB] * gain
    weights.CopyFrom(numpy_helper.from_array(values, weights.name))
