"""`yoloship detect`: run a model on images, folders, videos and live sources, and save results."""

import logging
from collections.abc import Generator, Iterable, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from yoloship.errors import ModelError, YoloshipError
from yoloship.files import PathLike
from yoloship.media.sources import Sources, find_sources
from yoloship.media.stream import Result, run
from yoloship.runtime.detections import MAX_DETECTIONS, ClassKey, Settings
from yoloship.runtime.detector import Detector
from yoloship.workflows.detect_saver import Saver

USUAL_FORMATS = ("drawings", "jsonl")

log = logging.getLogger(__name__)


def detect(model: PathLike, sources: Sources, **options: Any) -> list[Result]:
    """Run `detect_each` to its end."""
    return list(detect_each(model, sources, **options))


def detect_each(
    model: PathLike,
    sources: Sources,
    *,
    conf: float = Settings.conf,
    iou: float = Settings.iou,
    classes: Iterable[ClassKey] | ClassKey | None = None,
    class_conf: Mapping[Any, float] | None = None,
    agnostic: bool = False,
    max_detections: int = MAX_DETECTIONS,
    max_frames: int | None = None,
    out: PathLike | None = None,
    save: Iterable[str] | str | None = None,
    **model_options: Any,
) -> Generator[Result, None, None]:
    """Yield a result, without pixels, for each image and frame; an error does not stop the rest.

    `out` receives the formats in `save`: drawings, jsonl, coco, yolo. Stopping early finishes the
    files with the results so far, but replaces no earlier run's. `model_options` go to `Detector`.
    """
    filters: dict[str, Any] = {"classes": classes, "class_conf": class_conf, "agnostic": agnostic}
    settings = Settings(conf, iou, max_detections=max_detections, **filters)
    if "://" in str(model):
        raise ModelError("MODEL must be a file, not a URL. It comes first, before the sources.")
    if save and out is None:
        raise YoloshipError("--save needs a folder to save in: give --out.")
    if max_frames is not None and max_frames < 1:
        raise YoloshipError(f"max_frames must be positive, not {max_frames}.")
    inputs, saver = find_sources(sources), None
    if out is not None:
        formats = save.split(",") if isinstance(save, str) else list(save or USUAL_FORMATS)
        saver = Saver(Path(out), formats, inputs)
        inputs = saver.sources

    with ExitStack() as stack:
        detector = stack.enter_context(Detector(model, **model_options))
        settings.floors(detector.manifest)  # a misspelt class fails before any source is opened
        if saver:
            saver.start(detector.names, backlog=detector.manifest.batch.max + 1)
            stack.callback(saver.close)
        results = stack.enter_context(closing(run(detector, inputs, settings)))
        warned = set()
        for result in islice(results, max_frames):
            if result.found is not None and result.found.capped and result.source not in warned:
                log.warning("%s: a cap on boxes was hit; the best were kept.", result.source)
                warned.add(result.source)
            if saver:
                saver.add(result)
            yield replace(result, pixels=None)
        if saver:
            saver.finish()
