"""The epochs: steps, validation, checkpoints, early stopping and a clean stop on a signal."""

import logging
import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from yoloship.data.records import Split
from yoloship.model.checkpoint import save_checkpoint
from yoloship.model.graph import Model, check_model
from yoloship.train import report
from yoloship.train.batches import Batches, Sources
from yoloship.train.folder import BEST, Epoch, RunRecord, save_run
from yoloship.train.processes import Team
from yoloship.train.trainer import Trainer
from yoloship.train.validate import Validation, validate

MAX_SAVING_SHARE = 0.01  # of the time, spent on checkpoints of epochs that are not validated
PROGRESS_STEPS = 10  # between reads of the loss, each of which waits for the device

logger = logging.getLogger(__name__)


class Loop:
    def __init__(
        self, model: Model, record: RunRecord, splits: tuple[Split, Split], out: Path, team: Team
    ) -> None:
        plan = record.plan
        self._record, self._out, self._team, self._validation_split = record, out, team, splits[1]
        self._share = team.share(plan.batch)
        self._sources = Sources(splits[0].samples, model.manifest)
        self.batches = Batches(
            self._sources,
            model.manifest,
            plan.recipe,
            batch=plan.batch,
            epochs=plan.epochs,
            seed=plan.seed,
            share=self._share,
        )
        self.trainer = Trainer(
            model,
            plan.recipe,
            team,
            batch=plan.batch,
            per_epoch=self.batches.per_epoch,
            steps=self.batches.steps,
            frozen=frozenset(plan.frozen),
        )
        self.best: Validation | None = None  # if this process has seen the best epoch
        self._sums = torch.tensor(record.loss_sums, dtype=torch.float64, device=team.device)
        self._next_save = 0.0
        self._started = time.perf_counter() - record.seconds

    def run(self, workers: int) -> None:
        """Train to the end. A signal saves the run and raises KeyboardInterrupt."""
        trainer, team, per_epoch = self.trainer, self._team, self.batches.per_epoch
        plan = self._record.plan
        if team.anyone(self._out_of_patience()):
            return
        stream = self.batches.stream(trainer.step, workers, pin=team.device.type == "cuda")
        bar = tqdm(
            total=self.batches.steps,
            initial=trainer.step,
            unit="step",
            disable=None if team.leads else True,
            smoothing=0.05,
        )
        redirect = logging_redirect_tqdm([] if bar.disable else [logging.getLogger("yoloship")])
        with _stop_requests() as stop, closing(stream), bar, redirect:
            for batch in stream:
                terms = trainer.learn(batch)
                counted = torch.nn.functional.pad(terms, (0, 1), value=1)
                self._sums += torch.where(terms.isfinite().all(), counted, 0)
                bar.update()
                if not bar.disable and (trainer.step - 1) % PROGRESS_STEPS == 0:
                    epoch = f"epoch {math.ceil(trainer.step / per_epoch)}/{plan.epochs}"
                    bar.set_description(f"{epoch}, loss {terms.sum():.3f}")
                if trainer.step % per_epoch == 0:
                    self._end_epoch()
                    if team.anyone(self._out_of_patience()):
                        logger.info(f"No better AP for {plan.recipe.patience} epochs: stopping.")
                        return
                resumable = not trainer.pending and trainer.step < self.batches.steps
                if resumable and team.anyone(stop.is_set()):
                    self._sums = team.average(self._sums)
                    self._save()
                    logger.warning(
                        f"Saved. Continue with: yoloship train --resume --out {self._out}"
                    )
                    raise KeyboardInterrupt

    def _end_epoch(self) -> None:
        record, plan = self._record, self._record.plan
        *sums, count = self._team.average(self._sums).tolist()
        self._sums.zero_()
        if not self._team.leads:
            return
        box, objectness, classes = (value / count if count else 0.0 for value in sums)
        number = self.trainer.step // self.batches.per_epoch
        row = Epoch(number, 0.0, self.trainer.lr, box, objectness, classes)
        record.history.append(row)
        if not count and number < plan.epochs:  # nothing was learnt, so the checkpoints stay
            logger.warning(f"Epoch {number}/{plan.epochs}: every loss was NaN or infinite.")
            return
        line = f"Epoch {number}/{plan.epochs}: "
        line += f"box {box:.3f}, objectness {objectness:.3f}, class {classes:.3f}"
        if number % (plan.recipe.validate_every or 1) == 0 or number == plan.epochs:
            self._validate(row)
            line += f"; AP {row.ap:.3f}, AP50 {row.ap50:.3f}"
        row.seconds = round(time.perf_counter() - self._started, 1)
        logger.info(line)
        if row.ap is not None or time.perf_counter() >= self._next_save:
            self._save()

    def _validate(self, row: Epoch) -> None:
        plan = self._record.plan
        chosen = np.random.default_rng(plan.seed).permutation(len(self._sources))
        self.trainer.recalibrate(self._sources.plain_batches(chosen[: plan.recipe.recalibrate]))
        model = self._sound_model()
        result = validate(model, self._validation_split, self._team.device)
        row.ap, row.ap50, row.ap75 = result.metrics.ap, result.metrics.ap50, result.metrics.ap75
        if self._record.best is row:
            save_checkpoint(model, self._out / BEST)
            self.best = result

    def _out_of_patience(self) -> bool:
        history, patience = self._record.history, self._record.plan.recipe.patience
        scored = [row for row in history if row.ap]  # a run that is still at 0 has not peaked
        if not patience or not scored or history[-1].ap is None:
            return False
        return history[-1].epoch - max(scored, key=lambda row: row.ap or 0.0).epoch >= patience

    def _save(self) -> None:
        if not self._team.leads:
            return
        record, start = self._record, time.perf_counter()
        record.counters, tensors = self.trainer.state()
        record.seconds, record.loss_sums = start - self._started, tuple(self._sums.tolist())
        save_run(self._out, self._sound_model(), record, tensors)
        report.write_log(self._out, record)
        self._next_save = start + (time.perf_counter() - start) / MAX_SAVING_SHARE

    def _sound_model(self) -> Model:
        """The averaged model. One that holds NaN raises before it can replace a good file."""
        model = self.trainer.averaged_model()
        check_model(model)
        return model


@contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """Turn the first Ctrl-C or SIGTERM into a flag. A second one acts as it normally would."""
    stop = threading.Event()
    on_main_thread = threading.current_thread() is threading.main_thread()
    signals = [signal.SIGINT, signal.SIGTERM] if on_main_thread else []
    previous = {number: signal.getsignal(number) or signal.SIG_DFL for number in signals}

    def request(number: int, _: object) -> None:
        stop.set()
        signal.signal(number, previous[signal.Signals(number)])

    for number in signals:
        signal.signal(number, request)
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
