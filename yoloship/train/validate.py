"""Score a model through the runtime, so that training logs the AP that `yoloship eval` gives."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch

from yoloship.data.metrics import Evaluator, Metrics
from yoloship.data.records import Split
from yoloship.model.backends.pytorch import TorchNetwork
from yoloship.model.graph import Model
from yoloship.model.passes.fuse import fuse
from yoloship.runtime.detections import Detections, Settings
from yoloship.runtime.images import load_image
from yoloship.runtime.runner import CpuRunner

BATCH = 8
EXAMPLES = 9


class Validation(NamedTuple):
    metrics: Metrics
    examples: dict[int, Detections]  # by index into the split, spread evenly over it


def validate(model: Model, split: Split, device: torch.device) -> Validation:
    pipeline = CpuRunner(TorchNetwork(fuse(model), device))
    settings, evaluator = Settings.for_evaluation(model.manifest), Evaluator(split)
    shown = {number * len(split.samples) // EXAMPLES for number in range(EXAMPLES)}
    examples = {}
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for start in range(0, len(split.samples), BATCH):
            paths = [sample.path for sample in split.samples[start : start + BATCH]]
            images = list(pool.map(load_image, paths))
            for index, found in enumerate(pipeline.detect(images, settings), start):
                evaluator.add(index, found)
                if index in shown:
                    examples[index] = found
    return Validation(evaluator.result(), examples)
