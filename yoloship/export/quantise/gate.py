"""Measure what a quantised network loses against the float one, through the one runtime."""

import logging
from collections.abc import Iterable

import numpy as np

from yoloship.artefact.reader import OnnxModel
from yoloship.artefact.records import GateResult
from yoloship.data.bootstrap import Resampled, paired_loss, resample
from yoloship.data.classes import match_classes
from yoloship.data.matching import counted_labels
from yoloship.data.metrics import cap_notes, detection_cap
from yoloship.data.records import Sample, Split
from yoloship.data.scoring import detect_files, evaluation_settings, score
from yoloship.errors import DataError
from yoloship.export.quantise.samples import MIN_GATE_IMAGES, Samples
from yoloship.runtime.backends import open_each
from yoloship.runtime.detections import Detections, Settings
from yoloship.runtime.runner import ON_CPU, Runner

MIN_AP = 0.05  # under this, the labels cannot tell a broken model from the float one
# Of the detection threshold: a box that scores less is neither required nor counted against.
DOUBTFUL_SHARE = 0.2
MAX_REQUIRED = 50  # boxes in an image: well within the 300 that the *eval* preset keeps

log = logging.getLogger(__name__)


class Gate:
    def __init__(self, reference: Runner, samples: Samples, limit: float) -> None:
        self._samples, self._limit = samples, limit
        self._by_agreement = False
        self._settings = evaluation_settings(reference.manifest, samples.labels)
        found = list(detect_files(reference, samples.gate, self._settings))
        if not (samples.labels and self._use_labels(samples.labels, found)):
            self._use_boxes(found)
        self._check_evidence()

    def measure(self, model: OnnxModel) -> GateResult:
        """On the worst of the backends that could run it here, which round at different places."""
        record, losses = model.manifest.quantisation, []
        assert record is not None
        for runner in open_each(model, ON_CPU):
            scores = self._score(detect_files(runner, self._samples.gate, self._settings))
            losses.append(paired_loss(self._reference, scores))
            loss, low, high = map(max, zip(*losses, strict=True))
            result = GateResult(
                target=record.target,
                float_layers=record.float_layers,
                metric="agreement" if self._by_agreement else "ap",
                images=len(self._samples.gate),
                reference=self._reference.value,
                found=self._reference.value - loss,
                limit=self._limit,
                interval=(low, high),
            )
            if not result.passed:
                break
        return result

    def _check_evidence(self) -> None:
        """Backgrounds make up the number of images, but cannot show an object being lost."""
        samples = self._truth.samples
        showing = sum(bool(counted_labels(each.published or each).any()) for each in samples)
        if showing < MIN_GATE_IMAGES:
            held = "a box that the float model is sure of" if self._by_agreement else "a label"
            raise DataError(
                f"Only {showing} of the {len(samples)} held-out images have {held}, and the "
                f"accuracy gate needs {MIN_GATE_IMAGES}. Give more images of the model's objects "
                "with --data."
            )

    def _use_labels(self, labels: Split, found: list[Detections]) -> bool:
        try:
            self._truth, self._class_id = labels, match_classes(found[0].names, labels.names)
        except DataError:
            log.warning("The labels are of other classes, so the float model's boxes stand in.")
            return False
        self._reference = self._score(found)
        if self._reference.value < MIN_AP:
            log.warning(
                "The float model scores %.3f AP on these labels, so its own boxes stand in.",
                self._reference.value,
            )
            return False
        for note in cap_notes(detection_cap(labels)):
            log.info("%s", note)
        return True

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

    def _score(self, found: Iterable[Detections]) -> Resampled:
        metrics = score(self._truth, found, self._class_id)
        if not self._by_agreement:
            return resample(metrics)
        # Stricter overlaps count shifts that labels would not, and a plain mean over classes would
        # hang on those with a box or two.
        return resample(metrics, "ap50", by_objects=True)
