"""A run's folder, and the record in it from which the run resumes."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock
import msgspec
import numpy as np
from msgspec import Struct

from yoloship.artefact.stored import read_record
from yoloship.data.records import Split
from yoloship.errors import ModelError, YoloshipError
from yoloship.files import PARTIAL, make_folder
from yoloship.model.checkpoint import (
    TrainingState,
    load_checkpoint,
    load_training_state,
    save_checkpoint,
)
from yoloship.model.graph import Model
from yoloship.train.recipe import Recipe
from yoloship.train.trainer import Counters

FORMAT_VERSION = 1
BEST, LAST = "best.safetensors", "last.safetensors"
METRICS, RESULTS, RECIPE = "metrics.csv", "results.json", "recipe.yaml"
CURVES, PR_CURVES, CONFUSION = "curves.png", "pr_curves.png", "confusion.png"
PREDICTIONS, FIRST_BATCH = "predictions.jpg", "first_batch.jpg"
_FILES = (
    BEST,
    LAST,
    METRICS,
    RESULTS,
    RECIPE,
    CURVES,
    PR_CURVES,
    CONFUSION,
    PREDICTIONS,
    FIRST_BATCH,
)


class Plan(Struct, frozen=True, kw_only=True):
    """What was settled when the run began."""

    model: str
    width: float
    data: str
    images: str | None
    data_sha256: str
    epochs: int
    batch: int
    seed: int
    requested: Recipe
    recipe: Recipe  # `requested`, adapted to the run
    frozen: tuple[str, ...]


class Epoch(Struct):
    """A row of metrics.csv. The losses are means over the epoch; AP is None unless validated."""

    epoch: int  # from 1
    seconds: float  # of training and validation so far
    lr: float
    box_loss: float
    objectness_loss: float
    class_loss: float
    ap: float | None = None
    ap50: float | None = None
    ap75: float | None = None


class RunRecord(Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    plan: Plan
    counters: Counters = msgspec.field(default_factory=Counters)
    history: list[Epoch] = []
    seconds: float = 0.0
    # The unfinished epoch's three loss sums, and how many batches they cover.
    loss_sums: tuple[float, ...] = (0.0, 0.0, 0.0, 0.0)

    @property
    def best(self) -> Epoch | None:
        """The epoch of the highest AP; of equals, the one trained longest."""
        scored = [row for row in reversed(self.history) if row.ap is not None]
        return max(scored, key=lambda row: row.ap or 0.0, default=None)


def fingerprint(*splits: Split) -> str:
    """A hash of classes, file names and labels, which survives a move of the dataset."""
    digest = hashlib.sha256()
    for split in splits:
        digest.update(repr(split.names).encode())
        for sample in split.samples:
            digest.update(repr((sample.path.name, sample.width, sample.height)).encode())
            digest.update(
                sample.xyxy.tobytes() + sample.class_id.tobytes() + sample.crowd.tobytes()
            )
    return digest.hexdigest()


def refuse_to_overwrite(out: Path) -> None:
    if found := next((name for name in _FILES if (out / name).exists()), None):
        raise YoloshipError(
            f"{out} holds an earlier run ({found}). Choose another --out, or add --resume to "
            "continue that run."
        )


@contextmanager
def claimed(out: Path) -> Iterator[None]:
    """Keep a second run out of the folder. The lock dies with the process."""
    make_folder(out)
    lock = filelock.FileLock(out / ".lock")
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout as error:
        raise YoloshipError(f"{out}: another run is writing here. Choose another --out.") from error
    try:
        for leftover in out.glob(f".*{PARTIAL}.safetensors"):  # of a run killed as it wrote
            leftover.unlink()
        yield
    finally:
        lock.release()


def save_run(out: Path, model: Model, record: RunRecord, tensors: dict[str, np.ndarray]) -> None:
    save_checkpoint(model, out / LAST, TrainingState(msgspec.json.encode(record).decode(), tensors))


def load_run(out: Path) -> tuple[Model, RunRecord, dict[str, np.ndarray]]:
    path = out / LAST
    if not path.is_file():
        raise YoloshipError(f"{path}: no such file, so there is no run to resume.")
    if (state := load_training_state(path)) is None:
        raise ModelError(f"{path}: it holds no training state. Give it as --model to start anew.")
    record = read_record(state.json, RunRecord, FORMAT_VERSION, f"{path}: unusable training state")
    return load_checkpoint(path), record, state.tensors
