"""A video file, from disk to boxes, beside `Detector` on the same frames already in memory.

python -m benchmarks.video MODEL VIDEO [--device cpu --frames 200 --seconds 60]

A MODEL that is a built-in name, such as yolov7-tiny, gets seeded weights and runs as ONNX.
"""

import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from itertools import islice
from pathlib import Path

import av
import numpy as np
import typer

from yoloship import Detector, stream
from yoloship.media.sources import find_sources
from yoloship.runtime.images import Pixels
from yoloship.workflows.detect_saver import Saver
from yoloship.workflows.detection import USUAL_FORMATS

ALONE = "Detector on frames in memory"
CANDIDATES = 30


def seeded_onnx(name: str, frame: Pixels, folder: Path) -> Path:
    from benchmarks.seeded import lively, with_candidates
    from yoloship.export import export
    from yoloship.model.architectures import build_model
    from yoloship.model.checkpoint import save_checkpoint

    weights = folder / "seeded.safetensors"
    save_checkpoint(with_candidates(lively(build_model(name)), frame, CANDIDATES), weights)
    return export(weights, out=weights.with_suffix(".onnx")).path


def ways(
    detector: Detector, video: Path, frames: list[Pixels], out: Path
) -> dict[str, Callable[[], object]]:
    def plain_loop() -> None:
        with av.open(video) as source:
            for frame in islice(source.decode(video=0), len(frames)):
                detector(np.asarray(frame.to_ndarray(format="bgr24"), np.uint8))

    def streamed(use: Callable = lambda _: None) -> None:
        with closing(stream(detector, video)) as results:
            for result in islice(results, len(frames)):
                use(result)

    def saved(*formats: str) -> None:
        saver = Saver(out, formats, find_sources(video))
        saver.start(detector.names, detector.manifest.batch.max + 1)
        with closing(saver):
            streamed(saver.add)

    return {
        ALONE: lambda: detector(frames),
        "A plain loop: decode, then detect": plain_loop,
        "stream": streamed,
        "stream, saving JSON lines": lambda: saved("jsonl"),
        "stream, saving the drawn video too": lambda: saved(*USUAL_FORMATS),
    }


def main(
    model: str, video: Path, device: str = "auto", frames: int = 200, seconds: float = 60
) -> None:
    with av.open(video) as source:
        decoded = islice(source.decode(video=0), frames)
        pictures: list = [frame.to_ndarray(format="bgr24") for frame in decoded]
    with tempfile.TemporaryDirectory() as name:
        file = Path(model) if Path(model).exists() else seeded_onnx(model, pictures[-1], Path(name))
        with Detector(file, device=device) as detector:
            works = ways(detector, video, pictures, Path(name, "out"))
            detector(pictures[:32])
            times: dict[str, list[float]] = {label: [] for label in works}
            deadline = time.monotonic() + seconds
            while True:  # the ways take turns, in as many whole rounds as fit
                for label, work in works.items():
                    start = time.perf_counter()
                    work()
                    times[label].append(time.perf_counter() - start)
                if time.monotonic() + sum(each[-1] for each in times.values()) > deadline:
                    break
            print(f"{Path(model).name}: {detector}; {len(times[ALONE])} x {len(pictures)} frames\n")
    print("| Way | Frames a second | Share of Detector's rate |\n|---|---|---|")
    for label, taken in times.items():
        share = statistics.median(a / b for a, b in zip(times[ALONE], taken, strict=True))
        print(f"| {label} | {len(pictures) / statistics.median(taken):.1f} | {share:.0%} |")


if __name__ == "__main__":
    typer.run(main)
