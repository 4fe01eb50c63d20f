"""A model with a graph as the source of an export. Its reference is unfused PyTorch."""

import logging
from dataclasses import replace

import numpy as np
import onnx
import torch

from yoloship.artefact.options import ModelOptions
from yoloship.export.onnx.writer import to_onnx
from yoloship.export.source import Trace
from yoloship.files import PathLike
from yoloship.model.backends.pytorch import TorchNetwork
from yoloship.model.graph import Model
from yoloship.model.load import has_weights, load_model
from yoloship.model.passes.fuse import fuse
from yoloship.model.passes.rewrite import optimise
from yoloship.runtime.decode import Floats
from yoloship.runtime.runner import HostNetwork

log = logging.getLogger(__name__)


class GraphSource:
    description = "the unfused PyTorch model"
    fixed_batch = False

    def __init__(self, model: Model, name: str = "") -> None:
        self.name = name or model.manifest.architecture
        self.model = model.with_manifest(source_sha256=model.sha256())
        self.manifest = self.model.manifest
        self._fused_model = optimise(fuse(self.model))
        self.reference: HostNetwork = TorchNetwork(self.model)
        self.fused: HostNetwork | None = TorchNetwork(self._fused_model)

    @classmethod
    def open(cls, path: PathLike, options: ModelOptions) -> "GraphSource":
        if not has_weights(path):
            log.warning("%s has no weights: it gets random ones and will detect nothing.", path)
        return cls(load_model(path, options), str(path))

    def onnx(self) -> onnx.ModelProto:
        return to_onnx(self._fused_model)

    def rounded(self) -> HostNetwork:
        weights = {
            key: _round(torch.tensor(value)).numpy() for key, value in self.constants().items()
        }
        network = TorchNetwork(replace(self._fused_model, weights=weights))
        network.module.layers[0].register_forward_pre_hook(lambda _, inputs: _round(inputs[0]))
        for layer in network.module.layers:
            layer.register_forward_hook(lambda _, inputs, result: _round(result))
        return network

    def trace(self, network: HostNetwork, batch: Floats) -> Trace:
        assert isinstance(network, TorchNetwork)
        for name, value in network.module.requires_grad_(False).trace(torch.from_numpy(batch)):
            yield name, np.asarray(value)

    def constants(self) -> dict[str, Floats]:
        return self._fused_model.weights


def _round(values: torch.Tensor) -> torch.Tensor:
    return values.half().float()
