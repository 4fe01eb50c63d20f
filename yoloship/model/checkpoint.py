"""Checkpoints: float32 safetensors with the graph and the manifest as JSON metadata."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from yoloship.artefact.manifest import METADATA_KEY, Manifest
from yoloship.errors import ModelError
from yoloship.files import write_atomically
from yoloship.model.graph import DarknetSource, Graph, Model, check_model, weight_shapes

_GRAPH_KEY = "yoloship.graph"
_DARKNET_KEY = "yoloship.darknet"
_TRAINING_KEY = "yoloship.training"
_TRAINING_PREFIX = "training/"


class TrainingState(NamedTuple):
    """What resuming needs besides the model. The trainer gives it meaning."""

    json: str
    tensors: dict[str, np.ndarray]


def save_checkpoint(model: Model, path: Path, training: TrainingState | None = None) -> None:
    metadata = {
        METADATA_KEY: model.manifest.to_json(),
        _GRAPH_KEY: msgspec.json.encode(model.graph).decode(),
    }
    tensors: dict[str, np.ndarray] = dict(model.weights)
    if model.darknet:
        metadata[_DARKNET_KEY] = msgspec.json.encode(model.darknet).decode()
    if training:
        metadata[_TRAINING_KEY] = training.json
        tensors |= {_TRAINING_PREFIX + key: value for key, value in training.tensors.items()}
    # safetensors writes an array's memory as it lies, whatever its strides.
    contiguous = {key: np.asarray(value, order="C") for key, value in tensors.items()}
    write_atomically(path, save(contiguous, metadata))


def load_checkpoint(path: Path) -> Model:
    with _opened(path) as (file, metadata):
        manifest = Manifest.from_json(metadata[METADATA_KEY], path)
        try:
            graph = msgspec.json.decode(metadata[_GRAPH_KEY], type=Graph)
            source = metadata.get(_DARKNET_KEY, "null")
            darknet = msgspec.json.decode(source, type=DarknetSource | None)
            weights = {
                key: file.get_tensor(key).astype(np.float32, copy=False)
                for key in weight_shapes(graph, manifest.canvas)
            }
            model = Model(graph, weights, manifest, darknet)
            check_model(model)
        # NumPy has no bfloat16, hence the TypeError.
        except (msgspec.DecodeError, ModelError, RecursionError, TypeError) as error:
            raise ModelError(f"{path}: damaged checkpoint: {error}") from error
    return model


def load_training_state(path: Path) -> TrainingState | None:
    with _opened(path) as (file, metadata):
        if _TRAINING_KEY not in metadata:
            return None
        keys = [key for key in list(file.keys()) if key.startswith(_TRAINING_PREFIX)]
        tensors = {key.removeprefix(_TRAINING_PREFIX): file.get_tensor(key) for key in keys}
        return TrainingState(metadata[_TRAINING_KEY], tensors)


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, dict[str, str]]]:
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if not metadata.keys() >= {METADATA_KEY, _GRAPH_KEY}:
                raise ModelError(f"{path}: a safetensors file, but not a yoloship checkpoint.")
            yield file, metadata
    except SafetensorError as error:
        raise ModelError(f"{path}: truncated or damaged checkpoint: {error}") from error
