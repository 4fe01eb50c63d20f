"""Run a network over a split and score it: for `eval`, validation and the accuracy gate alike."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from tqdm import tqdm

from yoloship.artefact.manifest import Manifest
from yoloship.data.metrics import Evaluator, Metrics, detection_cap
from yoloship.data.records import Split
from yoloship.media.frames import Frame
from yoloship.media.sources import read_batches
from yoloship.runtime.depth import Depth
from yoloship.runtime.detections import DETECTIONS_LIMIT, Detections, Settings
from yoloship.runtime.detector import Detector
from yoloship.runtime.runner import Runner
from yoloship.threads import on_streams

CANDIDATES_PER_BOX = 20  # an object wakes several anchors of several cells


def evaluation_settings(manifest: Manifest, split: Split | None) -> Settings:
    """The *eval* preset, with room for as many boxes as `split` is scored on."""
    preset = Settings.for_evaluation(manifest)
    if split is None:
        return preset
    boxes = min(max(preset.max_detections, detection_cap(split)), DETECTIONS_LIMIT)
    candidates = max(preset.max_candidates, CANDIDATES_PER_BOX * boxes)
    return replace(preset, max_detections=boxes, max_candidates=candidates)


def detect_files(
    runner: Runner | Detector,
    paths: Sequence[Path],
    settings: Settings | None = None,
    threads: int | None = None,
    depth: Depth = None,
) -> Iterator[Detections]:
    """By default with the *eval* preset; to score, give `evaluation_settings`. `threads` decode."""
    chosen = settings or Settings.for_evaluation(runner.manifest)

    def detect(frames: list[Frame]) -> list[Detections]:
        for frame in frames:
            if frame.error:  # scoring the rest would give a figure that compares with nothing
                raise frame.error
        return runner.detect([each.pixels for each in frames if each.pixels is not None], chosen)

    shown = tqdm(paths, "eval", leave=False, disable=None)
    batches = read_batches(shown, runner.manifest.batch.max, threads, depth)
    for found in on_streams(detect, batches, runner.streams):
        yield from found


def score(split: Split, found: Iterable[Detections], class_id: np.ndarray | None = None) -> Metrics:
    """`found` follows the split's order. `class_id` is from `match_classes`, if names differ."""
    evaluator = Evaluator(split)
    for index, boxes in enumerate(found):
        ids = boxes.class_id if class_id is None else class_id[boxes.class_id]
        evaluator.add(index, replace(boxes, class_id=ids, names=split.names))
    return evaluator.result()
