"""Write Q/DQ nodes into a float ONNX graph, and take them out again."""

import copy
from collections.abc import Collection

import numpy as np
import onnx
from onnx import NodeProto, numpy_helper

from yoloship.artefact.manifest import Precision
from yoloship.artefact.onnx_file import restore_float
from yoloship.artefact.onnx_graph import QDQ, OnnxBuilder, OnnxView, attribute, replace_nodes
from yoloship.artefact.records import Target
from yoloship.errors import ModelError
from yoloship.export.quantise import formats, placement
from yoloship.export.quantise.calibration import Calibration
from yoloship.export.quantise.formats import Grid
from yoloship.export.quantise.histogram import Range
from yoloship.export.quantise.topology import Topology

_BARRIER, _WIDENED = "/barrier", "/widened"
_FOURTH_CHANNEL = ((0, 0), (0, 1), (0, 0), (0, 0))


def quantised(
    network: Topology,
    calibration: Calibration,
    precision: Precision,
    target: Target,
    layers: Collection[str],
) -> onnx.ModelProto:
    """A copy of the network with `layers` quantised, the rest in FP32, and the calibration."""

    def grid_of(value: str) -> Grid:
        if missing := set(network.tied[value]) - set(calibration.ranges):
            raise ModelError(f"The calibration is another network's: it lacks {min(missing)}.")
        ranges = [calibration.ranges[member] for member in network.tied[value]]
        return formats.activation_grid(ranges, precision, target)

    if target == "cpu":
        relus = [node.output[0] for node in network.body if node.op_type == "Relu"]
        unsigned = {value for value in relus if grid_of(value).zero_point == 0}
        reads, gates = placement.for_cpu(network, layers, unsigned)
    else:
        reads, gates = placement.for_tensorrt(network, layers)
    gate_grid = formats.activation_grid([Range(0, 1, 1, 1)], precision, target)
    grids = {value: gate_grid if value in gates else grid_of(value) for _, value in reads}

    proto = copy.deepcopy(network.proto)
    del proto.graph.node[:]
    out = _Writer(proto.graph)
    stem = _stem_to_widen(network, layers) if target == "cpu" else None
    if network.input in grids:
        out.pair(network.input, grids[network.input], widen=stem is not None)
    for node in map(copy.copy, network.graph.node):
        name = node.output[0]
        if name in layers:
            weights = network.array(node.input[1])
            weights = np.pad(weights, _FOURTH_CHANNEL) if name == stem else weights
            # TensorRT adds the bias in float.
            bias = network.array(node.input[2]) if target == "cpu" and any(node.input[2:]) else None
            out.parameters(node, weights, bias, grids[node.input[0]], precision, target)
        node.input[:] = [f"{x}/dq" if (name, x) in reads else x for x in node.input]
        proto.graph.node.append(node)
        for value in filter(grids.__contains__, node.output):
            barrier = target == "cpu" and _ends_float_convolution(network, value, layers)
            out.pair(value, grids[value], barrier=barrier)
    replace_nodes(proto.graph, proto.graph.node)
    calibration.store_in(proto)
    return proto


def dequantised(proto: onnx.ModelProto) -> onnx.ModelProto:
    """An FP32 copy with no Q/DQ. Its weights stay as they were rounded."""
    restore_float(proto := copy.deepcopy(proto))
    graph, view = proto.graph, OnnxView(proto)
    original: dict[str, str] = {}
    widened = any(node.name.endswith(_WIDENED) for node in graph.node)
    stem_weights = next(node.input[1] for node in graph.node if node.op_type == "Conv")
    nodes = []
    for node in graph.node:
        node.input[:] = [original.get(name, name) for name in node.input]
        if node.op_type == "DequantizeLinear" and node.input[0] in view.constants:
            codes, scale = map(view.array, node.input[:2])
            values = codes.astype(np.float32) * formats.per_channel(scale, codes)
            values = values[:, :-1] if widened and node.output[0] == stem_weights else values
            original[node.output[0]] = rounded = f"{node.output[0]}/rounded"
            graph.initializer.append(numpy_helper.from_array(values, rounded))
        elif node.op_type in QDQ or node.name.endswith((_BARRIER, _WIDENED)):
            original[node.output[0]] = node.input[0]
        else:
            nodes.append(node)
    replace_nodes(graph, nodes)
    return proto


def _stem_to_widen(network: Topology, layers: Collection[str]) -> str | None:
    """ONNX Runtime's direct kernel needs a multiple of four input channels."""
    stem, *others = network.readers[network.input]
    plain = not others and stem.output[0] in layers and attribute(stem, "group", 1) == 1
    return stem.output[0] if plain else None


def _ends_float_convolution(network: Topology, value: str, layers: Collection[str]) -> bool:
    node = network.producer[value]
    if node.op_type in ("Relu", "Clip"):
        node = network.producer.get(node.input[0], node)
    return node.op_type == "Conv" and node.output[0] not in layers


class _Writer(OnnxBuilder):
    def pair(self, value: str, grid: Grid, *, barrier: bool = False, widen: bool = False) -> None:
        terms = self._terms(value, grid)
        # ONNX Runtime would quantise, by a cruder rule, a float convolution between DQ and Q.
        source = self.node("Sum", value + _BARRIER, value) if barrier else value
        codes = self.node("QuantizeLinear", f"{value}/q", source, *terms)
        if widen:
            pads = self.tensor(f"{value}/pads", np.array(_FOURTH_CHANNEL, np.int64).T.ravel())
            codes = self.node("Pad", value + _WIDENED, codes, pads)
        self.node("DequantizeLinear", f"{value}/dq", codes, *terms)

    def parameters(
        self,
        node: NodeProto,
        weights: np.ndarray,
        bias: np.ndarray | None,
        source: Grid,
        precision: Precision,
        target: Target,
    ) -> None:
        name = node.output[0]
        # A channel whose weights have died must still hold its bias in 32 bits.
        least = 0 if bias is None else np.abs(bias) / source.scale / formats.LARGEST_BIAS_CODE
        codes, grid = formats.quantise_weights(weights, precision, target, least)
        node.input[1] = self._stored(f"{name}/weight", codes, grid)
        if bias is not None:
            sums = source.scale * grid.scale
            node.input[2] = self._stored(f"{name}/bias", *formats.quantise_bias(bias, sums))

    def _stored(self, name: str, codes: np.ndarray, grid: Grid) -> str:
        stored = self.tensor(f"{name}/codes", codes)
        return self.node("DequantizeLinear", name, stored, *self._terms(name, grid), axis=0)

    def _terms(self, name: str, grid: Grid) -> list[str]:
        return [self.tensor(f"{name}/{key}", value) for key, value in grid._asdict().items()]
