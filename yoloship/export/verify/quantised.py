"""What parity needs for a quantised file: its expected noise, and a check of its weights."""

import numpy as np
import onnx

from yoloship.artefact.manifest import Manifest
from yoloship.export.quantise.calibration import Calibration
from yoloship.export.quantise.formats import MIN_SCALE
from yoloship.export.quantise.plan import Candidate, float_network
from yoloship.export.quantise.qdq import dequantised
from yoloship.export.quantise.topology import Topology
from yoloship.export.source import SourceModel
from yoloship.runtime.backends.onnx_runtime import CpuNetwork
from yoloship.runtime.runner import HostNetwork

# Of a channel's largest weight. FP8 has three bits after the point; INT8 may be a whole
# step out, and a file that was placed anew has been rounded twice.
WEIGHT_ROUNDING = {"int8": 1 / 40, "fp8": 1 / 16}
BIAS_ROUNDING = 0.01  # of a layer's largest bias, plus one


class QuantisedProof:
    def __init__(
        self, source: SourceModel, proto: onnx.ModelProto, manifest: Manifest, origin: object
    ) -> None:
        self._source, self._proto, self._manifest = source, proto, manifest
        self._calibration = Calibration.stored_in(proto, origin)
        self._float = float_network(dequantised(source.onnx()), source.manifest)

    def both_forms(self) -> tuple[HostNetwork, HostNetwork]:
        """The source in plain FP32 arithmetic: rounded as the file says that it is, and not."""
        source, record = self._source, self._manifest.quantisation
        assert record is not None
        was, recipe = (
            source.manifest,
            (self._manifest.precision, record.target, record.float_layers),
        )
        unrounded = source.reference
        if was.quantisation:
            unrounded = CpuNetwork(self._float.proto, was, source.name)
        if was.target == record.target:
            return source.reference, unrounded
        rounded = Candidate(self._float, was, self._calibration, *recipe)
        return rounded.runnable(literal=True), unrounded

    def first_changed_layer(self) -> str | None:
        """The first convolution whose weights lie further from the source's than rounding goes."""
        found, expected = _parameters(Topology(dequantised(self._proto))), _parameters(self._float)
        for layer, (weights, bias) in expected.items():
            if layer not in found or found[layer][0].shape != weights.shape:
                return layer
            largest = np.abs(weights).max(axis=(1, 2, 3), keepdims=True)
            allowed = WEIGHT_ROUNDING[self._manifest.precision] * largest + MIN_SCALE["tensorrt"]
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
