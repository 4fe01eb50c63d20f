"""Divide the user's images between calibration and the gate, so that none serves both."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from yoloship.data.dataset import Dataset
from yoloship.data.load import image_paths, open_dataset
from yoloship.data.records import Split, spread
from yoloship.errors import DataError
from yoloship.files import PathLike, sha256_of

CALIBRATION_IMAGES, GATE_IMAGES = 128, 500  # at most
CALIBRATION_SHARE = 3  # with one pool of images, one in this many calibrates
MIN_GATE_IMAGES = 20  # with fewer, the interval of the loss is itself not to be trusted
_SPLIT_ORDER = {"train": -1, "test": 1, "val": 2}

log = logging.getLogger(__name__)


class Samples(NamedTuple):
    calibration: list[Path]
    gate: list[Path]
    labels: Split | None  # of the gate's images, in their order


def choose_samples(data: PathLike | None, images: PathLike | None = None) -> Samples:
    """Training images calibrate and validation images gate. A single pool is divided."""
    if data is None:
        raise DataError(
            "INT8 and FP8 are calibrated on images like those that the model will see. "
            "Give a dataset or a folder of images with --data."
        )
    labelled, training = None, []
    if dataset := _labelled(data, images):
        # The split least likely to have been trained on gates, and the most likely calibrates.
        names = sorted(dataset.split_names, key=lambda name: _SPLIT_ORDER.get(name, 0))
        if len(names) > 1 and names[-1] not in ("val", "test"):  # all are trained on, in part
            trained, labelled = dataset.training_splits()
            training = trained.paths
        else:
            labelled = dataset.evaluation_split(names[-1] if len(names) > 1 else None)
            training = dataset.read(names[0])[0].paths
    pool = labelled.paths if labelled else image_paths(data, images)
    calibration = spread(sorted(set(training) - set(pool)), CALIBRATION_IMAGES)
    gate = _unused(pool, calibration)
    if divided := not (calibration and gate):
        calibration = spread(pool[::CALIBRATION_SHARE], CALIBRATION_IMAGES)
        gate = _unused(pool, calibration)
    if len(gate) < MIN_GATE_IMAGES:
        needed = MIN_GATE_IMAGES * CALIBRATION_SHARE // (CALIBRATION_SHARE - 1)
        remedy = f"Give at least {needed}, since one in {CALIBRATION_SHARE} calibrates"
        if labelled and not divided:
            remedy = f"Add images to split '{labelled.name}', or give a folder of unlabelled ones"
        raise DataError(
            f"{data}: the accuracy gate needs {MIN_GATE_IMAGES} distinct images that calibration "
            f"does not use, and has {len(gate)}. {remedy}; a few hundred are best."
        )
    if labelled:
        sample_of = {sample.path: sample for sample in labelled.samples}
        labelled = replace(labelled, samples=[sample_of[path] for path in gate])
    return Samples(calibration, gate, labelled)


def _labelled(data: PathLike, images: PathLike | None) -> Dataset | None:
    try:
        return open_dataset(data, images)
    except DataError:  # `image_paths` raises it again, unless these are plain images
        return None


def _unused(pool: list[Path], calibration: list[Path]) -> list[Path]:
    """A copy of a calibration image under another name counts as used, and other copies once."""
    chosen, contents = set(calibration), set(map(sha256_of, calibration))
    rest = spread([path for path in pool if path not in chosen], GATE_IMAGES)
    distinct: dict[str, Path] = {}
    for path in rest:
        distinct.setdefault(sha256_of(path), path)
    return [path for content, path in distinct.items() if content not in contents]
