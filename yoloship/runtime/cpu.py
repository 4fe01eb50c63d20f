"""Images to boxes with letterbox, decode and NMS on the CPU, on one stream or several."""

import threading
from collections.abc import Generator, Sequence
from contextlib import closing
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from yoloship.artefact.manifest import Manifest
from yoloship.runtime.decode import Floats, Survivors, candidates_of, objectness_floor, survivors_of
from yoloship.runtime.detections import Detections, Settings
from yoloship.runtime.images import load_image
from yoloship.runtime.letterbox import Canvases, Letterbox, as_floats
from yoloship.runtime.nms import nms
from yoloship.runtime.runner import time_each

MAX_STREAMS = 4  # each holds a network's activations, and all share the interpreter
CROWDED_CALLS = 16  # streams take a moment to open, which a short job would not win back
LINGER = 3  # calls that still count as crowded, since the others may be between two images


class CpuNetwork:
    """A network over NumPy arrays, for one thread at a time. A backend supplies `run`."""

    manifest: Manifest
    backend: str
    threads = 1  # those that `split` can share out
    batch: int | None = None  # the one size that it takes, if not any in the manifest's range

    def prepare(self, canvases: Canvases) -> np.ndarray:
        """The batch that `run` takes."""
        return as_floats(canvases)

    def run(self, batch: np.ndarray) -> list[Floats]:
        """The next run may overwrite the result."""
        raise NotImplementedError

    def survivors(self, batch: np.ndarray, floor: float) -> list[Survivors]:
        """Each image's cells whose raw objectness is over `floor`."""
        by_image = zip(*self.run(batch), strict=True)
        return [survivors_of(list(maps), self.manifest, floor) for maps in by_image]

    def split(self, count: int) -> Sequence["CpuNetwork"]:
        """Networks that run side by side, each on its share of the threads."""
        raise NotImplementedError


class _Stream(NamedTuple):
    network: CpuNetwork
    letterbox: Letterbox
    lock: threading.Lock


class CpuRunner:
    """A lone call gets every thread. Calls that crowd each other get a share of them each.

    That raises throughput, since threads no longer wait for each other after each layer, and one
    image's letterbox and NMS overlap another's network.
    """

    device = "cpu"
    device_name = "CPU"

    def __init__(self, network: CpuNetwork) -> None:
        self._network, self.manifest, self.backend = network, network.manifest, network.backend
        self.streams = max(n for n in range(1, MAX_STREAMS + 1) if network.threads % n == 0)
        self._alone = self._stream_of(network)
        self._crowded: list[_Stream] = []
        self._thresholds = lru_cache(maxsize=8)(partial(_thresholds, self.manifest))
        self._counting = threading.Lock()
        self._callers: set[int] = set()  # by thread, so that one left by Ctrl-C goes again
        self._crowded_calls = self._lingering = 0

    def detect(self, images: Sequence[Any], settings: Settings) -> list[Detections]:
        found: list[Detections] = []
        try:
            self._callers.add(threading.get_ident())
            with closing(self._stages(images, settings, found)) as stages:  # it holds a lock
                for _ in stages:
                    pass
        finally:
            self._callers.discard(threading.get_ident())
        return found

    def run_network(self, canvases: Canvases) -> list[Floats]:
        parts = []
        network, _, lock = self._stream()
        with lock:
            for part in self._parts(canvases):
                padding = 0, max(self.manifest.batch.min - len(part), 0)
                outputs = network.run(network.prepare(np.pad(part, [padding, *[(0, 0)] * 3])))
                parts.append([output[: len(part)].astype(np.float32) for output in outputs])
        return [np.concatenate(outputs) for outputs in zip(*parts, strict=True)]

    def time_stages(self, images: Sequence[Any], settings: Settings) -> dict[str, float]:
        return time_each(self._stages(images, settings, []))

    def close(self) -> None:
        del self._network, self._alone, self._crowded

    def _parts(self, images: Any) -> list[Any]:
        self.manifest.batch.check(len(images))
        step = self._network.batch or len(images)
        return [images[start : start + step] for start in range(0, len(images), step)]

    def _stages(
        self, images: Sequence[Any], settings: Settings, found: list[Detections]
    ) -> Generator[str, None, None]:
        """Fill `found`, yielding the name of each stage as it ends."""
        manifest = self.manifest
        settings, floors, floor = self._thresholds(settings)
        for part in self._parts([load_image(image) for image in images]):
            network, letterbox, lock = self._stream()
            with lock:
                canvases, placements = letterbox(part, manifest.batch.min)
                batch = network.prepare(canvases)
                yield "letterbox"
                survivors = network.survivors(batch, floor)[: len(part)]
            yield "network"
            candidates = [candidates_of(each, manifest, floors, settings) for each in survivors]
            yield "decode"
            for boxes, at in zip(candidates, placements, strict=True):
                found.append(nms(boxes, settings).in_source(at, manifest.names))
            yield "nms"

    def _stream(self) -> _Stream:
        """The one to run on, once its lock is held."""
        with self._counting:
            crowded = len(self._callers) > self.streams // 2 > 0
            self._lingering = LINGER if crowded else self._lingering - 1
            if self._lingering <= 0:
                return self._alone
            self._crowded_calls += 1
            if self._crowded_calls >= CROWDED_CALLS and not self._crowded:
                self._crowded = list(map(self._stream_of, self._network.split(self.streams)))
            free = (stream for stream in self._crowded if not stream.lock.locked())
            return next(free, self._alone)

    def _stream_of(self, network: CpuNetwork) -> _Stream:
        return _Stream(network, Letterbox(self.manifest), threading.Lock())


def _thresholds(manifest: Manifest, settings: Settings) -> tuple[Settings, Floats, float]:
    """The settings for this model; the floors of each class's score and of the raw objectness."""
    floors = settings.floors(manifest)
    return settings.applied_to(manifest), floors, objectness_floor(float(floors.min()), manifest)
