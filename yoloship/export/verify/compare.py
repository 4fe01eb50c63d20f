"""Measure how far one network's outputs lie from another's."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from yoloship.artefact.manifest import Manifest
from yoloship.artefact.records import Norm
from yoloship.export.verify.report import UNBOUNDED, BoxCounts, Errors
from yoloship.runtime import formulas
from yoloship.runtime.decode import OBJECTNESS, Floats, class_scores, decode, decode_all
from yoloship.runtime.detections import Settings
from yoloship.runtime.letterbox import Canvases
from yoloship.runtime.nms import nms
from yoloship.runtime.probe import relative_error
from yoloship.runtime.runner import Runner

BEST_CELLS = 100
SAME_BOX_IOU = np.float32(0.9)
# A decoded coordinate is a stride times a raw value, so its errors are measured in coarse cells.
COORDINATE_UNIT = 32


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
            raw += [relative_error(a, b, 1, norm) for a, b in zip(ours, theirs, strict=True)]
        else:
            raw.append(relative_error(table, expected, unit, norm))
        best = np.union1d(*(_best_cells(each, reference.manifest) for each in (table, expected)))
        best_cells.append(relative_error(table[best], expected[best], unit, norm))
    return Errors(max(raw), max(best_cells))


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


def _best_cells(table: Floats, manifest: Manifest) -> np.ndarray:
    return np.argsort(class_scores(table, manifest).max(axis=1))[-BEST_CELLS:]
