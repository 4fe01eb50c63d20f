"""Sparse decode on the CPU: only cells whose objectness passes are read any further."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from yoloship.errors import ModelError
from yoloship.runtime import formulas
from yoloship.runtime.detections import Settings
from yoloship.runtime.manifest import BOX_FIELDS, Level, Manifest

Floats = NDArray[np.float32]
OBJECTNESS = 4


class Candidates(NamedTuple):
    """Boxes over the threshold, in index order: level, anchor, row, column, class."""

    xyxy: Floats  # (cells, 4) canvas pixels, one row for each surviving cell
    cell: NDArray[np.intp]  # (N,) row of `xyxy`
    score: Floats  # (N,)
    class_id: NDArray[np.intp]  # (N,)


def non_finite_error(manifest: Manifest) -> ModelError:
    advice = "Use fp32." if manifest.precision == "fp16" else "Its weights are damaged."
    return ModelError(f"The {manifest.precision} network gave NaN or infinite values. {advice}")


def objectness_floor(conf: float, manifest: Manifest) -> float:
    """A raw objectness at or below which no score can pass; the exact test follows later."""
    if manifest.layout == "decoded":
        return conf
    if conf <= 0:
        return -math.inf
    # The margin covers float32 rounding in the sigmoid, which is coarsest near 1.
    relaxed = conf * (1 - 1e-5)
    return math.log(relaxed / (1 - relaxed))


def decode(outputs: list[Floats], manifest: Manifest, settings: Settings) -> Candidates:
    """Find the candidates in one image's network outputs (no batch axis)."""
    floors = settings.floors(manifest)
    rows = _surviving_rows(outputs, manifest, objectness_floor(float(floors.min()), manifest))
    scores, classes = rows[:, OBJECTNESS, None], rows[:, BOX_FIELDS:]
    if not settings.multi_label:
        # The sigmoid keeps order, so the other classes need not pass through it.
        best = classes.argmax(axis=1)[:, None]
        classes, floors = np.take_along_axis(classes, best, axis=1), floors[best]
    if manifest.score_rule == "product":
        scores = scores * _probabilities(classes, manifest)
    passed = np.flatnonzero(scores > floors)
    cell, class_id = np.divmod(passed, scores.shape[1])
    xyxy = np.stack(formulas.corners(*rows[:, :4].T), axis=1)
    return Candidates(
        xyxy, cell, scores.take(passed), class_id if settings.multi_label else best[cell, 0]
    )


def decode_all(outputs: list[Floats], manifest: Manifest) -> Floats:
    """One image's outputs in the `decoded` layout, (cells, 5 + classes)."""
    rows = _surviving_rows(outputs, manifest, -math.inf)
    rows[:, BOX_FIELDS:] = _probabilities(rows[:, BOX_FIELDS:], manifest)
    return rows


def _probabilities(classes: Floats, manifest: Manifest) -> Floats:
    return classes if manifest.layout == "decoded" else formulas.sigmoid(classes)


def _surviving_rows(outputs: list[Floats], manifest: Manifest, floor: float) -> Floats:
    """Box, objectness and raw class values of each cell whose raw objectness is over `floor`."""
    if manifest.layout == "decoded":
        (table,) = outputs
        passed = _finite(table[:, OBJECTNESS], manifest) > floor
        return _finite(table[passed], manifest)
    maps = zip(outputs, manifest.levels, strict=True)
    return np.concatenate([_decode_level(raw, level, manifest, floor) for raw, level in maps])


def _decode_level(raw: Floats, level: Level, manifest: Manifest, floor: float) -> Floats:
    fields = raw.reshape(len(level.anchors), manifest.fields, *raw.shape[1:])
    passed = _finite(fields[:, OBJECTNESS], manifest) > floor
    if not len(survivors := np.flatnonzero(passed)):
        return np.empty((0, manifest.fields), np.float32)
    anchor, row, column = np.unravel_index(survivors, passed.shape)
    rows = _finite(fields[anchor, :, row, column], manifest)
    activated = formulas.sigmoid(rows[:, :BOX_FIELDS])
    cells = np.array([column, row], np.float32).T
    stride, scale_xy = np.float32(level.stride), np.float32(level.scale_xy)
    rows[:, :2] = formulas.box_centre(activated[:, :2], cells, stride, scale_xy)
    anchors = np.array(level.anchors, np.float32)[anchor]
    if level.size_rule == "squared":
        rows[:, 2:4] = formulas.squared_size(activated[:, 2:4], anchors)
    else:
        rows[:, 2:4] = formulas.exp_size(rows[:, 2:4], anchors)
    rows[:, OBJECTNESS] = activated[:, OBJECTNESS]
    return rows


def _finite(values: Floats, manifest: Manifest) -> Floats:
    """Return the values as float32; NaN must never read as "no objects"."""
    values = np.ascontiguousarray(values, np.float32)
    if not np.isfinite(values).all():
        raise non_finite_error(manifest)
    return values
