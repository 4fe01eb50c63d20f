"""The one way to run a network, so that what is proved is what ships."""

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from hashlib import sha256
from importlib.util import find_spec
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
from yoloship.errors import DeviceError, ModelError
from yoloship.extras import explain_missing_extras, require
from yoloship.runtime.backends.fastest import open_fastest, usable
from yoloship.runtime.runner import AUTO, Runner, RunOptions


class Backend(NamedTuple):
    runs: ArtefactKind
    module: str  # it has `open_runner(model, run)`, and `describe()` for `doctor`
    package: str | None = None  # `auto` passes over it where this is not installed
    bf16: bool = False


# Modules are named, since each needs an extra, and some lie above this package. The first backend
# for each kind of file is its reference.
BACKENDS = {
    "onnxruntime": Backend("onnx", "yoloship.runtime.backends.onnx_runtime", "onnxruntime"),
    "openvino": Backend("onnx", "yoloship.runtime.backends.openvino_cpu", "openvino", bf16=True),
    "tensorrt": Backend("engine", "yoloship.runtime.backends.tensorrt_engine"),
    "pytorch": Backend("graph", "yoloship.model.backends.pytorch"),
}
_WEIGHTS_READER, _ONNX_WRITER = "yoloship.model.load", "yoloship.export.onnx.writer"
_KINDS: dict[type, ArtefactKind] = {OnnxModel: "onnx", Engine: "engine"}  # or a `Model`
_IN_WORDS = {"onnx": "ONNX files and weights", "engine": "engines", "graph": "weights"}


@explain_missing_extras()
def open_runner(model: Any, run: RunOptions = AUTO, options: ModelOptions = NO_OPTIONS) -> Runner:
    """Open a path, a `Model`, an `OnnxModel` or an `Engine`. `options` go with a path."""
    path = Path(model) if isinstance(model, str | os.PathLike) else None
    kind = artefact_kind(path) if path else _KINDS.get(type(model), "graph")
    names = backends_for(kind, run)
    model = _read(path, options) if path else model
    if kind == "graph" and BACKENDS[names[0]].runs == "onnx":
        model = OnnxModel(require(_ONNX_WRITER).to_onnx(model), model.manifest, path or "The model")
    if path and isinstance(model, OnnxModel):
        run = replace(run, cache_key=sha256(model.proto.SerializeToString()).hexdigest())
    if len(names) == 1:
        return _open(names[0], model, run)
    return open_fastest(
        {name: partial(_open, name, model, run) for name in names}, run, _installations(names)
    )


def open_each(model: OnnxModel, run: RunOptions) -> Iterator[Runner]:
    """Every backend that `open_runner` could choose here, for checks that must hold on all."""
    return usable({name: partial(_open, name, model, run) for name in backends_for("onnx", run)})


def backends_for(kind: ArtefactKind, run: RunOptions) -> list[str]:
    """The one that `run` names, or those among which `auto` chooses."""
    kinds = (kind, "onnx") if kind == "graph" else (kind,)  # weights become ONNX in memory
    able = [name for name, backend in BACKENDS.items() if backend.runs in kinds]
    if run.backend == "auto":
        names = [name for name in able if BACKENDS[name].runs == kind]
    elif run.backend not in BACKENDS:
        raise DeviceError(f"Unknown backend '{run.backend}': use auto, {', '.join(BACKENDS)}.")
    elif run.backend not in able:
        runs = _IN_WORDS[BACKENDS[run.backend].runs]
        raise DeviceError(
            f"Backend {run.backend} runs {runs} only. For this model, use {' or '.join(able)}."
        )
    else:
        names = able = [run.backend]
    if run.precision == "bf16" and not (names := [name for name in able if BACKENDS[name].bf16]):
        raise DeviceError(f"bf16 is for FP32 models on backend openvino, not {' or '.join(able)}.")
    installed = [name for name in names if find_spec(BACKENDS[name].package or "yoloship")]
    return (installed if run.form == "tuned" else []) or names[:1]


@explain_missing_extras()
def _open(name: str, model: object, run: RunOptions) -> Runner:
    return require(BACKENDS[name].module).open_runner(model, run)


def _installations(names: list[str]) -> list[float]:
    """When each was installed, which unlike its version needs no import."""
    specs = [find_spec(BACKENDS[name].package or "yoloship") for name in names]
    specs.append(find_spec(__name__))
    return [Path(spec.origin).stat().st_mtime for spec in specs if spec and spec.origin]


def _read(path: Path, options: ModelOptions) -> object:
    if (kind := artefact_kind(path)) == "graph":
        return require(_WEIGHTS_READER).load_for_inference(path, options)
    if kind == "onnx" and options.manifest is not None:
        raise ModelError(f"{path}: --manifest applies only to a plan that another tool built.")
    return open_onnx(path, options) if kind == "onnx" else open_engine(path, options)
