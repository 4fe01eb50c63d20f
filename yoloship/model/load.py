"""Open anything that the command line calls MODEL and that has a graph."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from yoloship.artefact.manifest import Canvas
from yoloship.artefact.options import (
    NO_OPTIONS,
    ModelOptions,
    log_default_canvas,
    read_names,
    renamed,
)
from yoloship.artefact.reader import artefact_kind
from yoloship.errors import ModelError
from yoloship.files import PathLike
from yoloship.model.architectures import ARCHITECTURES, COCO_CLASSES, check_width, describe
from yoloship.model.checkpoint import load_checkpoint
from yoloship.model.graph import Model, check_model, weight_shapes
from yoloship.model.importers import darknet_weights
from yoloship.model.importers.side_files import with_anchors, with_names_beside
from yoloship.model.importers.torch_weights import read_torch_weights
from yoloship.model.importers.trained_size import trained_size
from yoloship.model.importers.yolov7_yaml import read_yaml
from yoloship.model.initialise import fill_missing_weights
from yoloship.model.passes.fuse import fuse
from yoloship.model.passes.rewrite import optimise
from yoloship.model.reclass import with_classes

ModelFormat = Literal[
    "built-in", "YOLOv7 YAML", "Darknet cfg", "Darknet weights", "PyTorch", "checkpoint"
]

_DESCRIPTIONS: dict[str, ModelFormat] = {
    ".yaml": "YOLOv7 YAML",
    ".yml": "YOLOv7 YAML",
    ".cfg": "Darknet cfg",
}
_WEIGHT_FILES: dict[str, ModelFormat] = {
    ".safetensors": "checkpoint",
    ".pt": "PyTorch",
    ".pth": "PyTorch",
}
# The options, besides --size and --names, that each kind of source takes.
_OPTIONS: dict[ModelFormat, tuple[str, ...]] = {
    "built-in": ("anchors",),
    "YOLOv7 YAML": ("anchors",),
    "Darknet cfg": ("anchors",),
    "Darknet weights": ("cfg",),
    "PyTorch": ("cfg", "anchors"),  # the reader refuses those that its file has no use for
    "checkpoint": (),
}

log = logging.getLogger(__name__)


def has_weights(source: PathLike) -> bool:
    """False for a source that only describes a network."""
    return not (
        str(source).lower() in ARCHITECTURES or Path(source).suffix.lower() in _DESCRIPTIONS
    )


def source_kind(source: PathLike) -> ModelFormat:
    """What a source is: by its name, or failing that by its first bytes."""
    path, suffix = Path(source), Path(source).suffix.lower()
    if str(source).lower() in ARCHITECTURES:
        return "built-in"
    if not path.is_file():
        found = "a folder, not a model" if path.is_dir() else "no such file"
        raise ModelError(f"{source}: {found}. Built-in models: {', '.join(ARCHITECTURES)}.")
    with path.open("rb") as file:
        start = file.read(32)
    if start.startswith(b"version https://git-lfs"):
        raise ModelError(f"{path}: a Git LFS pointer, not the file itself. Run 'git lfs pull'.")
    if kind := _DESCRIPTIONS.get(suffix):
        return kind
    if start[8:10] == b'{"':
        return "checkpoint"
    if start.startswith((b"PK\x03\x04", b"\x80\x02")):
        return "PyTorch"
    if kind := _WEIGHT_FILES.get(suffix):
        return kind
    if darknet_weights.is_darknet_name(path) or start.startswith(b"\0\0\0\0"):
        return "Darknet weights"
    if artefact_kind(path) != "graph":
        raise ModelError(
            f"{path}: an exported network cannot be trained or turned back into weights. "
            "Give the file that it was exported from."
        )
    known = ", ".join([*_WEIGHT_FILES, ".weights", *_DESCRIPTIONS, ".onnx", ".engine"])
    raise ModelError(f"{path}: not a model. A model's file ends in {known}.")


def load_model(source: PathLike, options: ModelOptions = NO_OPTIONS) -> Model:
    """Open a weight file. A source without weights gets seeded ones."""
    model = _open(source, options)
    if not has_weights(source):
        model = fill_missing_weights(model)
    elif missing := _missing_tensors(model):
        raise ModelError(
            f"{source}: its weights end before {missing[0].rpartition('.')[0]}. It is truncated, "
            "or a backbone, which can only start a training."
        )
    return _checked(model, source)


def load_for_inference(source: PathLike, options: ModelOptions) -> Model:
    if not has_weights(source):
        raise ModelError(f"{source} has no weights. Train it first, or give a weight file.")
    return optimise(fuse(load_model(source, options)))


def records_size(source: PathLike, options: ModelOptions) -> bool:
    """False for weights whose size would be a guess."""
    if source_kind(source) != "PyTorch":
        return True
    path = Path(source)
    return trained_size(path, read_torch_weights(path, options).manifest) is not None


def load_for_training(
    source: PathLike, options: ModelOptions, names: Sequence[str], width: float, seed: int
) -> tuple[Model, frozenset[str]]:
    """A model with these classes to start training from, and the keys that hold loaded weights."""
    model = _open(source, options, len(names), width)
    if model.weights and (missing := _missing_tensors(model)):
        first = missing[0].rpartition(".")[0]
        log.info("%s holds a backbone: layers from %s on start afresh.", source, first)
    model, loaded = with_classes(model, names, seed)
    return _checked(model, source), loaded


def _open(
    source: PathLike, options: ModelOptions, classes: int | None = None, width: float = 1.0
) -> Model:
    """The model with whichever of its weights the source holds: all, some or none."""
    kind, path = source_kind(source), Path(source)
    for option in ("cfg", "anchors", "manifest"):
        if getattr(options, option) is not None and option not in _OPTIONS[kind]:
            raise ModelError(f"{source}: --{option} does not apply to this model ({kind}).")
    check_width(width)
    if width != 1 and kind not in ("built-in", "YOLOv7 YAML"):
        raise ModelError(f"{source}: --width applies to built-in models and YAML files only.")
    canvas = None if options.size is None else Canvas.parse(options.size)
    if options.names is not None and not has_weights(source):
        classes = classes or len(read_names(options.names))

    if kind == "built-in":
        model = describe(str(source).lower(), classes or COCO_CLASSES, width)
    elif kind == "YOLOv7 YAML":
        model = read_yaml(path, classes, width)
    elif kind == "Darknet cfg":
        model = darknet_weights.read_cfg(path, canvas).model
    elif kind == "Darknet weights":
        cfg = Path(options.cfg or darknet_weights.find_cfg(path))
        model = darknet_weights.read_weights(path, darknet_weights.read_cfg(cfg, canvas))
        if options.names is None:
            model = with_names_beside(model, path, cfg)
    elif kind == "PyTorch":
        model = read_torch_weights(path, options)
    else:
        model = load_checkpoint(path)

    if canvas is None and kind == "PyTorch" and (found := trained_size(path, model.manifest)):
        log.info("%s: size %s, from %s.", path, *found)
        canvas = found[0]
    if canvas is None and kind in ("PyTorch", "YOLOv7 YAML"):
        log_default_canvas(path, model.manifest.canvas)
    if options.anchors is not None:
        model = with_anchors(model, options.anchors)
    names = renamed(model.manifest, options.names).names
    return model.with_manifest(names=names, canvas=canvas or model.manifest.canvas)


def _missing_tensors(model: Model) -> list[str]:
    keys = weight_shapes(model.graph, model.manifest.canvas)
    return [key for key in keys if key not in model.weights]


def _checked(model: Model, source: PathLike) -> Model:
    try:
        check_model(model)
    except ModelError as error:
        raise ModelError(f"{source}: {error}.") from error
    return model
