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
    rows = decode_rows(outputs, manifest, objectness_floor(settings.conf, manifest))
    objectness = rows[:, OBJECTNESS, None]
    scores = (
        objectness if manifest.score_rule == "objectness" else objectness * rows[:, BOX_FIELDS:]
    )
    conf = np.float32(settings.conf)
    if settings.multi_label:
        cell, class_id = np.divmod(np.flatnonzero(scores > conf), scores.shape[1])
    else:
        cell = np.flatnonzero(scores.max(axis=1) > conf)
        class_id = scores[cell].argmax(axis=1)
    xyxy = np.stack(formulas.corners(*rows[:, :4].T), axis=1)
    return Candidates(xyxy, cell, scores[cell, class_id], class_id)


def decode_rows(outputs: list[Floats], manifest: Manifest, floor: float = -math.inf) -> Floats:
    """Rows of the `decoded` layout for one image's cells whose raw objectness is over `floor`."""
    if manifest.layout == "decoded":
        (table,) = outputs
        passed = _finite(table[:, OBJECTNESS], manifest) > floor
        return _finite(table[passed], manifest)
    maps = zip(outputs, manifest.levels, strict=True)
    return np.concatenate([_decode_level(raw, level, manifest, floor) for raw, level in maps])


def _decode_level(raw: Floats, level: Level, manifest: Manifest, floor: float) -> Floats:
    fields = raw.reshape(len(level.anchors), manifest.fields, *raw.shape[1:])
    passed = _finite(fields[:, OBJECTNESS], manifest) > floor
    anchor, row, column = np.unravel_index(np.flatnonzero(passed), passed.shape)
    logits = _finite(fields[anchor, :, row, column], manifest)
    rows = formulas.sigmoid(logits)
    cells = np.stack([column, row], axis=1).astype(np.float32)
    rows[:, :2] = formulas.box_centre(
        rows[:, :2], cells, np.float32(level.stride), np.float32(level.scale_xy)
    )
    anchors = np.array(level.anchors, np.float32)[anchor]
    if level.size_rule == "squared":
        rows[:, 2:4] = formulas.squared_size(rows[:, 2:4], anchors)
    else:
        rows[:, 2:4] = formulas.exp_size(logits[:, 2:4], anchors)
    return rows


def _finite(values: Floats, manifest: Manifest) -> Floats:
    """Return the values as float32; NaN must never read as "no objects"."""
    values = np.ascontiguousarray(values, np.float32)
    if not np.isfinite(values).all():
        raise non_finite_error(manifest)
    return values
