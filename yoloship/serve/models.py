"""Name and open the models to serve."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from yoloship.errors import YoloshipError
from yoloship.files import PathLike
from yoloship.runtime.detector import Detector

Models = PathLike | Sequence[PathLike] | Mapping[str, PathLike | Detector]
_OF_ONE_FILE = ("cfg", "names", "anchors", "manifest")


def open_models(models: Models, options: dict[str, Any], stack: ExitStack) -> dict[str, Detector]:
    """`options` are `Detector`'s. The stack closes what is opened here."""
    named = _named(models)
    for option in _OF_ONE_FILE:
        if options.get(option) and len(named) > 1:
            raise YoloshipError(
                f"--{option} describes one model. Export each to ONNX first, and serve those."
            )
    detectors = {}
    for name, model in named.items():
        if not isinstance(model, Detector):
            model = stack.enter_context(Detector(model, **options))
        # The first call compiles and allocates. No client should wait for that, or find it broken.
        model(np.zeros((32, 32, 3), np.uint8))
        detectors[name] = model
    return detectors


def _named(models: Models) -> dict[str, PathLike | Detector]:
    pairs: list[tuple[str, PathLike | Detector]]
    if isinstance(models, Mapping):
        pairs = list(models.items())
    else:
        several = [models] if isinstance(models, str | os.PathLike) else models
        pairs = [_name_and_path(os.fspath(model)) for model in several]
    if not pairs:
        raise YoloshipError("Give at least one model to serve.")
    names = [name for name, _ in pairs]
    for name in names:
        if not name.strip(".") or "/" in name or not name.isprintable():
            raise YoloshipError(f"{name!r} cannot name a model in a URL. Write NAME=FILE.")
        if names.count(name) > 1:
            raise YoloshipError(f"Two models are named '{name}'. Name them: NAME=FILE.")
    return dict(pairs)


def _name_and_path(argument: str) -> tuple[str, Path]:
    """`NAME=FILE`, or a file, which is named by its stem."""
    name, equals, path = argument.partition("=")
    if equals and "/" not in name and not Path(argument).exists():
        return name, Path(path).expanduser()  # shells leave a ~ after the sign as it is
    return Path(argument).stem, Path(argument)
