"""What every backend gives, and its form with letterbox, decode and NMS on the CPU."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, get_args

import numpy as np

from yoloship.artefact.manifest import Manifest, Precision
from yoloship.errors import ModelError
from yoloship.runtime.decode import Floats, Survivors, candidates_of, objectness_floor, survivors_of
from yoloship.runtime.detections import Detections, Settings
from yoloship.runtime.images import load_image
from yoloship.runtime.letterbox import Canvases, as_floats, letterbox
from yoloship.runtime.nms import nms


@dataclass(frozen=True)
class RunOptions:
    """Where and how to run a network."""

    backend: str = "auto"
    device: str = "auto"
    precision: Precision | None = None  # None: the artefact's own, and FP32 for weights
    # `tuned` is what ships. A reference is `plain`, with no rewrite or kernel of ours, or
    # `literal`, with none of the backend's fusions either.
    form: Literal["tuned", "plain", "literal"] = "tuned"

    def __post_init__(self) -> None:
        if self.precision not in (None, *(known := get_args(Precision))):
            raise ModelError(f"Unknown precision '{self.precision}': use {', '.join(known)}.")


AUTO, ON_CPU = RunOptions(), RunOptions(device="cpu")
PLAIN, LITERAL = RunOptions(device="cpu", form="plain"), RunOptions(device="cpu", form="literal")


class Runner(Protocol):
    """Images to boxes on one device. Calls take at most `manifest.batch.max` images."""

    manifest: Manifest
    backend: str  # such as "onnxruntime"
    device: str  # such as "cpu" or "cuda:0"
    device_name: str

    def detect(self, images: Sequence[Any], settings: Settings) -> list[Detections]: ...

    def run_network(self, canvases: Canvases) -> list[Floats]:
        """The network alone."""

    def time_stages(self, images: Sequence[Any], settings: Settings) -> dict[str, float]:
        """Seconds that each stage of one `detect` takes."""

    def close(self) -> None: ...


class CpuNetwork:
    """A network that takes and returns NumPy arrays. A backend supplies `run`."""

    manifest: Manifest
    backend: str

    def prepare(self, canvases: Canvases) -> np.ndarray:
        """The batch that `run` takes."""
        return as_floats(canvases)

    def run(self, batch: np.ndarray) -> list[Floats]:
        raise NotImplementedError

    def survivors(self, batch: np.ndarray, floor: float) -> list[Survivors]:
        """Each image's cells whose raw objectness is over `floor`."""
        by_image = zip(*self.run(batch), strict=True)
        return [survivors_of(list(maps), self.manifest, floor) for maps in by_image]


class CpuRunner:
    device = "cpu"
    device_name = "CPU"

    def __init__(self, network: CpuNetwork) -> None:
        self._network = network
        self.manifest, self.backend = network.manifest, network.backend

    def detect(self, images: Sequence[Any], settings: Settings) -> list[Detections]:
        found: list[Detections] = []
        for _ in self._stages(images, settings, found):
            pass
        return found

    def run_network(self, canvases: Canvases) -> list[Floats]:
        outputs = self._network.run(self._prepared(canvases))
        return [output[: len(canvases)].astype(np.float32, copy=False) for output in outputs]

    def time_stages(self, images: Sequence[Any], settings: Settings) -> dict[str, float]:
        return time_each(self._stages(images, settings, []))

    def close(self) -> None:
        del self._network

    def _prepared(self, canvases: Canvases) -> np.ndarray:
        self.manifest.batch.check(len(canvases))
        if (missing := self.manifest.batch.min - len(canvases)) > 0:
            canvases = np.pad(canvases, [(0, missing), (0, 0), (0, 0), (0, 0)])
        return self._network.prepare(canvases)

    def _stages(
        self, images: Sequence[Any], settings: Settings, found: list[Detections]
    ) -> Iterator[str]:
        """Fill `found`, yielding the name of each stage as it ends."""
        manifest = self.manifest
        floors = settings.floors(manifest)
        floor = objectness_floor(float(floors.min()), manifest)
        canvases, placements = letterbox([load_image(image) for image in images], manifest)
        batch = self._prepared(canvases)
        yield "letterbox"
        survivors = self._network.survivors(batch, floor)[: len(images)]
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
