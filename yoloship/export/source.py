"""What an export starts from and is proved against: a model with a graph, or an ONNX file."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import onnx

from yoloship.artefact.manifest import Manifest
from yoloship.artefact.options import ModelOptions
from yoloship.artefact.reader import artefact_kind
from yoloship.errors import ModelError
from yoloship.extras import require
from yoloship.files import PathLike
from yoloship.runtime.decode import Floats

if TYPE_CHECKING:
    from yoloship.runtime.runner import HostNetwork

Trace = Iterator[tuple[str, Floats]]  # each layer's name and result, in order


class SourceModel(Protocol):
    name: str  # its file, for messages
    description: str
    manifest: Manifest
    fixed_batch: bool  # its graph holds the batch size, which therefore cannot change
    reference: "HostNetwork"  # the source as it came
    fused: "HostNetwork | None"

    def onnx(self) -> onnx.ModelProto:
        """A fresh file of the source, in its own layout and precision."""

    def rounded(self) -> "HostNetwork":
        """The network with its weights and each layer's result rounded to FP16."""

    def trace(self, network: "HostNetwork", batch: Floats) -> Trace:
        """The layers of `reference`, `fused` or `rounded()`; empty if they cannot be seen."""

    def constants(self) -> dict[str, Floats]:
        """The tensors that an export should hold, by name, in layer order."""


def open_source(model: PathLike, options: ModelOptions) -> SourceModel:
    match artefact_kind(model):
        case "engine":
            raise ModelError(
                f"{model}: an engine cannot be a source. Give its ONNX file or weights."
            )
        case "onnx":
            return require("yoloship.export.onnx_source").OnnxSource(Path(model), options)
    return require("yoloship.export.graph_source").GraphSource.open(model, options)
