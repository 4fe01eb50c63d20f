"""What an export starts from and is proved against: a model with a graph, or an ONNX file."""

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, Protocol

import onnx
from msgspec.structs import replace

from yoloship.artefact.manifest import Manifest, Precision
from yoloship.artefact.onnx_graph import OnnxView, hoist_constants
from yoloship.artefact.options import ModelOptions
from yoloship.artefact.reader import OnnxModel, artefact_kind, open_onnx
from yoloship.artefact.records import Host
from yoloship.errors import ModelError
from yoloship.export.onnx.half import simulate_half
from yoloship.export.quantise.plan import float_network
from yoloship.export.quantise.qdq import dequantised
from yoloship.extras import explain_missing_extras, require
from yoloship.files import PathLike, sha256_of
from yoloship.runtime.backends import open_runner
from yoloship.runtime.decode import Floats
from yoloship.runtime.runner import LITERAL, PLAIN, Runner


class SourceModel(Protocol):
    name: str  # its file, for messages
    description: str
    manifest: Manifest
    host: Host | None  # a default for the export; the source is the network inside
    fixed_batch: bool  # its graph holds the batch size, which therefore cannot change
    reference: Runner  # the source as it came
    fused: object  # a `Model`, or None

    def onnx(self) -> onnx.ModelProto:
        """A fresh file of the source, in its own layout and precision."""

    def rounded(self, precision: Precision) -> Runner:
        """The network with its weights and each layer's result rounded to FP16 or bf16."""

    def trace(
        self, form: Literal["reference", "fused"], batch: Floats
    ) -> Iterator[tuple[str, Floats]]:
        """Each layer's name and result, in order; nothing if they cannot be seen."""

    def constants(self) -> dict[str, Floats]:
        """The tensors that an export should hold, by name, in layer order."""


def open_source(model: PathLike, options: ModelOptions) -> SourceModel:
    if (kind := artefact_kind(model)) == "engine":
        raise ModelError(f"{model}: an engine cannot be a source. Give its ONNX file or weights.")
    if kind == "onnx":
        return OnnxSource(Path(model), options)
    with explain_missing_extras():
        from yoloship.export.graph_source import GraphSource
    return GraphSource(model, options)


class OnnxSource:
    """Its reference is the file as it came."""

    def __init__(self, path: Path, options: ModelOptions) -> None:
        self.name, self.description = str(path), f"{path} on ONNX Runtime"
        self._proto, stored, _ = open_onnx(path, options)
        self.host, self._untidy = stored.host, not stored.source_sha256
        origin = stored.source_sha256 or sha256_of(path)
        self.manifest = replace(stored, host=None, source_sha256=origin)
        self.fixed_batch = not stored.levels and not stored.batch.dynamic
        self.reference = open_runner(OnnxModel(self._proto, self.manifest, path), PLAIN)
        self.fused: object = None

    def onnx(self) -> onnx.ModelProto:
        if self._untidy:
            self._proto, self._untidy = require("onnxsim").simplify(self._proto)[0], False
            hoist_constants(self._proto.graph)
        return copy.deepcopy(self._proto)

    def rounded(self, precision: Precision) -> Runner:
        proto = dequantised(self.onnx())
        if precision == "bf16":  # Cast has had it since opset 13
            proto = float_network(proto, self.manifest).proto
        simulate_half(proto, precision)
        return open_runner(OnnxModel(proto, self.manifest, self.name), LITERAL)

    def trace(self, form: str, batch: Floats) -> Iterator[tuple[str, Floats]]:
        return iter(())

    def constants(self) -> dict[str, Floats]:
        view, floats = OnnxView(self._proto), (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)
        return {key: view.array(key) for key, t in view.constants.items() if t.data_type in floats}
