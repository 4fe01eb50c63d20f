"""What every backend is asked for, and what it gives."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal, Protocol, get_args

from yoloship.artefact.manifest import Manifest, Precision
from yoloship.errors import ModelError, YoloshipError
from yoloship.runtime.decode import Floats
from yoloship.runtime.detections import Detections, Settings
from yoloship.runtime.letterbox import Canvases


@dataclass(frozen=True)
class RunOptions:
    """Where and how to run a network."""

    backend: str = "auto"
    device: str = "auto"
    precision: Precision | None = None  # None: the artefact's own, and FP32 for weights
    threads: int | None = None  # of the CPU; None: one for each core that the process may use
    # `tuned` is what ships. A reference is `plain`, with no rewrite or kernel of ours, or
    # `literal`, with none of the backend's fusions either.
    form: Literal["tuned", "plain", "literal"] = "tuned"
    cache_key: str | None = None  # a hash of the network, under which slow steps may be stored

    def __post_init__(self) -> None:
        if self.precision not in (None, *(known := get_args(Precision))):
            raise ModelError(f"Unknown precision '{self.precision}': use {', '.join(known)}.")
        if not (self.threads is None or (isinstance(self.threads, Integral) and self.threads > 0)):
            raise YoloshipError(f"threads must be a whole number, 1 or more, not {self.threads!r}.")


AUTO, ON_CPU = RunOptions(), RunOptions(device="cpu")
PLAIN, LITERAL = RunOptions(device="cpu", form="plain"), RunOptions(device="cpu", form="literal")


class Runner(Protocol):
    """Images to boxes on one device. Calls take at most `manifest.batch.max` images."""

    manifest: Manifest
    backend: str  # such as "onnxruntime"
    device: str  # such as "cpu" or "cuda:0"
    device_name: str
    streams: int  # how many threads may call it at once

    def detect(self, images: Sequence[Any], settings: Settings) -> list[Detections]: ...

    def run_network(self, canvases: Canvases) -> list[Floats]:
        """The network alone."""

    def time_stages(self, images: Sequence[Any], settings: Settings) -> dict[str, float]:
        """Seconds that each stage of one `detect` takes."""

    def close(self) -> None: ...


def time_each(stages: Iterator[str]) -> dict[str, float]:
    """Seconds from each yielded name's predecessor to it."""
    seconds: dict[str, float] = {}
    start = time.perf_counter()
    for stage in stages:
        end = time.perf_counter()
        seconds[stage], start = seconds.get(stage, 0) + end - start, end
    return seconds
