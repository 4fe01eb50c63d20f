"""Class names from a text file."""

from pathlib import Path

import msgspec

from yoloship.artefact.manifest import Manifest
from yoloship.errors import ModelError, YoloshipError
from yoloship.files import PathLike, read_text

MAX_NAMES_BYTES = 4 << 20


def read_names(file: PathLike, error_type: type[YoloshipError] = ModelError) -> tuple[str, ...]:
    """One name a line; blank lines and surrounding spaces do not count."""
    lines = read_text(Path(file), error_type, MAX_NAMES_BYTES).split("\n")
    if names := tuple(name for line in lines if (name := line.strip())):
        return names
    raise error_type(f"{file}: lists no class names.")


def renamed(manifest: Manifest, file: PathLike | None) -> Manifest:
    if file is None:
        return manifest
    if len(names := read_names(file)) != len(manifest.names):
        raise ModelError(
            f"{file}: {len(names)} names, but the model has {len(manifest.names)} classes."
        )
    return msgspec.structs.replace(manifest, names=names)
