"""What a user may say about a model file that the file does not say itself."""

import os
from dataclasses import dataclass

from yoloship.artefact.manifest import Size
from yoloship.errors import YoloshipError
from yoloship.files import PathLike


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
