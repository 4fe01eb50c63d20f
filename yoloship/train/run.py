"""`yoloship train`."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import torch

from yoloship.artefact.manifest import MAX_BATCH, Canvas, Size
from yoloship.artefact.options import ModelOptions
from yoloship.data.load import open_dataset
from yoloship.data.metrics import Metrics
from yoloship.data.records import Split
from yoloship.errors import DataError, DeviceError, YoloshipError
from yoloship.files import PathLike
from yoloship.model.checkpoint import load_checkpoint
from yoloship.model.graph import Model, count_parameters
from yoloship.model.load import load_for_training
from yoloship.threads import usable_cores
from yoloship.train import folder, report, start
from yoloship.train.folder import Epoch, Plan, RunRecord
from yoloship.train.loop import Loop
from yoloship.train.processes import Team, join_team
from yoloship.train.recipe import Recipe, adapted, changed, load_recipe
from yoloship.train.validate import validate

DEFAULT_EPOCHS, DEFAULT_BATCH = 100, 16
MAX_EPOCHS, MAX_WORKERS = 1_000_000, 256
GPU_WORKERS = 8

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainResult:
    best: Path
    last: Path
    metrics: Metrics | None  # of `best`; under torchrun, in the first process only
    history: list[Epoch]

    def to_dict(self) -> dict[str, Any]:
        """Plain data, as `yoloship train --json` prints it."""
        paths = {"best": str(self.best), "last": str(self.last), "epochs": len(self.history)}
        return paths | (self.metrics.to_dict() if self.metrics else {})


def train(
    model: PathLike | None,
    data: PathLike | None,
    out: PathLike,
    *,
    epochs: int | None = None,
    size: Size | None = None,
    batch: int | None = None,
    seed: int | None = None,
    resume: bool = False,
    width: float | None = None,
    device: str = "auto",
    images: PathLike | None = None,
    cfg: PathLike | None = None,
    names: PathLike | None = None,
    anchors: PathLike | None = None,
    recipe: PathLike | None = None,
    set: Mapping[str, object] | None = None,
    freeze: int | None = None,
    patience: int | None = None,
    workers: int | None = None,
) -> TrainResult:
    """Train `model` on `data`, and leave checkpoints and results in the folder `out`.

    `set` changes settings of the `recipe`. With `resume`, whatever is None comes from the saved
    run; `epochs` may grow and the data may have moved, but nothing else may differ.
    """
    out = Path(out)
    _check_range("epochs", epochs, 1, MAX_EPOCHS)
    _check_range("batch", batch, 1, MAX_BATCH)
    _check_range("seed", seed, 0, 2**63 - 1)
    _check_range("workers", workers, 0, MAX_WORKERS)
    shortcuts = {"freeze": freeze, "patience": patience, "anchors": "keep" if anchors else None}
    changes: dict[str, object] = {k: value for k, value in shortcuts.items() if value is not None}
    changes.update(set or {})
    requested = load_recipe(recipe or "auto", changes)

    with join_team(device) as team, _only_leader_speaks(team), ExitStack() as stack:
        if resume:
            start_model, record, tensors = folder.load_run(out)
            plan = record.plan
            requested = requested if recipe else changed(plan.requested, changes)
            _check_unchanged(
                start_model, plan, model, size, requested, width=width, batch=batch, seed=seed
            )
            data, images = data or plan.data, images or (None if data else plan.images)
            splits = _splits_of_run(plan, data, images)
            record.plan = _continued(plan, data, images, epochs)
        else:
            if model is None or data is None:
                raise YoloshipError("Give --model and --data, or --resume to continue a run.")
            folder.refuse_to_overwrite(out)
            # The held-out images do not follow --seed: `eval` must find the same ones.
            splits = open_dataset(data, images).training_splits()
            epochs, batch = epochs or DEFAULT_EPOCHS, batch or DEFAULT_BATCH
            seed, width = seed or 0, 1.0 if width is None else width
            options = ModelOptions(size, cfg, names, anchors)
            start_model, loaded = load_for_training(model, options, splits[0].names, width, seed)
            new_heads = start.has_new_heads(start_model, loaded)
            start_model = start.with_suitable_anchors(
                start_model, new_heads, splits[0], requested, seed
            )
            if new_heads and requested.data_priors:
                start_model = start.with_data_priors(start_model, splits[0])
            counts = len(splits[0].samples), len(splits[1].samples)
            plan = Plan(
                model=str(model),
                width=width,
                **_location(data, images),
                data_sha256=folder.fingerprint(*splits),
                epochs=epochs,
                batch=batch,
                seed=seed,
                requested=requested,
                recipe=adapted(requested, *counts, batch, epochs, fine_tuning=bool(loaded)),
                frozen=start.frozen_nodes(start_model, loaded, requested.freeze),
            )
            record, tensors = RunRecord(plan=plan), {}

        _check_batch(start_model, plan.batch, team)
        if team.leads:
            stack.enter_context(folder.claimed(out))
            if not resume:  # again: another run may have ended while the data was read
                folder.refuse_to_overwrite(out)
        loop = Loop(start_model, record, splits, out, team)
        if resume:
            loop.trainer.restore(record.counters, tensors)
        del tensors
        _announce(start_model, record, splits, loop, team)
        try:
            loop.run(_default_workers(team) if workers is None else workers)
        except torch.OutOfMemoryError as error:
            raise DeviceError(
                f"{team.device} is out of memory. Lower --batch or --size."
            ) from error
        metrics = _finish(loop, record, splits[1], out, team) if team.leads else None
        team.anyone(False)  # so that the files exist when any process returns
    return TrainResult(out / folder.BEST, out / folder.LAST, metrics, record.history)


def _check_range(option: str, value: int | None, least: int, most: int) -> None:
    if value is not None and not least <= value <= most:
        raise YoloshipError(f"--{option} must be {least} to {most:,}, not {value}.")


def _check_batch(model: Model, batch: int, team: Team) -> None:
    team.share(batch)
    if batch == team.size and model.manifest.grid(model.manifest.levels[-1]) == (1, 1):
        raise YoloshipError("Batch norm needs more than one cell: raise --size or --batch.")


def _check_unchanged(
    saved: Model,
    plan: Plan,
    model: PathLike | None,
    size: Size | None,
    recipe: Recipe,
    **numbers: float | None,
) -> None:
    """Refuse to resume with other settings than the run began with."""
    pairs: dict[str, tuple[object, object]] = {
        f"--{name}": (getattr(plan, name), value) for name, value in numbers.items()
    }
    pairs["--size"] = saved.manifest.canvas, None if size is None else Canvas.parse(size)
    if model is not None and Path(model).name != folder.LAST:
        pairs["--model"] = Path(plan.model).name.lower(), Path(model).name.lower()
    for name, value in msgspec.structs.asdict(recipe).items():
        if value != getattr(plan.recipe, name):
            pairs[name] = getattr(plan.requested, name), value
    for name, (before, now) in pairs.items():
        if now is not None and now != before:
            raise YoloshipError(
                f"The run began with {name} {'automatic' if before is None else before}, so it "
                f"cannot resume with {now}. To change it, start a new run from its weights: "
                f"--model DIR/{folder.LAST}."
            )


def _splits_of_run(plan: Plan, data: PathLike, images: PathLike | None) -> tuple[Split, Split]:
    """The images and labels that the run began with, even if 0.1.0 chose them."""
    refusal = None
    try:
        splits = open_dataset(data, images).training_splits()
        if folder.fingerprint(*splits) == plan.data_sha256:
            return splits
    except DataError as error:
        refusal = error
    with suppress(DataError):
        splits = open_dataset(data, images, legacy=True).training_splits()
        if folder.fingerprint(*splits) == plan.data_sha256:
            logger.warning(
                "The run continues with the images and classes that it began with. A new run "
                f"would read {data} differently; `yoloship inspect` shows how."
            )
            return splits
    raise refusal or DataError(
        f"{data}: its images or labels are not those that the run began with. Start a new run "
        f"from its weights: --model DIR/{folder.LAST}."
    )


def _continued(plan: Plan, data: PathLike, images: PathLike | None, epochs: int | None) -> Plan:
    epochs = epochs or plan.epochs
    if epochs < plan.epochs:
        raise YoloshipError(f"The run is planned for {plan.epochs} epochs; --epochs may only grow.")
    if epochs > plan.epochs:
        logger.info(f"The schedule is stretched from {plan.epochs} to {epochs} epochs.")
    return msgspec.structs.replace(plan, epochs=epochs, **_location(data, images))


def _location(data: PathLike, images: PathLike | None) -> dict[str, Any]:
    return {"data": str(Path(data).absolute()), "images": images and str(Path(images).absolute())}


def _default_workers(team: Team) -> int:
    """On a CPU the network needs every core, and augmentation is a small part of a step."""
    if team.device.type == "cpu":
        return 0
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return usable_cores(GPU_WORKERS * processes) // processes


def _announce(
    model: Model, record: RunRecord, splits: tuple[Split, Split], loop: Loop, team: Team
) -> None:
    plan, manifest = record.plan, model.manifest
    precision = str(loop.trainer.dtype).removeprefix("torch.")
    where = f"{team.device.type} in {team.size} processes" if team.size > 1 else team.device
    logger.info(
        f"Training {manifest.architecture} ({count_parameters(model):,} parameters) at "
        f"{manifest.canvas} on {where}, {precision}: {len(splits[0].samples):,} images, "
        f"{len(manifest.names)} classes, {plan.epochs} epochs, batch {plan.batch}, "
        f"{plan.recipe.optimizer}. Validating on {len(splits[1].samples):,} images every "
        f"{plan.recipe.validate_every} epoch(s)."
    )
    if loop.trainer.step:
        logger.info(f"Resuming after step {loop.trainer.step:,} of {loop.batches.steps:,}.")
    if plan.recipe.mixup and not plan.recipe.mosaic:
        logger.warning("mixup blends mosaics, so it does nothing while mosaic is 0.")


def _finish(loop: Loop, record: RunRecord, split: Split, out: Path, team: Team) -> Metrics:
    best = loop.best or validate(load_checkpoint(out / folder.BEST), split, team.device)
    report.write_results(out, record, best, split, loop.batches.make(0))
    metrics, point = best.metrics, best.metrics.best_f1
    logger.info(report.class_table(metrics))
    logger.info(
        f"{out / folder.BEST}: AP {metrics.ap:.3f}, AP50 {metrics.ap50:.3f}. The best F1, "
        f"{point.f1:.3f}, is at --conf {point.conf:.2f}. Curves and pictures are beside it."
    )
    return metrics


@contextmanager
def _only_leader_speaks(team: Team) -> Iterator[None]:
    package = logging.getLogger("yoloship")
    level = package.level
    package.setLevel(level if team.leads else logging.ERROR)
    try:
        yield
    finally:
        package.setLevel(level)
