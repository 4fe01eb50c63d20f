"""`yoloship eval`: COCO metrics of any artefact, through the one runtime."""

import logging
from dataclasses import replace
from typing import Any

from yoloship.data.classes import match_classes
from yoloship.data.load import open_dataset
from yoloship.data.metrics import Metrics
from yoloship.data.scoring import detect_files, evaluation_settings, score
from yoloship.files import PathLike
from yoloship.runtime.detector import Detector

log = logging.getLogger(__name__)


def evaluate(
    model: PathLike,
    data: PathLike,
    *,
    split: str | None = None,
    images: PathLike | None = None,
    conf: float | None = None,
    iou: float | None = None,
    **model_options: Any,
) -> Metrics:
    """Score a split (by default the validation one). `model_options` go to `Detector`."""
    labelled = open_dataset(data, images).evaluation_split(split)
    with Detector(model, **model_options) as detector:
        preset = evaluation_settings(detector.manifest, labelled)
        settings = replace(
            preset,
            conf=preset.conf if conf is None else conf,
            iou=preset.iou if iou is None else iou,
        )
        log.info(
            "Split %s, %s, every class over %g, NMS at IoU %g, at most %d boxes",
            *(
                labelled.name,
                detector.manifest.resize,
                settings.conf,
                settings.iou,
                settings.max_detections,
            ),
        )
        data_class = match_classes(detector.names, labelled.names)
        found = detect_files(detector, labelled.paths, settings, detector.threads, detector.depth)
        return score(labelled, found, data_class)


eval = evaluate
