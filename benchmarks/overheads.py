"""What surrounds the network: letterbox, decode and NMS.

python -m benchmarks.overheads [--device cpu]
"""

import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
import typer

from benchmarks import baselines, ours
from benchmarks.inference import CANDIDATES, Case, make_frame
from benchmarks.seeded import lively, with_candidates
from yoloship.artefact.onnx_session import open_session
from yoloship.artefact.reader import OnnxModel
from yoloship.export.onnx.writer import to_onnx
from yoloship.model.architectures import build_model
from yoloship.model.graph import Model
from yoloship.runtime.backends import open_runner
from yoloship.runtime.backends.onnx_network import OnnxNetwork, tuned
from yoloship.runtime.backends.onnx_runtime import CpuSession
from yoloship.runtime.cpu import CpuRunner
from yoloship.runtime.decode import Floats, decode, decode_all
from yoloship.runtime.detections import Settings
from yoloship.runtime.devices import choose_gpu
from yoloship.runtime.images import Pixels
from yoloship.runtime.letterbox import letterbox
from yoloship.runtime.runner import PLAIN

RUNS = 200
GROWTH = (30, 300, 3000, 30000)


class Recorded(OnnxNetwork):
    """Our network with its session's time taken out: each floor's outputs are computed once."""

    def __init__(self, model: Model) -> None:
        load = partial(open_session, tuned(OnnxModel(to_onnx(model), model.manifest)), "seeded")
        super().__init__(CpuSession(load(), 1, load), model.manifest, "recorded")
        self._seen: dict[float, list[np.ndarray]] = {}

    def _over(self, batch: np.ndarray, floor: float) -> list[np.ndarray]:
        if floor not in self._seen:
            self._seen[floor] = super()._over(batch, floor)
        return self._seen[floor]


def medians_ms(*works: Callable[[], object]) -> list[float]:
    """The works take turns."""
    samples = [[baselines.timed(work) for work in works] for _ in range(RUNS)]
    return [1000 * statistics.median(column) for column in zip(*samples, strict=True)]


def growth(model: Model, maps: list[Floats]) -> dict[int, Settings]:
    """Settings under which each count of candidates enters NMS."""
    everything = Settings(1e-4, 0.65, multi_label=True)
    scores = np.sort(decode([raw[0] for raw in maps], model.manifest, everything).score)[::-1]
    return {count: Settings(float(scores[count]), 0.65, multi_label=True) for count in GROWTH}


def on_cpu(model: Model, frame: Pixels, maps: list[Floats]) -> None:
    table = decode_all([raw[0] for raw in maps], model.manifest)[None]
    plain = baselines.Exported(model.manifest, lambda _: table)
    runner = CpuRunner(Recorded(model))
    print("| Conf | Baseline B's stages, ms | Ours, ms | Speed-up |\n|---|---|---|---|")
    for conf in (0.25, 0.001):
        theirs, mine = medians_ms(
            partial(plain.detect, [frame], conf), partial(runner.detect, [frame], Settings(conf))
        )
        print(f"| {conf} | {theirs:.2f} | {mine:.2f} | {theirs / mine:.2f}x |")

    def stages(settings: Settings) -> dict[str, float]:
        seconds = runner.time_stages([frame], settings)
        seconds["decode"] += seconds.pop("network")  # all that is left of it is sorting survivors
        return seconds

    alone = [stages(Settings()) for _ in range(RUNS)]
    parts = (f"{n} {1000 * statistics.median(run[n] for run in alone):.2f}" for n in alone[0])
    print(f"\nOurs alone at 0.25, ms: {', '.join(parts)}")
    print_growth(stages, growth(model, maps))


def on_gpu(model: Model, frame: Pixels, maps: list[Floats]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        detector = ours.on_pytorch(model, True, Path(folder)).detector
    print("| Frame | Total, ms | Network alone | The rest |\n|---|---|---|---|")
    for place, image in (("on the GPU", torch.from_numpy(frame).cuda()), ("on the host", frame)):
        pairs = [
            (baselines.timed(partial(detector, image)), detector.time_stages([image], Settings()))
            for _ in range(RUNS)
        ]
        total = 1000 * statistics.median(seconds for seconds, _ in pairs)
        stages = {
            name: 1000 * statistics.median(each[name] for _, each in pairs) for name in pairs[0][1]
        }
        network = stages.pop("network")
        parts = ", ".join(f"{name} {ms:.3f}" for name, ms in stages.items())
        print(f"| {place} | {total:.3f} | {network:.3f} | {total - network:.3f} (alone: {parts}) |")
    print_growth(partial(detector.time_stages, [frame]), growth(model, maps))


def print_growth(
    stages: Callable[[Settings], dict[str, float]], cases: dict[int, Settings]
) -> None:
    print("\n| Candidates | Decode, ms | NMS, ms |\n|---|---|---|")
    for count, settings in cases.items():
        runs = [stages(settings) for _ in range(RUNS // 4)]
        times = (1000 * statistics.median(run[name] for run in runs) for name in ("decode", "nms"))
        print("| {:,} | {:.3f} | {:.3f} |".format(count, *times))


def main(device: str = "auto") -> None:
    frame = make_frame(Case("yolov7-tiny"), None)
    model = with_candidates(lively(build_model("yolov7-tiny")), frame, CANDIDATES)
    maps = open_runner(model, PLAIN).run_network(letterbox([frame], model.manifest)[0])
    (on_gpu if choose_gpu(device) else on_cpu)(model, frame, [raw.copy() for raw in maps])


if __name__ == "__main__":
    typer.run(main)
