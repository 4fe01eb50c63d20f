"""A folder of JPEGs, from disk to boxes, beside a loop over it with each OpenVINO baseline.

    python -m benchmarks.folder --trained WEIGHTS --data DATA --calibration DATA

The files are those of --data, over and over. Our time includes opening the model; theirs does not.
"""

import logging
import shutil
import statistics
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Annotated

import cv2
import numpy as np
import typer

from benchmarks import baselines, ours
from benchmarks.baselines import Contender, timed
from benchmarks.inference import prepared
from benchmarks.report import machine
from yoloship.data.load import image_paths
from yoloship.errors import DeviceError
from yoloship.runtime.detections import Settings
from yoloship.workflows import detect

THEIRS = ("E: OpenVINO", "F: OpenVINO INT8")


def loop(contender: Contender, photos: Path) -> list[object]:
    frames = (np.asarray(cv2.imread(str(path))) for path in sorted(photos.iterdir()))
    return [contender.detect([frame], Settings.conf) for frame in frames]


def main(
    trained: Annotated[Path, typer.Option()],
    data: Annotated[Path, typer.Option()],
    calibration: Annotated[Path, typer.Option()],
    images: int = 2000,
    rounds: int = 3,
) -> None:
    logging.getLogger("yoloship").setLevel(logging.ERROR)
    print(f"{machine(None)}; images a second\n")
    for name in ("yolov7-tiny", trained.stem):
        with prepared(name, 1, trained, data, calibration) as (model, _, folder):
            (photos := folder / "photos").mkdir()
            for number, path in zip(range(images), cycle(image_paths(data, None))):
                shutil.copy(path, photos / f"{number:05}{path.suffix}")
            works: dict[str, Callable[[], object]] = {
                key: partial(loop, baselines.CPU_BASELINES[key](model, False, folder), photos)
                for key in THEIRS
            }
            for key, factory in ours.CPU_OURS.items():
                with suppress(DeviceError):  # a CPU without bf16
                    each = factory(model, False, folder)
                    assert isinstance(each, ours.Ours)
                    precision = each.detector.manifest.precision
                    works[key] = partial(
                        detect, each.path, photos, device="cpu", precision=precision
                    )
            seconds = [[timed(work) for work in works.values()] for _ in range(rounds)]
        rates = dict(
            zip(
                works,
                (images / statistics.median(s) for s in zip(*seconds, strict=True)),
                strict=True,
            )
        )
        speed_up = max(rates[key] for key in rates if key not in THEIRS) / max(
            map(rates.__getitem__, THEIRS)
        )
        print(
            name,
            *(f"{key} {rate:.1f}" for key, rate in rates.items()),
            f"{speed_up:.2f}x",
            sep=" | ",
            flush=True,
        )


if __name__ == "__main__":
    typer.run(main)
