"""Export to the formats that hold a model unchanged: our checkpoint, and Darknet's files."""

import tempfile
from contextlib import ExitStack
from pathlib import Path

from yoloship.errors import ParityError
from yoloship.files import PathLike, staged
from yoloship.model.checkpoint import save_checkpoint
from yoloship.model.importers.darknet_writer import write_darknet
from yoloship.model.load import load_model
from yoloship.runtime.manifest import Manifest
from yoloship.runtime.options import ModelOptions


def write_weights(source: PathLike, options: ModelOptions, target: Path) -> Manifest:
    """Write the files, and move them into place only if they read back as the same model."""
    model = load_model(source, options)
    write = write_darknet if target.suffix.lower() == ".weights" else save_checkpoint
    with tempfile.TemporaryDirectory() as folder, ExitStack() as files:
        write(model, trial := Path(folder, target.name))
        if load_model(trial).sha256() != model.sha256():
            raise ParityError(f"{source}: it does not read back the same, so nothing was written.")
        for path in Path(folder).iterdir():
            files.enter_context(staged(target.with_name(path.name))).write_bytes(path.read_bytes())
    return model.manifest
