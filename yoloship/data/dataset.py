"""A dataset's splits: read on first use, with a held-out part where none is for validation."""

import hashlib
import logging
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from yoloship.data.checks import read_split
from yoloship.data.faults import Fault, stop_if_fatal, summarise
from yoloship.data.formats.layout import WHOLE, canonical_split
from yoloship.data.formats.listing import Listing
from yoloship.data.records import Split
from yoloship.errors import DataError

HELD_OUT_SHARE = 0.2
MAX_HELD_OUT = 5000

logger = logging.getLogger(__name__)


class Dataset:
    """Labelled images in any format. Open one with `open_dataset`."""

    def __init__(self, path: Path, source: Listing, seed: int = 0) -> None:
        self.path, self.format, self.names = path, source.format, source.names
        self.split_names = tuple(source.readers)  # those that the data itself has
        self.faults = source.faults  # those that belong to no one split
        self._source, self._seed = source, seed
        self._read: dict[str, tuple[Split, list[Fault]]] = {}
        self._accepted: set[str] = set()

    def read(self, name: str) -> tuple[Split, list[Fault]]:
        """One of `split_names` as far as it is usable, with its faults. Raises for none."""
        if name not in self._read:
            self._read[name] = read_split(self._source, name, self.path)
        return self._read[name]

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
        if shared := shared_images(train, val):
            logger.warning(
                f"{shared:,} of {len(val.samples):,} validation images are training images too, "
                "so the validation AP will flatter the model."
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
        return self._checked(only)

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
        pool = self._checked(self._pool() or WHOLE)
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
    def _held_out(self) -> set[Path]:
        """Chosen by a hash of each name, so the choice survives a move and another format."""
        samples = self._checked(self._pool() or WHOLE).samples
        # Roboflow names its augmented copies PHOTO.rf.HASH; they must stay on one side.
        photos = [sample.path.stem.partition(".rf.")[0] for sample in samples]
        labelled = {p for p, s in zip(photos, samples, strict=True) if False in s.crowd.tolist()}
        if len(labelled) < 2:
            raise DataError(f"{self.path}: one labelled image is too few to hold any out.")
        share = min(HELD_OUT_SHARE, MAX_HELD_OUT / len(samples))
        chosen = set()
        for names, least in ((labelled, 1), (set(photos) - labelled, 0)):
            ranked = sorted(names, key=lambda name: _digest(f"{self._seed}/{name}"))
            chosen.update(ranked[: max(least, round(share * len(names)))])
        return {s.path for photo, s in zip(photos, samples, strict=True) if photo in chosen}

    def _checked(self, name: str) -> Split:
        split, faults = self.read(name)
        stop_if_fatal(faults, f"{self.path}: split '{name}' cannot be used as it is.")
        if name not in self._accepted:
            for line in summarise(faults if self._accepted else [*self.faults, *faults]):
                logger.warning(f"{name}: {line}")
            self._accepted.add(name)
        return split


def shared_images(first: Split, second: Split) -> int:
    """How many image files are in both splits."""
    return len({str(s.path) for s in first.samples} & {str(s.path) for s in second.samples})


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="replace")).digest()
