"""A dataset's splits: read on first use, with a held-out part where none is for validation."""

import logging
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from yoloship.data.checks import read_split
from yoloship.data.copies import originals
from yoloship.data.faults import Fault, stop_if_fatal, summarise
from yoloship.data.formats.layout import WHOLE, canonical_split
from yoloship.data.formats.listing import Listing
from yoloship.data.holdout import hold_out
from yoloship.data.ledger import Ledger
from yoloship.data.records import Split
from yoloship.errors import DataError

logger = logging.getLogger(__name__)


class Dataset:
    """Labelled images in any format. Open one with `open_dataset`."""

    def __init__(
        self,
        path: Path,
        source: Listing,
        seed: int = 0,
        images: Path | None = None,
        legacy: bool = False,
    ) -> None:
        self.path, self.format, self.names = path, source.format, source.names
        self.split_names = tuple(source.readers)  # those that the data itself has
        self.faults = source.faults  # those that belong to no one split
        self._source, self._seed, self._legacy = source, seed, legacy
        self._ledger = Ledger(source, path, images)
        self._read: dict[str, tuple[Split, list[Fault]]] = {}
        self._accepted: set[str] = set()
        self._listed: dict[str, set[Path]] = {}  # the images of splits that are not checked

    def read(self, name: str) -> tuple[Split, list[Fault]]:
        """One of `split_names` as far as it is usable, with its faults. Raises for none."""
        if name not in self._read:
            self._read[name] = read_split(self._source, name, self.path, self._ledger)
        return self._read[name]

    @cached_property
    def unaccounted(self) -> list[Fault]:
        """A fault for each image and label file that no split uses or reports."""
        reported = list(self.faults)
        for name, read in self._source.readers.items():
            if name in self._read:
                reported += self._read[name][1]
                continue
            with suppress(DataError):  # a split that is not used cannot stop the run
                entries = self._ledger.recorded(read(reported))
                self._listed[name] = {entry.image for entry in entries}
        return self._ledger.audit(reported)

    def split(self, name: str) -> Split:
        """A checked split. `train` and `val` are always what `training_splits` gives."""
        wanted = canonical_split(name)
        held_out_name = self._held_out_name()
        if wanted == held_out_name or (wanted == "train" and self._pool()):
            return self._training_part(wanted)
        if wanted in self.split_names:
            return self._checked(wanted)
        present = [*self.split_names, *(["train"] if self._pool() else []), held_out_name]
        choices = ", ".join(dict.fromkeys(filter(None, present)))
        raise DataError(f"{self.path}: there is no split '{name}'. Choose from: {choices}.")

    def training_splits(self) -> tuple[Split, Split]:
        """The images to train on and those to validate on."""
        if not self._pool():
            raise DataError(f"{self.path}: none of {', '.join(self.split_names)} is for training.")
        train, val = self.split("train"), self.split(self._held_out_name() or "val")
        self._account_for_every_file()
        listed = self._listed | {n: set(s.paths) for n, (s, _) in self._read.items() if n == "test"}
        used = {*train.paths, *val.paths} if listed else set()
        for name, paths in listed.items():
            if aside := len(paths - used):
                logger.info(f"{aside:,} images of split '{name}' are set aside.")
        if shared := originals(val.samples, train.samples):
            logger.warning(
                f"{len(shared):,} of {len(val.samples):,} validation images are training images "
                "too, or copies of them, so the validation AP will flatter the model; first "
                f"{next(iter(shared))}."
            )
        return train, val

    def evaluation_split(self, name: str | None = None) -> Split:
        """The named split; by default the only one, whole, or else `val`."""
        if name is not None or len(self.split_names) > 1:
            return self.split(name or "val")
        (only,) = self.split_names
        if only != "val":
            logger.info(
                f"{self.path} has one split, which is scored whole. For a model trained on it, "
                "--split val scores the part that training held out."
            )
        split = self._checked(only)
        self._account_for_every_file()
        return split

    def _account_for_every_file(self) -> None:
        if not self._legacy:
            stop_if_fatal(self.unaccounted, f"{self.path}: labels would be lost or misread.")
            for line in summarise(self.unaccounted):
                logger.warning(line)

    def _pool(self) -> str | None:
        """The split that training images come from."""
        others = [name for name in self.split_names if name not in ("val", "test")]
        preferred = [name for name in ("train", "trainval", WHOLE) if name in others]
        only = self.split_names if len(self.split_names) == 1 else ()
        return next(iter([*preferred, *others, *only]), None)

    def _held_out_name(self) -> str | None:
        """None if training needs to hold nothing out."""
        if "val" not in self.split_names:
            return "val" if self._pool() else None
        # Training on a lone validation set must not change what `val` means.
        return "holdout" if self._pool() == "val" else None

    def _training_part(self, name: str) -> Split:
        pool = self._pooled
        if held_out_name := self._held_out_name():
            held_out = self._held_out
            if name == held_out_name:
                logger.warning(
                    f"Split '{name}' is {len(held_out):,} of the {len(pool.samples):,} images of "
                    f"'{pool.name}', held out of training (seed {self._seed})."
                )
        elif pool.name == "train":
            return pool
        else:
            held_out = {sample.path for sample in self._checked("val").samples}
        samples = [each for each in pool.samples if (each.path in held_out) != (name == "train")]
        if not samples:
            raise DataError(f"{self.path}: every image of '{pool.name}' is in 'val' too.")
        return replace(pool, name=name, samples=samples)

    @cached_property
    def _pooled(self) -> Split:
        """The training split, with the labelled images that lie outside every split."""
        pool = self._checked(self._pool() or WHOLE)
        extras = (WHOLE,) if self._source.selective else ("trainval", WHOLE)
        for name in () if self._legacy else extras:
            if name == pool.name or name not in self.split_names:
                continue
            # Splits are often cut from a whole that stays in place, and must not get it back.
            others = [self.read(n)[0] for n in ("val", "test") if n in self.split_names]
            placed = [sample for split in (pool, *others) for sample in split.samples]
            samples = self._checked(name, alone=False).samples
            copies = originals(samples, placed)
            fresh = [sample for sample in samples if sample.path not in copies]
            logger.warning(
                f"{len(fresh):,} images of '{name}' join '{pool.name}'; "
                f"{len(copies):,} more are in a split already."
            )
            pool = replace(pool, samples=[*pool.samples, *fresh])
        return pool

    @cached_property
    def _held_out(self) -> set[Path]:
        return hold_out(self._pooled.samples, self._seed, self.path, join_copies=not self._legacy)

    def _checked(self, name: str, alone: bool = True) -> Split:
        split, faults = self.read(name)
        if not alone and not any(len(sample.xyxy) for sample in split.samples):
            # Backgrounds are no split by themselves, but may add to one.
            faults = [fault for fault in faults if fault.file != self.path]
        stop_if_fatal(faults, f"{self.path}: split '{name}' cannot be used as it is.")
        if name not in self._accepted:
            for line in summarise(faults if self._accepted else [*self.faults, *faults]):
                logger.warning(f"{name}: {line}")
            self._accepted.add(name)
        return split
