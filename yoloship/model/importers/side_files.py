"""The text files that hold what a weight file does not: class names and anchors."""

import logging
import math
import re
from pathlib import Path

from msgspec.structs import replace

from yoloship.artefact.options import renamed
from yoloship.errors import ModelError
from yoloship.files import PathLike, read_text
from yoloship.model.graph import Model

MAX_TEXT_BYTES = 1 << 20  # of a .cfg, .yaml or anchors file
_WORD = re.compile(r"[^\s,;\[\]]+")

log = logging.getLogger(__name__)


def with_names_beside(model: Model, *files: Path) -> Model:
    """Name the classes from `<stem>.names` of a file, or the one list in its folder that fits."""
    beside = sorted({path for file in files for path in file.parent.iterdir()})
    for file in files:
        for path in beside:
            if path.parent == file.parent and path.name.lower() == f"{file.stem}.names".lower():
                return model.with_manifest(names=renamed(model.manifest, path).names)
    fitting = {}
    for path in beside:
        if path.name.lower().endswith((".names", "classes.txt")):
            try:
                fitting[renamed(model.manifest, path).names] = path
            except ModelError:
                continue  # another model's list
    if len(fitting) != 1:
        log.info("%s has no class names: they are numbered. Give them with --names.", files[0])
        return model
    ((names, path),) = fitting.items()
    log.info("Class names from %s.", path)
    return model.with_manifest(names=names)


def with_anchors(model: Model, file: PathLike) -> Model:
    """Take width,height pairs in pixels, finest level first, from a text file."""
    text = read_text(Path(file), ModelError, MAX_TEXT_BYTES).strip()
    needed = 2 * sum(len(level.anchors) for level in model.manifest.levels)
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
    levels = tuple(
        replace(level, anchors=tuple(next(pairs) for _ in level.anchors))
        for level in model.manifest.levels
    )
    return model.with_manifest(levels=levels)
