"""Training batches. Each is a pure function of the seed and its step, whoever makes it and when.

That is what makes resuming exact, and the data the same for any number of workers and processes.
"""

import math
import signal
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from yoloship.artefact.manifest import Canvas, Manifest
from yoloship.data.records import Sample
from yoloship.errors import YoloshipError
from yoloship.runtime.images import load_image
from yoloship.runtime.letterbox import place
from yoloship.train.augment import Augmenter, Picture, paste
from yoloship.train.candidates import Targets
from yoloship.train.recipe import Recipe

MAX_CACHE_BYTES, MAX_CACHE_IMAGES = 1 << 30, 10_000
PLAIN_BATCH = 16
_ORDER, _SIZE, _SAMPLE = range(3)  # separate random streams


class Batch(NamedTuple):
    images: Tensor  # (B, height, width, 3) uint8 RGB
    targets: Targets


def placed_boxes(sample: Sample, manifest: Manifest) -> tuple[np.ndarray, np.ndarray]:
    """The boxes to train on, in pixels of the resized image, and their classes."""
    at = place(sample.width, sample.height, manifest)
    scale = (at.width / sample.width, at.height / sample.height) * 2
    return sample.xyxy[~sample.crowd] * scale, sample.class_id[~sample.crowd]


class Sources:
    """The images of a split, resized as inference resizes them; a small set stays in memory."""

    def __init__(self, samples: Sequence[Sample], manifest: Manifest) -> None:
        self._samples, self._manifest = samples, manifest
        self._cache: list[Picture] = []
        size = len(samples) * manifest.canvas.width * manifest.canvas.height * 3
        if size <= MAX_CACHE_BYTES and len(samples) <= MAX_CACHE_IMAGES:
            with ThreadPoolExecutor(torch.get_num_threads()) as pool:
                self._cache = list(pool.map(self._read, range(len(samples))))

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> Picture:
        return self._cache[index] if self._cache else self._read(index)

    def plain_batches(self, indices: np.ndarray) -> Iterator[Tensor]:
        """Batches of images on the canvas as inference places them."""
        manifest = self._manifest
        size = np.array([manifest.canvas.width, manifest.canvas.height])
        for part in np.array_split(indices, max(1, len(indices) // PLAIN_BATCH)):
            tiles = [self[index] for index in part]
            corners = [(size - [tile.pixels.shape[1::-1]]) // 2 for tile in tiles]
            placed = [
                paste([tile], at, size, manifest.pad_value)
                for tile, at in zip(tiles, corners, strict=True)
            ]
            if len(placed) > 1:
                yield collate(placed).images

    def _read(self, index: int) -> Picture:
        sample = self._samples[index]
        at = place(sample.width, sample.height, self._manifest)
        pixels = cv2.resize(load_image(sample.path), (at.width, at.height))
        return Picture(np.asarray(pixels, np.uint8), *placed_boxes(sample, self._manifest))


class Batches(Dataset[Batch | YoloshipError]):
    """Item `step` is this process's `share` of that step's `batch` images."""

    def __init__(
        self,
        sources: Sources,
        manifest: Manifest,
        recipe: Recipe,
        *,
        batch: int,
        epochs: int,
        seed: int,
        share: slice = slice(None),
    ) -> None:
        self.per_epoch = math.ceil(len(sources) / batch)
        self.steps = self.per_epoch * epochs
        self._count, self._batch, self._seed, self._share = len(sources), batch, seed, share
        self._manifest, self._recipe = manifest, recipe
        self._augment = Augmenter(
            sources.__getitem__, len(sources), manifest.canvas, manifest.pad_value, recipe
        )

    def __getitem__(self, step: int) -> Batch | YoloshipError:
        try:
            return self.make(step)
        except YoloshipError as error:  # raised in a worker, it would arrive with a traceback
            return error

    def make(self, step: int) -> Batch:
        canvas, zoom = self.view(step)
        mosaic = step < self.steps * (1 - self._recipe.close_mosaic)
        pictures = [
            self._augment(index, canvas, zoom, mosaic, self._random(_SAMPLE, step, position))
            for position, index in list(enumerate(self.indices(step)))[self._share]
        ]
        return collate(pictures)

    def indices(self, step: int) -> list[int]:
        """Each epoch is a new shuffle; its first images also fill up its last batch."""
        epoch, number = divmod(step, self.per_epoch)
        order = self._random(_ORDER, epoch).permutation(self._count)
        positions = np.arange(self._batch) + number * self._batch
        return order[positions % self._count].tolist()

    def view(self, step: int) -> tuple[Canvas, float]:
        """A step's canvas, and the factor by which objects shrink or grow with it."""
        recipe, canvas = self._recipe, self._manifest.canvas
        stride = self._manifest.levels[-1].stride
        growth = min(1.0, (step + 1) / max(1.0, self.steps * (1 - recipe.close_mosaic)))
        grown = recipe.start_size + (1 - recipe.start_size) * growth
        jitter = 1 + recipe.multi_scale * self._random(_SIZE, step).uniform(-1, 1)
        width, height = (
            max(min(side, 2 * stride), round(side * grown * jitter / stride) * stride)
            for side in (canvas.width, canvas.height)
        )
        # A small canvas is half a zoom and half a crop, so objects stay near their final size.
        return Canvas(width, height), math.sqrt(grown) * jitter

    def stream(self, start: int, workers: int, pin: bool) -> Generator[Batch, None, None]:
        loader = DataLoader(
            self,
            batch_size=None,
            sampler=range(start, self.steps),
            num_workers=workers,
            collate_fn=_unchanged,
            pin_memory=pin,
            worker_init_fn=_start_worker,
            generator=torch.Generator(),  # else the loader draws from the caller's global one
        )
        for batch in loader:
            if isinstance(batch, YoloshipError):
                raise batch
            yield batch

    def _random(self, stream: int, number: int, position: int = 0) -> np.random.Generator:
        return np.random.default_rng([self._seed, stream, number, position])


def collate(pictures: Sequence[Picture]) -> Batch:
    images = np.stack([cv2.cvtColor(picture.pixels, cv2.COLOR_BGR2RGB) for picture in pictures])
    xyxy = np.concatenate([picture.xyxy for picture in pictures]) / (images.shape[2:0:-1] * 2)
    image = np.repeat(np.arange(len(pictures)), [len(picture.xyxy) for picture in pictures])
    class_id = np.concatenate([picture.class_id for picture in pictures])
    columns = [image, class_id, (xyxy[:, :2] + xyxy[:, 2:]) / 2, xyxy[:, 2:] - xyxy[:, :2]]
    return Batch(torch.from_numpy(images), np.column_stack(columns).astype(np.float32))


def network_input(images: Tensor, device: torch.device) -> Tensor:
    """(B, H, W, 3) uint8 to (B, 3, H, W) floats, which are then channels-last in memory."""
    return images.to(device, non_blocking=True).permute(0, 3, 1, 2).float().div_(255)


def _unchanged(batch: object) -> object:
    return batch


def _start_worker(_: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the main process's to handle
    cv2.setNumThreads(0)
