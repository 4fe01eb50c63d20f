"""The one record type that every dataset format is read into."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

Item = TypeVar("Item")


@dataclass(frozen=True, eq=False, slots=True)
class Sample:
    """One labelled image. It holds no pixels."""

    path: Path
    width: int  # of the upright image
    height: int
    xyxy: NDArray[np.float64]  # (N, 4) pixels of the upright image
    class_id: NDArray[np.int32]  # (N,) index into the dataset's names
    crowd: NDArray[np.bool_]  # (N,) regions that are neither trained on nor scored
    difficult: NDArray[np.bool_] | None = None  # (N,) VOC: trained on, but neither hit nor miss
    area: NDArray[np.float64] | None = None  # (N,) COCO: the mask's, which its size ranges use
    # COCO: the labels before any repair. They are the ones scored, as pycocotools would.
    published: "Sample | None" = None
    signature: int = 0  # of the file's length and last bytes: copies share it, few others do


@dataclass(frozen=True, eq=False)
class Split:
    """The labelled images of one part of a dataset, such as `train` or `val`."""

    name: str
    names: tuple[str, ...]  # the classes, the same in every split of a dataset
    samples: list[Sample]

    @property
    def paths(self) -> list[Path]:
        return [sample.path for sample in self.samples]


def spread(items: Sequence[Item], limit: int) -> list[Item]:
    """At most `limit`, evenly spaced, since neighbours are often frames of one scene."""
    count = min(limit, len(items))
    return [items[index * len(items) // count] for index in range(count)]
