"""The interface behind `Detector`, and its form with letterbox, decode and NMS on the CPU."""

import time
from collections.abc import Iterator, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np

from yoloship.artefact.manifest import Manifest
from yoloship.runtime.decode import Floats, Survivors, candidates_of, objectness_floor, survivors_of
from yoloship.runtime.detections import Detections, Settings
from yoloship.runtime.images import load_image
from yoloship.runtime.letterbox import letterbox_batch
from yoloship.runtime.nms import nms


class Runner(Protocol):
    """Images to boxes on one device. Calls take at most `manifest.batch.max` images."""

    manifest: Manifest
    backend: str  # such as "onnxruntime"
    device: str  # such as "cpu" or "cuda:0"
    device_name: str

    def detect(self, images: Sequence[Any], settings: Settings) -> list[Detections]: ...

    def run_network(self, batch: Floats) -> list[Floats]:
        """The network alone, on (N, 3, height, width) RGB in 0 to 1."""

    def time_stages(self, images: Sequence[Any], settings: Settings) -> dict[str, float]:
        """Seconds that each stage of one `detect` takes."""

    def close(self) -> None: ...


class HostNetwork(Protocol):
    """A network that takes and returns NumPy arrays."""

    manifest: Manifest
    backend: str

    def run(self, batch: Floats) -> list[Floats]: ...


@runtime_checkable
class SparseNetwork(HostNetwork, Protocol):
    """One that can leave out the cells whose raw objectness is not over a floor."""

    def survivors(self, batch: Floats, floor: float) -> list[Survivors]: ...


class CpuRunner:
    device = "cpu"
    device_name = "CPU"

    def __init__(self, network: HostNetwork) -> None:
        self._network = network
        self._sparse = network if isinstance(network, SparseNetwork) else None
        self.manifest = network.manifest
        self.backend = network.backend

    def detect(self, images: Sequence[Any], settings: Settings) -> list[Detections]:
        found: list[Detections] = []
        for _ in self._stages(images, settings, found):
            pass
        return found

    def run_network(self, batch: Floats) -> list[Floats]:
        return [output[: len(batch)] for output in self._network.run(self._padded(batch))]

    def time_stages(self, images: Sequence[Any], settings: Settings) -> dict[str, float]:
        return time_each(self._stages(images, settings, []))

    def close(self) -> None:
        del self._network, self._sparse

    def _padded(self, batch: Floats) -> Floats:
        self.manifest.batch.check(len(batch))
        if (missing := self.manifest.batch.min - len(batch)) > 0:
            return np.concatenate([batch, np.zeros((missing, *batch.shape[1:]), batch.dtype)])
        return batch

    def _stages(
        self, images: Sequence[Any], settings: Settings, found: list[Detections]
    ) -> Iterator[str]:
        """Fill `found`, yielding the name of each stage as it ends."""
        manifest = self.manifest
        floors = settings.floors(manifest)
        floor = objectness_floor(float(floors.min()), manifest)
        batch, placements = letterbox_batch([load_image(image) for image in images], manifest)
        yield "letterbox"
        if self._sparse is None:
            by_image = zip(*self.run_network(batch), strict=True)
            yield "network"
            survivors = [survivors_of(list(maps), manifest, floor) for maps in by_image]
        else:
            survivors = self._sparse.survivors(self._padded(batch), floor)[: len(batch)]
            yield "network"
        candidates = [candidates_of(each, manifest, floors, settings) for each in survivors]
        yield "decode"
        for boxes, at in zip(candidates, placements, strict=True):
            found.append(nms(boxes, settings).in_source(at, manifest.names))
        yield "nms"


def time_each(stages: Iterator[str]) -> dict[str, float]:
    """Seconds from each yielded name's predecessor to it."""
    seconds = {}
    start = time.perf_counter()
    for stage in stages:
        end = time.perf_counter()
        seconds[stage], start = end - start, end
    return seconds
