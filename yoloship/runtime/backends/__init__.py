"""Adapters that run an artefact's network, imported on demand."""

from pathlib import Path
from typing import get_args

from yoloship.artefact.manifest import Precision
from yoloship.artefact.options import NO_OPTIONS, ModelOptions
from yoloship.artefact.reader import ArtefactKind, artefact_kind
from yoloship.errors import ModelError
from yoloship.extras import require
from yoloship.files import PathLike
from yoloship.runtime.runner import Runner

# Each module has `open_pipeline(path, options, device, precision)`.
BACKENDS: dict[ArtefactKind, str] = {
    "onnx": "yoloship.runtime.backends.onnx_runtime",
    "engine": "yoloship.runtime.backends.tensorrt_engine",
    "graph": "yoloship.model.backends.pytorch",
}


def open_pipeline(
    model: PathLike,
    options: ModelOptions = NO_OPTIONS,
    device: str = "auto",
    precision: Precision | None = None,
) -> Runner:
    """`precision` None means the artefact's own, and FP32 for weights."""
    if precision not in (None, *get_args(Precision)):
        raise ModelError(f"Unknown precision '{precision}': use {', '.join(get_args(Precision))}.")
    kind = artefact_kind(model)
    if kind == "onnx" and options.manifest is not None:
        raise ModelError(f"{model}: --manifest applies only to a plan that another tool built.")
    return require(BACKENDS[kind]).open_pipeline(Path(model), options, device, precision)
