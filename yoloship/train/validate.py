"""Score a model through the runtime, so that training logs the AP that `yoloship eval` gives."""

from typing import NamedTuple

import torch

from yoloship.data.metrics import Metrics
from yoloship.data.records import Split, spread
from yoloship.data.scoring import detect_files, evaluation_settings, score
from yoloship.model.graph import Model
from yoloship.model.passes.fuse import fuse
from yoloship.runtime.backends import open_runner
from yoloship.runtime.detections import Detections
from yoloship.runtime.runner import RunOptions

EXAMPLES = 9


class Validation(NamedTuple):
    metrics: Metrics
    examples: dict[int, Detections]  # by index into the split, spread evenly over it


def validate(model: Model, split: Split, device: torch.device) -> Validation:
    # Plain, since training needs no CUDA extra, and tuning would start anew for each epoch.
    runner = open_runner(fuse(model), RunOptions(device=str(device), form="plain"))
    found = list(detect_files(runner, split.paths, evaluation_settings(runner.manifest, split)))
    return Validation(score(split, found), dict(spread(list(enumerate(found)), EXAMPLES)))
