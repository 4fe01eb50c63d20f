"""The one way to run a network, so that what is proved is what ships."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from yoloship.artefact.options import NO_OPTIONS, ModelOptions
from yoloship.artefact.reader import (
    ArtefactKind,
    Engine,
    OnnxModel,
    artefact_kind,
    open_engine,
    open_onnx,
)
from yoloship.errors import ModelError
from yoloship.extras import explain_missing_extras, require
from yoloship.runtime.runner import AUTO, Runner, RunOptions


class Backend(NamedTuple):
    runs: ArtefactKind
    module: str  # it has `open_runner(model, run)`, and `describe()` for `doctor`


# Modules are named, since each needs an extra, and some lie above this package.
BACKENDS = {
    "onnxruntime": Backend("onnx", "yoloship.runtime.backends.onnx_runtime"),
    "tensorrt": Backend("engine", "yoloship.runtime.backends.tensorrt_engine"),
    "pytorch": Backend("graph", "yoloship.model.backends.pytorch"),
}
_WEIGHTS_READER = "yoloship.model.load"


def open_runner(model: Any, run: RunOptions = AUTO, options: ModelOptions = NO_OPTIONS) -> Runner:
    """Open a path, a `Model`, an `OnnxModel` or an `Engine`. `options` go with a path."""
    with explain_missing_extras():
        if isinstance(model, str | os.PathLike):
            model = _read(Path(model), options)
        kinds: dict[type, ArtefactKind] = {OnnxModel: "onnx", Engine: "engine"}
        kind = kinds.get(type(model), "graph")
        (backend,) = (backend for backend in BACKENDS.values() if backend.runs == kind)
        return require(backend.module).open_runner(model, run)


def _read(path: Path, options: ModelOptions) -> object:
    if (kind := artefact_kind(path)) == "graph":
        return require(_WEIGHTS_READER).load_for_inference(path, options)
    if kind == "onnx" and options.manifest is not None:
        raise ModelError(f"{path}: --manifest applies only to a plan that another tool built.")
    return open_onnx(path, options) if kind == "onnx" else open_engine(path, options)
