"""What labelled data tells of an export: the size that suits a model, and the AP that it has."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np

from yoloship.artefact.manifest import Canvas
from yoloship.artefact.onnx_file import read_onnx, stored_manifest
from yoloship.artefact.onnx_graph import dimensions
from yoloship.artefact.options import ModelOptions
from yoloship.artefact.reader import artefact_kind, read_manifest
from yoloship.data.classes import match_classes
from yoloship.data.load import open_dataset
from yoloship.data.records import Split, spread
from yoloship.data.scoring import detect_files, evaluation_settings, score
from yoloship.errors import DataError, ModelError
from yoloship.export.quantise.gate import MIN_AP
from yoloship.files import PathLike
from yoloship.runtime.backends import open_runner
from yoloship.runtime.runner import Runner

REPORT_IMAGES, SIZE_IMAGES = 500, 64  # at most
SIZES = (128, 192, 256, 320, 384, 416, 512, 640, 768, 896, 1024, 1280)
PATIENCE = 2  # larger sizes that may score less before the search ends
AS_GOOD = 0.01  # AP, about the noise of so few images; of such sizes the smallest is taken

log = logging.getLogger(__name__)


def labelled_split(data: PathLike | None, images: PathLike | None) -> Split | None:
    """None for plain images."""
    try:
        return None if data is None else open_dataset(data, images).evaluation_split(None)
    except DataError:
        return None


def average_precision(runner: Runner, split: Split, class_id: np.ndarray, limit: int) -> float:
    part = replace(split, samples=spread(split.samples, limit))
    return score(
        part, detect_files(runner, part.paths, evaluation_settings(runner.manifest, part)), class_id
    ).ap


def with_size(model: PathLike, options: ModelOptions, split: Split | None) -> ModelOptions:
    """A wrong size passes parity and finds nothing, so none is ever guessed into a file."""
    if options.size is not None or _records_size(model, options):
        return options
    ask = "Give the size that it was trained at with --size"
    if split is None:
        raise ModelError(
            f"{model}: it records no input size. {ask}, or labelled --data to measure it on."
        )
    scores: dict[int, float] = {}
    class_id = None
    for side in SIZES:
        try:
            runner = open_runner(model, options=replace(options, size=side))
        except ModelError:  # not a multiple of its stride
            continue
        class_id = (
            match_classes(runner.manifest.names, split.names) if class_id is None else class_id
        )
        scores[side] = average_precision(runner, split, class_id, SIZE_IMAGES)
        runner.close()
        if max([*scores.values()][-PATIENCE:]) < max(scores.values()) >= MIN_AP:
            break
    if (best := max(scores.values(), default=0)) < MIN_AP:
        raise ModelError(
            f"{model}: it records no input size, and at none finds these labels. {ask}."
        )
    side = next(side for side, ap in scores.items() if ap >= best - AS_GOOD)
    measured = ", ".join(f"{size}: {ap:.3f}" for size, ap in scores.items())
    log.info(
        "%s records no input size: taking %d, by its AP on the data (%s).", model, side, measured
    )
    return replace(options, size=side)


def _records_size(model: PathLike, options: ModelOptions) -> bool:
    if (kind := artefact_kind(model)) != "onnx":
        if kind == "engine":
            return True
        from yoloship.model.load import records_size

        return records_size(model, options)
    proto = read_onnx(Path(model))
    fixed = all(all(dimensions(value)[2:]) for value in proto.graph.input)
    if (
        fixed
        or stored_manifest(proto, model)
        or any(e.key == "imgsz" for e in proto.metadata_props)
    ):
        return True
    canvas = read_manifest(model, options).canvas
    try:  # a dynamic file whose grid fits one size only has settled it
        read_manifest(model, replace(options, size=Canvas(canvas.width // 2, canvas.height // 2)))
    except ModelError:
        return True
    return False
