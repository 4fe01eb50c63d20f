"""Class names and a canvas for model files that record neither."""

import logging
from pathlib import Path

from yoloship.errors import ModelError
from yoloship.files import PathLike, read_text
from yoloship.runtime.manifest import Canvas

MAX_TEXT_BYTES = 1 << 20  # of a .cfg, .yaml, names or anchors file

log = logging.getLogger(__name__)


def default_canvas(level_count: int) -> Canvas:
    return Canvas.parse(1280 if level_count >= 4 else 640)


def log_default_canvas(source: PathLike, canvas: Canvas) -> None:
    log.info("%s records no input size: using %s. Choose another with --size.", source, canvas)


def numbered_names(count: int) -> tuple[str, ...]:
    return tuple(str(index) for index in range(count))


def read_names(file: PathLike, count: int | None = None) -> tuple[str, ...]:
    """One class name a line; `count` is the number of classes that the model has."""
    lines = read_text(Path(file), ModelError, MAX_TEXT_BYTES).split("\n")
    names = tuple(name for line in lines if (name := line.strip()))
    if not names:
        raise ModelError(f"{file}: it holds no class names. Write one a line.")
    if count not in (None, len(names)):
        raise ModelError(
            f"{file}: {len(names)} names (one a line), but the model has {count} classes."
        )
    return names
