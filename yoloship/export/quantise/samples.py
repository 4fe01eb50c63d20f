"""Divide the user's images between calibration and the gate, so that none serves both."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypeVar

from yoloship.data.dataset import Dataset
from yoloship.data.load import image_paths, open_dataset
from yoloship.data.records import Split
from yoloship.errors import DataError
from yoloship.files import PathLike, sha256_of

CALIBRATION_IMAGES, GATE_IMAGES = 128, 500  # at most
CALIBRATION_SHARE = 3  # with one pool of images, one in this many calibrates
FEW_GATE_IMAGES = 50

Item = TypeVar("Item")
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
    labelled, calibration = None, []
    if dataset := _labelled(data, images):
        labelled = dataset.evaluation_split(
            "val" if "val" in dataset.split_names else _only(dataset)
        )
        others = [name for name in dataset.split_names if name != labelled.name]
        for name in sorted(others, key=lambda name: name != "train")[:1]:
            calibration = [sample.path for sample in dataset.read(name)[0].samples]
    pool = [sample.path for sample in labelled.samples] if labelled else image_paths(data, images)
    calibration = spread(calibration or pool[::CALIBRATION_SHARE], CALIBRATION_IMAGES)

    chosen, contents = set(calibration), set(map(sha256_of, calibration))
    rest = spread([path for path in pool if path not in chosen], GATE_IMAGES)
    gate = [path for path in rest if sha256_of(path) not in contents]
    if not gate:
        raise DataError(
            f"{data}: calibration takes every distinct image, and none is left to measure the "
            f"loss on. Give more: {CALIBRATION_IMAGES + FEW_GATE_IMAGES} are plenty."
        )
    if len(gate) < FEW_GATE_IMAGES:
        log.warning("Only %d images are left to measure the loss on, so it is rough.", len(gate))
    if labelled:
        sample_of = {sample.path: sample for sample in labelled.samples}
        labelled = replace(labelled, samples=[sample_of[path] for path in gate])
    return Samples(calibration, gate, labelled)


def spread(items: Sequence[Item], limit: int) -> list[Item]:
    """At most `limit`, evenly spaced, since neighbours are often frames of one scene."""
    count = min(limit, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def _labelled(data: PathLike, images: PathLike | None) -> Dataset | None:
    try:
        return open_dataset(data, images)
    except DataError:  # `image_paths` raises it again, unless these are plain images
        return None


def _only(dataset: Dataset) -> str | None:
    """Without `val`: None for a lone split, else the one that is least likely trained on."""
    names = dataset.split_names
    return (
        None if len(names) == 1 else max(names, key=lambda name: (name == "test", name != "train"))
    )
