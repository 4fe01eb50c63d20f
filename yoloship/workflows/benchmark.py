"""`yoloship bench`: time a model end to end and stage by stage."""

import logging
import tempfile
import time
from dataclasses import fields
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from yoloship.artefact.manifest import Canvas
from yoloship.artefact.options import ModelOptions
from yoloship.artefact.reader import artefact_kind
from yoloship.errors import ModelError, YoloshipError
from yoloship.extras import explain_missing_extras
from yoloship.files import PathLike
from yoloship.runtime.depth import parse_depth
from yoloship.runtime.detections import Settings
from yoloship.runtime.detector import Detector
from yoloship.runtime.images import load_image
from yoloship.runtime.probe import structured_picture
from yoloship.text import table

DEFAULT_FRAME = Canvas(1920, 1080)
WARM_UP_RUNS = 5

log = logging.getLogger(__name__)


class Percentiles(Struct, frozen=True):
    """Milliseconds for one batch."""

    p50: float
    p90: float
    p99: float

    @classmethod
    def of(cls, seconds: list[float]) -> "Percentiles":
        return cls(*np.percentile(np.array(seconds) * 1000, [50, 90, 99]).round(4).tolist())


class BenchReport(Struct, frozen=True):
    backend: str
    device: str
    precision: str
    size: str
    frame: str
    batch: int
    runs: int
    conf: float
    detections: int  # in one frame
    stages: dict[str, Percentiles]  # each waited for in turn, so they can sum to over end to end
    end_to_end: Percentiles  # a frame in host memory to boxes in host memory
    images_per_second: float

    def to_dict(self) -> dict[str, Any]:
        return dict(msgspec.to_builtins(self))

    def __str__(self) -> str:
        rows = {**self.stages, "end to end": self.end_to_end}
        return "\n".join(
            [
                f"{self.backend} on {self.device}, {self.precision}, size {self.size}, batch "
                f"{self.batch}, {self.frame} frame with {self.detections} boxes over "
                f"{self.conf:g}, {self.runs} runs",
                table(
                    ["ms", "p50", "p90", "p99"], [(n, t.p50, t.p90, t.p99) for n, t in rows.items()]
                ),
                f"{self.images_per_second:.1f} images a second",
            ]
        )


def bench(
    model: PathLike,
    *,
    batch: int = 1,
    runs: int = 50,
    source: PathLike | None = None,
    conf: float = Settings.conf,
    **model_options: Any,
) -> BenchReport:
    """Time `source`, or a generated 1080p frame. `model_options` go to `Detector`.

    A built-in name, a .yaml or a .cfg is timed with random weights.
    """
    for name, count in (("runs", runs), ("batch", batch)):
        if count < 1:
            raise YoloshipError(f"{name} must be at least 1, not {count}.")
    depth = parse_depth(model_options.get("depth"))
    frame = structured_picture(DEFAULT_FRAME) if source is None else load_image(source, depth)
    settings = Settings(conf)
    with _open(model, **model_options) as detector:
        if batch > (limit := detector.manifest.batch.max):
            raise ModelError(
                f"{model}: it takes batches of at most {limit}. Export one with --batch {batch}."
            )
        frames = [frame.copy() for _ in range(batch)]  # one array would stay in the cache
        for _ in range(WARM_UP_RUNS):
            found = detector.detect(frames, settings)
        detector.time_stages(frames, settings)  # a GPU captures each stage on first use
        totals = []
        for _ in range(runs):
            start = time.perf_counter()
            detector.detect(frames, settings)
            totals.append(time.perf_counter() - start)
        stages = [detector.time_stages(frames, settings) for _ in range(runs)]
    return BenchReport(
        backend=detector.backend,
        device=detector.device_name,
        precision=detector.manifest.precision,
        size=str(detector.manifest.canvas),
        frame=f"{frame.shape[1]}x{frame.shape[0]}",
        batch=batch,
        runs=runs,
        conf=conf,
        detections=len(found[0]),
        stages={name: Percentiles.of([run[name] for run in stages]) for name in stages[0]},
        end_to_end=Percentiles.of(totals),
        images_per_second=round(batch * runs / sum(totals), 2),
    )


@explain_missing_extras()
def _open(model: PathLike, **options: Any) -> Detector:
    """`Detector` refuses a network without weights, whose speed is still worth knowing."""
    if artefact_kind(model) != "graph":
        return Detector(model, **options)
    from yoloship.model.checkpoint import save_checkpoint
    from yoloship.model.load import has_weights, load_model

    if has_weights(model):
        return Detector(model, **options)
    log.warning("%s has no weights: it gets random ones, so decode and NMS are not typical.", model)
    of_file = {field.name: options.pop(field.name, None) for field in fields(ModelOptions)}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "random.safetensors")
        save_checkpoint(load_model(model, ModelOptions(**of_file)), path)
        return Detector(path, **options)
