"""The input size of a PyTorch file, which its network does not hold, from its training run."""

import logging
from contextlib import suppress
from pathlib import Path

from yoloship.artefact.foreign_yaml import read_yaml_tree
from yoloship.artefact.manifest import MAX_CANVAS_SIDE, Canvas, Manifest
from yoloship.errors import ModelError
from yoloship.files import read_text
from yoloship.model.architectures import COCO_CLASSES
from yoloship.model.importers.side_files import MAX_TEXT_BYTES
from yoloship.model.importers.torch_file import open_torch_file

_SIZE_COLUMN = 7  # of the results, which have a line for each epoch

log = logging.getLogger(__name__)


def trained_size(path: Path, manifest: Manifest) -> tuple[Canvas, str] | None:
    """The size and what says so; None if nothing does."""
    run = path.absolute().parent
    run = run.parent if run.name == "weights" else run
    with open_torch_file(path) as file:
        results = file.content.get("training_results") if isinstance(file.content, dict) else None
    # The file's own word comes first, since files get copied into other runs' folders.
    for side, origin in (
        (_size_in_results(results), "its training results"),
        (_size_in_options(run / "opt.yaml"), str(run / "opt.yaml")),
        (_size_in_results(_text_of(run / "results.txt")), str(run / "results.txt")),
    ):
        if side.isdecimal() and len(side) < 6 and 0 < int(side) <= MAX_CANVAS_SIDE:
            stride = max(level.stride for level in manifest.levels)
            return Canvas.parse(int(side) + -int(side) % stride), origin  # as its trainer rounds
    return (manifest.canvas, "the stock COCO models") if _is_stock(path, manifest.names) else None


def _size_in_results(text: object) -> str:
    """Multi-scale training logs a random size for each epoch, so they must all agree."""
    rows = [line.split() for line in text.splitlines()] if isinstance(text, str) else []
    sizes = [row[_SIZE_COLUMN] for row in rows if len(row) > _SIZE_COLUMN]
    return sizes[0] if len(set(sizes)) == 1 else ""


def _size_in_options(file: Path) -> str:
    if not file.is_file():
        return ""
    try:
        options, _ = read_yaml_tree(file, ModelError, MAX_TEXT_BYTES, text_only=True)
    except ModelError as error:
        log.warning("%s", error)
        return ""
    size = options.get("img_size") if isinstance(options, dict) else None
    return str(size[0] if isinstance(size, list) and size else size)  # training's, then testing's


def _text_of(file: Path) -> str:
    with suppress(ModelError):
        return read_text(file, ModelError, MAX_TEXT_BYTES)
    return ""


def _is_stock(path: Path, names: tuple[str, ...]) -> bool:
    named = (names[0], names[-1]) == ("person", "toothbrush")
    unnamed = names[0] == "0" and path.name.lower().startswith("yolov7")
    return len(names) == COCO_CLASSES and (named or unnamed)
