"""What a model file does not say itself: the user's options, and defaults where there are none."""

import logging
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from yoloship.artefact.manifest import Canvas, Manifest, Size
from yoloship.errors import ModelError, YoloshipError
from yoloship.files import PathLike, read_text

MAX_NAMES_BYTES = 4 << 20
MAX_ANCHORS_BYTES = 1 << 20
_WORD = re.compile(r"[^\s,;\[\]]+")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelOptions:
    size: Size | None = None  # canvas: 640 or "WIDTHxHEIGHT"
    cfg: PathLike | None = None  # a Darknet .cfg, or the .yaml of a bare state dict
    names: PathLike | None = None  # text file, one class name a line
    anchors: PathLike | None = None  # text file, comma-separated width,height pairs
    manifest: PathLike | None = None  # for a plan built by another tool: its source ONNX file

    def __post_init__(self) -> None:
        for name in ("cfg", "names", "anchors", "manifest"):
            if not isinstance(value := getattr(self, name), str | os.PathLike | None):
                raise YoloshipError(f"{name} takes a file's path, not a {type(value).__name__}.")


NO_OPTIONS = ModelOptions()


def read_names(file: PathLike, error_type: type[YoloshipError] = ModelError) -> tuple[str, ...]:
    """One name a line; blank lines and surrounding spaces do not count."""
    lines = read_text(Path(file), error_type, MAX_NAMES_BYTES).split("\n")
    if names := tuple(name for line in lines if (name := line.strip())):
        return names
    raise error_type(f"{file}: lists no class names.")


def read_anchors(file: PathLike, counts: Sequence[int]) -> list[tuple[tuple[float, float], ...]]:
    """Width,height pairs in pixels, finest level first; `counts` has each level's number."""
    text = read_text(Path(file), ModelError, MAX_ANCHORS_BYTES).strip()
    needed = 2 * sum(counts)
    # bubbliiiing reads the first line alone; people also write a line a level.
    if len(words := _WORD.findall(text.partition("\n")[0])) != needed:
        words = _WORD.findall(text)
    try:
        sides = [float(word) for word in words]
    except ValueError as error:
        cause = str(error)[:200]
        raise ModelError(f"{file}: write anchors as comma-separated numbers: {cause}.") from error
    if len(sides) != needed or not all(0 < side < math.inf for side in sides):
        raise ModelError(
            f"{file}: {len(sides)} numbers, but the model needs {needed} positive ones: "
            "width,height for each anchor, finest level first."
        )
    pairs = zip(sides[::2], sides[1::2], strict=True)
    return [tuple(next(pairs) for _ in range(count)) for count in counts]


def renamed(manifest: Manifest, file: PathLike | None) -> Manifest:
    if file is None:
        return manifest
    if len(names := read_names(file)) != len(manifest.names):
        raise ModelError(
            f"{file}: {len(names)} names, but the model has {len(manifest.names)} classes."
        )
    return msgspec.structs.replace(manifest, names=names)


def default_canvas(level_count: int) -> Canvas:
    return Canvas.parse(1280 if level_count >= 4 else 640)


def log_default_canvas(source: PathLike, canvas: Canvas) -> None:
    log.info("%s records no input size: using %s. Choose another with --size.", source, canvas)


def numbered_names(count: int) -> tuple[str, ...]:
    return tuple(str(index) for index in range(count))
