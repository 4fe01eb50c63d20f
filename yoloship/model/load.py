"""Open anything that the command line calls MODEL and that has a graph."""

from collections.abc import Sequence
from pathlib import Path

from yoloship.errors import ModelError
from yoloship.files import PathLike
from yoloship.model.architectures import ARCHITECTURES, build_model, numbered_names
from yoloship.model.checkpoint import load_checkpoint
from yoloship.model.graph import Model
from yoloship.runtime.manifest import Canvas
from yoloship.runtime.options import NO_OPTIONS, ModelOptions


def has_weights(source: PathLike) -> bool:
    """False for a source that only describes a network."""
    return str(source).lower() not in ARCHITECTURES


def load_model(source: PathLike, options: ModelOptions = NO_OPTIONS) -> Model:
    """Open a weight file. A source without weights gets seeded ones."""
    if not has_weights(source):
        model = build_model(str(source).lower(), numbered_names(80))
    elif not Path(source).is_file():
        raise ModelError(f"{source}: no such file. Built-in models: {', '.join(ARCHITECTURES)}.")
    else:
        model = load_checkpoint(Path(source))
    if options.size is not None:
        model = model.with_manifest(canvas=Canvas.parse(options.size))
    return model


def load_for_training(
    source: PathLike, options: ModelOptions, names: Sequence[str], width: float, seed: int
) -> tuple[Model, frozenset[str]]:
    """A model with these classes to start training from, and the keys that hold loaded weights."""
    canvas = None if options.size is None else Canvas.parse(options.size)
    model = build_model(str(source).lower(), names, canvas=canvas, width=width, seed=seed)
    return model, frozenset()
