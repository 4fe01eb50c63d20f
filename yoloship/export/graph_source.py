"""A model with a graph as the source of an export. Its reference is unfused PyTorch."""

import logging
from collections.abc import Iterator

import onnx

from yoloship.artefact.manifest import Precision
from yoloship.artefact.options import ModelOptions
from yoloship.artefact.records import Host
from yoloship.export.onnx.writer import to_onnx
from yoloship.files import PathLike
from yoloship.model.backends.pytorch import TorchNetwork, rounded_network
from yoloship.model.load import has_weights, load_model
from yoloship.model.passes.fuse import fuse
from yoloship.model.passes.rewrite import optimise
from yoloship.runtime.backends import open_runner
from yoloship.runtime.cpu import CpuRunner
from yoloship.runtime.decode import Floats
from yoloship.runtime.runner import PLAIN, Runner

log = logging.getLogger(__name__)


class GraphSource:
    description = "the unfused PyTorch model"
    fixed_batch = False
    host: Host | None = None

    def __init__(self, path: PathLike, options: ModelOptions) -> None:
        if not has_weights(path):
            log.warning("%s has no weights: it gets random ones and will detect nothing.", path)
        model = load_model(path, options)
        self._model = model = model.with_manifest(source_sha256=model.sha256())
        self.name, self.manifest = str(path), model.manifest
        self.reference = open_runner(model, PLAIN)
        self._fused = optimise(fuse(model))
        self.fused: object = self._fused

    def onnx(self) -> onnx.ModelProto:
        return to_onnx(self._fused)

    def rounded(self, precision: Precision) -> Runner:
        return CpuRunner(rounded_network(self._fused, precision))

    def trace(self, form: str, batch: Floats) -> Iterator[tuple[str, Floats]]:
        return TorchNetwork(self._model if form == "reference" else self._fused).trace(batch)

    def constants(self) -> dict[str, Floats]:
        return self._fused.weights
