"""Export to the formats that hold a model unchanged: our checkpoint, and Darknet's files."""

import tempfile
from pathlib import Path

from yoloship.artefact.manifest import Manifest
from yoloship.artefact.options import ModelOptions
from yoloship.errors import ModelError, ParityError, YoloshipError
from yoloship.files import PathLike, refuse_to_overwrite, write_together
from yoloship.model.checkpoint import load_training_state, save_checkpoint
from yoloship.model.importers.darknet_writer import write_darknet
from yoloship.model.load import load_model


def write_weights(source: PathLike, options: ModelOptions, target: Path) -> Manifest:
    """Write the files, and move them into place only if they read back as the same model."""
    if _holds_a_run(target):
        raise YoloshipError(f"{target} holds a run that can be resumed. Choose another --out.")
    model = load_model(source, options)
    write = write_darknet if target.suffix.lower() == ".weights" else save_checkpoint
    with tempfile.TemporaryDirectory() as folder:
        write(model, trial := Path(folder, target.name))
        if load_model(trial).sha256() != model.sha256():
            raise ParityError(f"{source}: it does not read back the same, so nothing was written.")
        files = {target.with_name(path.name): path.read_bytes() for path in Path(folder).iterdir()}
    refuse_to_overwrite(files, [target])  # --out names the weights only
    write_together(files)
    return model.manifest


def _holds_a_run(path: Path) -> bool:
    try:
        return path.is_file() and load_training_state(path) is not None
    except ModelError:
        return False
