"""AP of a training with default settings, and its time in bare steps.

    python -m benchmarks.time_to_accuracy DATA [--epochs 30 --seeds 3 --size 256]

A bare step is a forward and backward pass of the unfused yolov7-tiny on 16 images of 256x256:
eager, FP32, NCHW. Times in that unit compare across machines.
"""

import logging
import statistics
import tempfile
import time
from pathlib import Path

import torch
import typer

from benchmarks.baselines import timed
from yoloship.data.load import open_dataset
from yoloship.model.architectures import build_model
from yoloship.model.network import Network
from yoloship.train import train


def bare_steps(names: tuple[str, ...], device: str) -> list[float]:
    """Seconds that each of a few takes, once warm."""
    network = Network(build_model("yolov7-tiny", names)).to(device).train()
    images = torch.rand(16, 3, 256, 256, device=device)

    def step() -> None:
        network.zero_grad()
        loss = torch.stack([raw.mean() for raw in network(images)]).mean()
        torch.autograd.backward(loss)
        loss.item()  # waits for a GPU

    return [timed(step) for _ in range(7)][2:]


def main(
    data: Path,
    model: str = "yolov7-tiny",
    epochs: int = 30,
    size: str = "256",
    seeds: int = 3,
    device: str = "cpu",
) -> None:
    logging.getLogger("yoloship").setLevel(logging.ERROR)
    names = open_dataset(data).training_splits()[0].names
    print("| Seed | Epochs | AP | AP50 | Seconds | Bare step, s | Bare steps |")
    print("|---|---|---|---|---|---|---|")
    for seed in range(seeds):
        steps, start = bare_steps(names, device), time.perf_counter()
        with tempfile.TemporaryDirectory() as out:
            result = train(model, data, out, epochs=epochs, size=size, seed=seed, device=device)
        seconds = time.perf_counter() - start
        step = statistics.median(steps + bare_steps(names, device))
        assert result.metrics is not None
        scores = f"{result.metrics.ap:.3f} | {result.metrics.ap50:.3f}"
        times = f"{seconds:.0f} | {step:.3f} | {seconds / step:.0f}"
        print(f"| {seed} | {epochs} | {scores} | {times} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
