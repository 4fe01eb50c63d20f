"""Frame-to-boxes time of yoloship beside every baseline that this machine can run.

    python -m benchmarks.inference [--trained WEIGHTS --data DATA --calibration DATA]

Contenders take turns within one run, on the same weights, canvas, frames and thresholds.
"""

import logging
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import cv2
import numpy as np
import typer

from benchmarks import baselines, ours
from benchmarks.baselines import Contender, timed
from benchmarks.report import Measurement, write_report
from benchmarks.seeded import lively, with_candidates
from yoloship import Detections
from yoloship.artefact.manifest import BatchRange, Canvas
from yoloship.data.load import open_dataset
from yoloship.data.records import Split
from yoloship.errors import DeviceError, MissingExtraError
from yoloship.model.architectures import ARCHITECTURES, build_model
from yoloship.model.graph import Model
from yoloship.model.load import load_model
from yoloship.model.passes.fuse import fuse
from yoloship.runtime import formulas
from yoloship.runtime.backends import open_runner
from yoloship.runtime.detections import Settings
from yoloship.runtime.devices import choose_gpu
from yoloship.runtime.images import Pixels, load_image
from yoloship.runtime.probe import structured_picture
from yoloship.runtime.runner import PLAIN

FULL_HD = "1920x1080"
CANDIDATES = 150  # cells over 0.25 in a frame of a dozen objects
# A shared machine's speed changes from second to second, so turns are short and many.
MIN_ROUNDS, MAX_ROUNDS, CALLS_IN_A_TURN = 4, 40, 20
SAME_BOX_IOU = np.float32(0.7)
SETTLE_SECONDS = 0.15  # lets the last contender's threads stop spinning


class Case(NamedTuple):
    model: str
    batch: int = 1
    frame: str = FULL_HD
    scene: str = "typical"
    conf: float = 0.25


def cases(trained: str | None, gpu: bool) -> Iterator[Case]:
    """The headline for each model, and then one change at a time."""
    yield (tiny := Case("yolov7-tiny"))
    yield from (tiny._replace(frame=size) for size in ("640x480", "1333x751", "3840x2160"))
    yield tiny._replace(conf=0.001)
    yield from (tiny._replace(batch=batch) for batch in ((8, 32) if gpu else (8,)))
    yield from (Case("yolov7", batch) for batch in ((1, 32) if gpu else (1,)))
    if trained:
        yield from (Case(trained, scene=scene) for scene in ("typical", "empty", "crowded"))
        yield Case(trained, scene="crowded", conf=0.001)


def make_frame(case: Case, photos: Split | None) -> Pixels:
    size = Canvas.parse(case.frame)
    if photos is None:
        scene = structured_picture(Canvas.parse(FULL_HD))
    elif case.scene == "empty":
        scene = np.full((1, 1, 3), 128, np.uint8)
    else:
        ranked = sorted(photos.samples, key=lambda sample: len(sample.class_id))
        scene = load_image(ranked[-1 if case.scene == "crowded" else len(ranked) // 2].path)
    return np.asarray(cv2.resize(scene, (size.width, size.height)))


def open_contenders(
    model: Model, gpu: bool, folder: Path, absent: dict[str, str]
) -> dict[str, Contender]:
    factories = (
        baselines.GPU_BASELINES | ours.GPU_OURS if gpu else baselines.CPU_BASELINES | ours.CPU_OURS
    )
    contenders = {}
    for name, factory in factories.items():
        try:
            contenders[name] = factory(model, gpu, folder)
        except (ModuleNotFoundError, MissingExtraError, DeviceError) as error:
            absent[name] = (
                "TensorRT is not installed" if isinstance(error, MissingExtraError) else str(error)
            )
    return contenders


def measure(
    case: Case, model: Model, frame: Pixels, contenders: dict[str, Contender], seconds: float
) -> Iterator[Measurement]:
    frames = [frame.copy() for _ in range(case.batch)]
    (expected,) = open_runner(model, PLAIN).detect([frame], Settings(case.conf))
    found = {name: each.detect(frames, case.conf)[0] for name, each in contenders.items()}
    totals: dict[str, list[float]] = {name: [] for name in contenders}
    networks: dict[str, list[float]] = {name: [] for name in contenders}
    quickest = min(timed(partial(each.detect, frames, case.conf)) for each in contenders.values())
    rounds = int(np.clip(seconds / (CALLS_IN_A_TURN * quickest), MIN_ROUNDS, MAX_ROUNDS))
    for _ in range(rounds):
        for name, contender in contenders.items():
            time.sleep(SETTLE_SECONDS)
            for samples, share, once in (
                (totals[name], 0.7, partial(timed, partial(contender.detect, frames, case.conf))),
                (networks[name], 0.3, partial(contender.network_seconds, frames, case.conf)),
            ):
                end = time.perf_counter() + share * seconds / rounds
                samples.append(once())
                while time.perf_counter() < end:
                    samples.append(once())
    for name in contenders:
        total, network = (1000 * statistics.median(times[name]) for times in (totals, networks))
        agreed = None if case.model in ARCHITECTURES else agreement(found[name], expected)
        yield Measurement(*case, name, total, network, len(expected), agreed)


def agreement(found: Any, expected: Detections) -> float:
    """F1 of the boxes against those of the FP32 model."""
    if not (count := len(found.score) + len(expected)):
        return 1.0
    areas = formulas.overlap_and_union(expected.xyxy.T[:, :, None], found.xyxy.T[:, None, :])
    same = formulas.iou_exceeds(areas, SAME_BOX_IOU) | (areas[1] == 0)
    same &= expected.class_id[:, None] == found.class_id
    return float(same.any(axis=0).sum() + same.any(axis=1).sum()) / count


def average_precision(contender: Contender, split: Split, names: Sequence[str]) -> float:
    """AP at 0.001 with each box's best class, which is all that the baselines report."""
    from yoloship.data.classes import match_classes
    from yoloship.data.metrics import Evaluator

    evaluator, data_class = Evaluator(split), match_classes(names, split.names)
    for index, sample in enumerate(split.samples):
        (found,) = contender.detect([load_image(sample.path)], 0.001)
        size = sample.width, sample.height
        evaluator.add(
            index,
            Detections(found.xyxy, found.score, data_class[found.class_id], split.names, *size),
        )
    return evaluator.result().ap


@contextmanager
def prepared(
    name: str, batch: int, trained: Path | None, data: Path | None, calibration: Path | None
) -> Iterator[tuple[Model, Split | None, Path]]:
    """The model, its photos if it is the trained one, and a folder with what calibrates it."""
    with tempfile.TemporaryDirectory() as folder:
        if trained and data and calibration and name == trained.stem:
            model, photos = fuse(load_model(trained)), open_dataset(data).evaluation_split(None)
            Path(folder, baselines.GATE_DATA).symlink_to(calibration.absolute())
        else:
            frame, photos = make_frame(Case(name), None), None
            model = with_candidates(lively(build_model(name)), frame, CANDIDATES)
            cv2.imwrite(f"{folder}/{baselines.CALIBRATION_FRAME}", frame)
        yield model.with_manifest(batch=BatchRange.parse(batch)), photos, Path(folder)


def main(
    trained: Annotated[
        Path | None, typer.Option(help="Trained weights, to time on real photos.")
    ] = None,
    data: Annotated[Path | None, typer.Option(help="Labelled photos for --trained.")] = None,
    calibration: Annotated[
        Path | None, typer.Option(help="Other photos, to calibrate and gate --trained.")
    ] = None,
    out: Annotated[Path, typer.Option(help="Folder for the tables and the chart.")] = Path(
        "docs/performance"
    ),
    only: Annotated[str | None, typer.Option(help="One MODEL:BATCH.")] = None,
    seconds: Annotated[float, typer.Option(help="Timing for each contender in each case.")] = 2.0,
    device: str = "auto",
) -> None:
    if not (trained is None) == (data is None) == (calibration is None):
        raise typer.BadParameter("--trained, --data and --calibration go together")
    logging.getLogger("yoloship").setLevel(logging.ERROR)
    gpu = choose_gpu(device)
    results: list[Measurement] = []
    absent: dict[str, str] = {}
    precision: dict[str, float] = {}
    every_case = cases(trained.stem if trained else None, gpu is not None)
    for (name, batch), group in groupby(every_case, lambda case: case[:2]):
        if only not in (None, f"{name}:{batch}"):
            continue
        with prepared(name, batch, trained, data, calibration) as (model, photos, folder):
            contenders = open_contenders(model, gpu is not None, folder, absent)
            for case in group:
                for result in measure(case, model, make_frame(case, photos), contenders, seconds):
                    print(result, flush=True)
                    results.append(result)
            if photos:
                names = model.manifest.names
                precision = {
                    key: average_precision(each, photos, names) for key, each in contenders.items()
                }
    print(write_report(results, precision, absent, gpu, out).read_text(encoding="utf-8"))


if __name__ == "__main__":
    typer.run(main)
