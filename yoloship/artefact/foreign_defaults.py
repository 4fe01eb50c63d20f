"""Class names and a canvas for model files that record neither."""

import logging

from yoloship.artefact.manifest import Canvas
from yoloship.files import PathLike

log = logging.getLogger(__name__)


def default_canvas(level_count: int) -> Canvas:
    return Canvas.parse(1280 if level_count >= 4 else 640)


def log_default_canvas(source: PathLike, canvas: Canvas) -> None:
    log.info("%s records no input size: using %s. Choose another with --size.", source, canvas)


def numbered_names(count: int) -> tuple[str, ...]:
    return tuple(str(index) for index in range(count))
