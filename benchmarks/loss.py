"""Time assignment plus loss against a loop over images.

python -m benchmarks.loss [--device cuda]
"""

import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import typer
from torch import Tensor

from benchmarks.loss_loop import looped_loss
from yoloship.artefact.manifest import BOX_FIELDS, Level
from yoloship.model.architectures import P5_ANCHORS
from yoloship.train.candidates import Targets
from yoloship.train.loss import DetectionLoss, LossSettings

LEVELS = [Level(8 << number, tuple(anchors)) for number, anchors in enumerate(P5_ANCHORS)]
SETTINGS = LossSettings((0.05, 0.7, 0.3), (4, 1, 0.4))


def random_case(
    counts: list[int], width: int, height: int, classes: int, seed: int = 0, device: str = "cpu"
) -> tuple[list[Tensor], Targets]:
    """Channels-last maps, and `counts[i]` targets of 2 to 50 % of each side in image i."""
    random = np.random.default_rng(seed)
    maps = []
    for level in LEVELS:
        grid = height // level.stride, width // level.stride
        values = random.standard_normal((len(counts), *grid, 3 * (BOX_FIELDS + classes)), "f")
        maps.append(torch.from_numpy(values).to(device).permute(0, 3, 1, 2).requires_grad_())
    total = sum(counts)
    columns = [
        np.repeat(np.arange(len(counts)), counts),
        random.integers(classes, size=total),
        random.uniform(0, 1, (total, 2)),
        np.exp(random.uniform(np.log(0.02), np.log(0.5), (total, 2))),
    ]
    return maps, np.column_stack(columns).astype(np.float32)


def milliseconds(loss: Callable[[], Tensor], maps: list[Tensor], backward: bool) -> float:
    seconds = []
    for _ in range(18):
        start = time.perf_counter()
        total = loss().sum()
        if backward:
            torch.autograd.grad(total, maps)
        if total.is_cuda:
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return 1000 * statistics.median(seconds[3:])


def main(device: str = "cpu") -> None:
    maps, targets = random_case([20] * 16, 640, 640, 80, device=device)
    looped = partial(looped_loss, maps, torch.from_numpy(targets).to(device), LEVELS, SETTINGS)
    batched = partial(DetectionLoss(LEVELS, SETTINGS), maps, targets)
    torch.testing.assert_close(batched(), looped(), rtol=1e-3, atol=0)
    name = torch.cuda.get_device_name() if device != "cpu" else f"{torch.get_num_threads()} threads"
    print(f"Batch 16, 640 px, 80 classes, 20 targets an image; {name}; medians of 15\n")
    print("| | Loop over images, ms | yoloship, ms | Ratio |\n|---|---|---|---|")
    for title, backward in (("Assignment and loss", False), ("With the backward pass", True)):
        slow, fast = (milliseconds(loss, maps, backward) for loss in (looped, batched))
        print(f"| {title} | {slow:.1f} | {fast:.1f} | {slow / fast:.1f} |")


if __name__ == "__main__":
    typer.run(main)
