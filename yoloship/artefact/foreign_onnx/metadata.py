"""What Ultralytics' exporter writes into a file's metadata. Its values are Python literals."""

import ast
from pathlib import Path

import onnx

from yoloship.artefact.manifest import Canvas
from yoloship.artefact.options import MAX_NAMES_BYTES
from yoloship.errors import ModelError


class Metadata:
    def __init__(self, proto: onnx.ModelProto, path: Path) -> None:
        self._entries, self._path = {each.key: each.value for each in proto.metadata_props}, path
        self.task = self._entries.get("task", "detect")
        self.end2end = {"True": True, "False": False}.get(self._entries.get("end2end", ""))

    def names(self, classes: int) -> tuple[str, ...] | None:
        if "names" not in self._entries:
            return None
        listed = self._literal("names")
        by_id = dict(enumerate(listed)) if isinstance(listed, list) else listed
        if not (
            isinstance(by_id, dict)
            and by_id.keys() == set(range(classes))
            and all(isinstance(name, str | int) for name in by_id.values())
        ):
            raise ModelError(
                f"{self._path}: its metadata does not name its {classes} classes, from 0 up. "
                "Give them with --names."
            )
        return tuple(str(by_id[index]) for index in range(classes))

    def canvas(self) -> Canvas | None:
        match self._literal("imgsz"):
            case [int(height), int(width)]:
                return Canvas(width, height)
        return None

    def _literal(self, key: str) -> object:
        text = self._entries.get(key, "")
        try:
            return ast.literal_eval(text) if len(text) <= MAX_NAMES_BYTES else None
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return None
