"""The text files that hold what a weight file does not: class names and anchors."""

import logging
from pathlib import Path

from msgspec.structs import replace

from yoloship.artefact.options import read_anchors, renamed
from yoloship.errors import ModelError
from yoloship.files import PathLike
from yoloship.model.graph import Model

MAX_TEXT_BYTES = 1 << 20  # of a .cfg or .yaml file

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
    old = model.manifest.levels
    anchors = read_anchors(file, [len(level.anchors) for level in old])
    levels = tuple(replace(level, anchors=own) for level, own in zip(old, anchors, strict=True))
    return model.with_manifest(levels=levels)
