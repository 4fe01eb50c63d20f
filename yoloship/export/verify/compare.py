"""Measure how far one network's outputs lie from another's."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from yoloship.artefact.manifest import Manifest
from yoloship.artefact.records import Norm
from yoloship.export.verify.report import UNBOUNDED, BoxCounts, Errors
from yoloship.runtime import formulas
from yoloship.runtime.decode import OBJECTNESS, Floats, class_scores, decode, decode_all
from yoloship.runtime.detections import Detections, Settings
from yoloship.runtime.letterbox import Canvases, place
from yoloship.runtime.nms import nms
from yoloship.runtime.probe import relative_error
from yoloship.runtime.runner import Runner

BEST_CELLS = 100
SAME_BOX_IOU = np.float32(0.9)
# A decoded coordinate is a stride times a raw value, so its errors are measured in coarse cells.
COORDINATE_UNIT = 32
# Logits lie well within this. A channel that reaches further has larger rounding errors everywhere,
# also where it crosses zero; those few cells would set every limit, and fail a correct file.
USUAL_REACH = 256
# Relative, between two runs of one network: kernels vary with the count of cells and of images.
DETECT_TOLERANCE = {"fp32": 1e-3, "fp16": 3e-2, "bf16": 5e-2}
MIN_SCORE = 1e-20  # float32 still holds a product of two sigmoids precisely


class Outputs(NamedTuple):
    """What a network gave for some images, and how to read it."""

    manifest: Manifest
    images: list[list[Floats]]  # for each image, its outputs without a batch axis

    def select(self, indices: list[int]) -> "Outputs":
        return Outputs(self.manifest, [self.images[index] for index in indices])

    def finite(self) -> bool:
        return all(np.isfinite(output).all() for outputs in self.images for output in outputs)

    def in_layout_of(self, other: Manifest) -> "Outputs":
        if other.layout == self.manifest.layout:
            return self
        return Outputs(other, [[decode_all(outputs, self.manifest)] for outputs in self.images])


def run(runner: Runner, batches: Iterable[Canvases]) -> Outputs:
    images = [
        list(maps) for batch in batches for maps in zip(*runner.run_network(batch), strict=True)
    ]
    return Outputs(runner.manifest, images)


def measure(found: Outputs, reference: Outputs, norm: Norm = "max") -> Errors:
    """Cells are compared by index, so "no boxes on either side" proves nothing and cannot pass."""
    if not (found.finite() and reference.finite()):
        return UNBOUNDED
    unit = np.ones(reference.manifest.fields, np.float32)
    unit[:OBJECTNESS] = COORDINATE_UNIT
    raw, best_cells = [], []
    for ours, theirs in zip(found.images, reference.images, strict=True):
        table, expected = decode_all(ours, found.manifest), decode_all(theirs, reference.manifest)
        if found.manifest.layout == reference.manifest.layout == "heads":
            pairs = zip(ours, theirs, strict=True)
            raw += [relative_error(a, b, channel_units(b), norm) for a, b in pairs]
        else:
            raw.append(relative_error(table, expected, unit, norm))
        best = np.union1d(*(_best_cells(each, reference.manifest) for each in (table, expected)))
        best_cells.append(relative_error(table[best], expected[best], unit, norm))
    return Errors(max(raw), max(best_cells))


def channel_units(raw: Floats) -> Floats:
    """What errors near zero are relative to, in each channel of a raw map: nearly always 1."""
    return np.maximum(np.abs(raw).max(axis=(1, 2), keepdims=True) / USUAL_REACH, 1)


def count_boxes(found: Outputs, reference: Outputs) -> BoxCounts:
    counts = np.zeros(3, int)
    for pair in zip(found.images, reference.images, strict=True):
        ours, theirs = (
            nms(decode(outputs, side.manifest, Settings()), Settings())
            for outputs, side in zip(pair, (found, reference), strict=True)
        )
        areas = formulas.overlap_and_union(theirs.xyxy.T[:, :, None], ours.xyxy.T[:, None, :])
        same = formulas.iou_exceeds(areas, SAME_BOX_IOU) | (areas[1] == 0)
        same &= theirs.class_id[:, None] == ours.class_id
        counts += len(theirs.score), len(ours.score), same.any(axis=1).sum()
    return BoxCounts(*counts.tolist())


def detects_its_own_boxes(runner: Runner, canvases: Canvases, outputs: Outputs) -> bool:
    """Whether `detect`, with its thresholds and kernels, finds the best cells of its own outputs.

    The threshold comes from the scores, so there are always boxes to find, and nothing is
    suppressed. Near ties may come in any order, so scores and boxes are compared apart.
    """
    manifest = runner.manifest
    tolerance = DETECT_TOLERANCE.get(manifest.precision, DETECT_TOLERANCE["fp32"])
    count = min(len(canvases), len(outputs.images))
    for first in range(
        0, count, size := manifest.batch.min
    ):  # so that each slot of a batch is read
        indices = [index % count for index in range(first, first + size)]
        tables = [decode_all(outputs.images[index], manifest) for index in indices]
        best = [np.sort(class_scores(t, manifest).max(axis=1))[::-1][:BEST_CELLS] for t in tables]
        conf = max(min(float(scores[-1]) for scores in best) * (1 - 2 * tolerance), MIN_SCORE)
        settings = Settings(conf, 1, max_detections=BEST_CELLS)
        for found, table, scores in zip(
            runner.detect(list(canvases[indices]), settings), tables, best, strict=True
        ):
            wanted = scores[scores > 2 * MIN_SCORE]
            found = found[: len(wanted)]
            if len(found) != len(wanted) or not np.allclose(found.score, wanted, tolerance, 0):
                return False
            if not _are_cells_of(found, table, manifest, tolerance):
                return False
    return True


def _are_cells_of(found: Detections, table: Floats, manifest: Manifest, tolerance: float) -> bool:
    at = place(manifest.canvas.width, manifest.canvas.height, manifest)
    boxes = at.to_source(np.stack(formulas.corners(*table[:, :OBJECTNESS].T), axis=1))
    slack = tolerance * (table[:, 2:OBJECTNESS].max(axis=1) + COORDINATE_UNIT)
    scores = class_scores(table, manifest)
    for box, score, class_id in zip(found.xyxy, found.score, found.class_id, strict=True):
        own = scores[:, 0 if manifest.objectness_only else class_id]
        alike = np.flatnonzero(np.abs(own - score) <= tolerance * score)
        if not (np.abs(boxes[alike] - box).max(axis=1) <= slack[alike]).any():
            return False
    return True


def _best_cells(table: Floats, manifest: Manifest) -> np.ndarray:
    return np.argsort(class_scores(table, manifest).max(axis=1))[-BEST_CELLS:]
