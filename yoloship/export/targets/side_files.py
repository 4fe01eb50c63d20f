"""Write a model's config and label files with it, replacing only what an export wrote."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from yoloship.artefact.manifest import Manifest
from yoloship.artefact.reader import read_manifest
from yoloship.errors import YoloshipError

Generator = Callable[[Path, Manifest], dict[Path, str]]  # from a model's path and manifest


class SideFiles(NamedTuple):
    new: dict[Path, bytes]
    stale: list[Path]  # an earlier export's, which would describe the new model wrongly


def plan_side_files(generate: Generator, model: Path, manifest: Manifest) -> SideFiles:
    """A file is an export's if it is, to the byte, what the model now at that path generates."""
    new = {path: text.encode() for path, text in generate(model, manifest).items()}
    try:
        before = read_manifest(model) if model.is_file() else None
        earlier = generate(model, before) if before and before.host else {}
    except YoloshipError:
        earlier = {}
    ours = {path for path, text in earlier.items() if _holds(path, text.encode())}
    for path, content in new.items():
        if path.exists() and path not in ours and not _holds(path, content):
            raise YoloshipError(
                f"{path} exists already, and is edited or not an export's. "
                "Move it away, or choose another --out."
            )
    return SideFiles(new, sorted(ours - set(new)))


def _holds(path: Path, content: bytes) -> bool:
    return path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content
