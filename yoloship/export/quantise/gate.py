"""Measure what a quantised network loses against the float one, through the one runtime."""

import logging
from collections.abc import Iterable

import numpy as np

from yoloship.artefact.reader import OnnxModel
from yoloship.artefact.records import GateResult
from yoloship.data.classes import match_classes
from yoloship.data.records import Sample, Split
from yoloship.data.scoring import detect_files, score
from yoloship.errors import DataError
from yoloship.export.quantise.samples import Samples
from yoloship.runtime.backends import open_each
from yoloship.runtime.detections import Detections, Settings
from yoloship.runtime.runner import ON_CPU, Runner

MIN_AP = 0.05  # under this, the labels cannot tell a broken model from the float one
# Of the detection threshold: a box that scores less is neither required nor counted against.
DOUBTFUL_SHARE = 0.2
MAX_REQUIRED = 50  # boxes in an image: well within the 100 that AP looks at

log = logging.getLogger(__name__)


class Gate:
    def __init__(self, reference: Runner, samples: Samples, limit: float) -> None:
        self._samples, self._limit = samples, limit
        self._by_agreement = False
        found = list(detect_files(reference, samples.gate))
        if not (samples.labels and self._use_labels(samples.labels, found)):
            self._use_boxes(found)

    def measure(self, model: OnnxModel) -> GateResult:
        """On the worst of the backends that could run it here, which round at different places."""
        record, found = model.manifest.quantisation, 1.0
        assert record is not None
        for runner in open_each(model, ON_CPU):
            found = min(found, self._score(detect_files(runner, self._samples.gate)))
            if self._reference - found > self._limit:
                break
        return GateResult(
            target=record.target,
            float_layers=record.float_layers,
            metric="agreement" if self._by_agreement else "ap",
            images=len(self._samples.gate),
            reference=self._reference,
            found=found,
            limit=self._limit,
        )

    def _use_labels(self, labels: Split, found: list[Detections]) -> bool:
        try:
            self._truth, self._class_id = labels, match_classes(found[0].names, labels.names)
        except DataError:
            log.warning("The labels are of other classes, so the float model's boxes stand in.")
            return False
        self._reference = self._score(found)
        if self._reference < MIN_AP:
            log.warning(
                "The float model scores %.3f AP on these labels, so its own boxes stand in.",
                self._reference,
            )
        return self._reference >= MIN_AP

    def _use_boxes(self, found: list[Detections]) -> None:
        solid = [boxes[(boxes.xyxy[:, 2:] > boxes.xyxy[:, :2]).all(axis=1)] for boxes in found]
        best = max(boxes.score.max(initial=0) for boxes in solid)
        if not best:
            raise DataError(
                f"The float model finds nothing in the {len(found)} held-out images, so nothing "
                "shows what quantisation loses. Give images of its objects with --data."
            )
        sure = min(Settings.conf, best / 2)
        samples = []
        for path, boxes in zip(self._samples.gate, solid, strict=True):
            kept = boxes[boxes.score > DOUBTFUL_SHARE * sure]
            labels = kept.xyxy.astype(np.float64), kept.class_id, np.zeros(len(kept), bool)
            doubtful = (kept.score <= sure) | (np.arange(len(kept)) >= MAX_REQUIRED)
            samples.append(Sample(path, boxes.width, boxes.height, *labels, doubtful))
        self._truth = Split("float", found[0].names, samples)
        self._class_id = np.arange(len(found[0].names), dtype=np.int32)
        self._by_agreement = True
        self._reference = self._score(found)

    def _score(self, found: Iterable[Detections]) -> float:
        metrics = score(self._truth, found, self._class_id)
        if not self._by_agreement:
            return metrics.ap
        # Stricter overlaps count shifts that labels would not, and a plain mean over classes would
        # hang on those with a box or two.
        present = [each for each in metrics.per_class if each.objects]
        scores = [each.ap50 or 0 for each in present]
        return float(np.average(scores, weights=[each.objects for each in present]))
