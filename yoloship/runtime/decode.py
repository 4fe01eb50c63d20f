"""Sparse decode on the CPU: only cells whose objectness passes are read any further."""

import functools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from yoloship.artefact.manifest import BOX_FIELDS, Canvas, Level, Manifest
from yoloship.errors import ModelError
from yoloship.runtime import formulas
from yoloship.runtime.detections import Settings

Floats = NDArray[np.float32]
OBJECTNESS = 4


class Survivors(NamedTuple):
    """One image's cells whose raw objectness is over a floor, as the network gave them."""

    cell: NDArray[np.intp]  # (N,) rising: level, anchor, row, column
    rows: Floats  # (N, 5 + classes)


class Candidates(NamedTuple):
    """Boxes over the threshold, in index order: level, anchor, row, column, class."""

    xyxy: Floats  # (cells, 4) canvas pixels, one row for each surviving cell
    cell: NDArray[np.intp]  # (N,) row of `xyxy`
    score: Floats  # (N,)
    class_id: NDArray[np.intp]  # (N,)


_NOTHING = Candidates(
    np.empty((0, 4), np.float32),
    np.empty(0, np.intp),
    np.empty(0, np.float32),
    np.empty(0, np.intp),
)


def non_finite_error(manifest: Manifest) -> ModelError:
    advice = "Use fp32." if manifest.holds_fp16 else "Its weights are damaged."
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
    floor = objectness_floor(float(floors.min()), manifest)
    return candidates_of(survivors_of(outputs, manifest, floor), manifest, floors, settings)


def decode_all(outputs: list[Floats], manifest: Manifest) -> Floats:
    """One image's outputs in the `decoded` layout, (cells, 5 + classes)."""
    rows = _decoded(survivors_of(outputs, manifest, -math.inf), manifest)
    rows[:, BOX_FIELDS:] = _probabilities(rows[:, BOX_FIELDS:], manifest)
    return rows


def class_scores(table: Floats, manifest: Manifest) -> Floats:
    """(cells, classes), from a table in the `decoded` layout."""
    return formulas.score(
        table[:, OBJECTNESS, None], table[:, BOX_FIELDS:], manifest.objectness_only
    )


def survivors_of(outputs: list[Floats], manifest: Manifest, floor: float) -> Survivors:
    if manifest.layout == "decoded":
        (table,) = outputs
        index = np.flatnonzero(finite(table[:, OBJECTNESS], manifest) > floor)
        return Survivors(index, table[index])
    indices, rows, first = [], [], 0
    for raw, level in zip(outputs, manifest.levels, strict=True):
        fields = raw.reshape(len(level.anchors), manifest.fields, -1)
        passed = np.flatnonzero(finite(fields[:, OBJECTNESS], manifest) > floor)
        anchor, place = np.divmod(passed, fields.shape[2])
        indices.append(passed + first)
        rows.append(fields[anchor, :, place])
        first += len(fields) * fields.shape[2]
    return Survivors(np.concatenate(indices), np.concatenate(rows))


def candidates_of(
    survivors: Survivors, manifest: Manifest, floors: Floats, settings: Settings
) -> Candidates:
    """`floors` is `settings.floors(manifest)`."""
    if not len(survivors.cell):  # the usual frame of a camera
        return _NOTHING
    rows = _decoded(survivors, manifest)
    scores, classes = rows[:, OBJECTNESS, None], rows[:, BOX_FIELDS:]
    if not settings.multi_label:
        # The sigmoid keeps order, so the other classes need not pass through it.
        best = classes.argmax(axis=1)
        classes, floors = classes[np.arange(len(best)), best, None], floors[best, None]
    scores = formulas.score(scores, _probabilities(classes, manifest), manifest.objectness_only)
    passed = np.flatnonzero(scores > floors)
    cell, class_id = np.divmod(passed, scores.shape[1])
    xyxy = np.array(formulas.corners(*rows[:, :4].T)).T
    return Candidates(
        xyxy, cell, scores.take(passed), class_id if settings.multi_label else best[cell]
    )


def finite(values: Floats, manifest: Manifest) -> Floats:
    """Return the values as float32; NaN must never read as "no objects"."""
    values = np.ascontiguousarray(values, np.float32)
    if not np.isfinite(values).all():
        raise non_finite_error(manifest)
    return values


def _probabilities(classes: Floats, manifest: Manifest) -> Floats:
    return classes if manifest.layout == "decoded" else formulas.sigmoid(classes)


def _decoded(survivors: Survivors, manifest: Manifest) -> Floats:
    """The rows with box and objectness decoded, in place, and the class values still raw."""
    rows = finite(survivors.rows, manifest)
    if manifest.layout == "decoded":
        return rows
    table = _geometry(manifest.levels, manifest.canvas).take(survivors.cell, axis=1)
    cell, anchor, stride, scale_xy, by_exp = table[:2], table[2:4], table[4], table[5], table[6]
    logits = rows[:, :BOX_FIELDS].T
    values = formulas.sigmoid(np.ascontiguousarray(logits))
    values[:2] = formulas.box_centre(values[:2], cell, stride, scale_xy)
    values[2:4] = formulas.squared_size(values[2:4], anchor)
    if by_exp.any():
        values[2:4] = np.where(by_exp, formulas.exp_size(logits[2:4], anchor), values[2:4])
    logits[:] = values
    return rows


@functools.lru_cache(maxsize=8)
def _geometry(levels: tuple[Level, ...], canvas: Canvas) -> Floats:
    """(7, cells): column, row, anchor width and height, stride, scale_xy, 1 for the exp rule."""
    slabs = []
    for level in levels:
        row, column = np.indices((canvas.height // level.stride, canvas.width // level.stride))
        rules = level.stride, level.scale_xy, level.size_rule == "exp"
        for anchor in level.anchors:
            lines = np.broadcast_arrays(column.ravel(), row.ravel(), *anchor, *rules)
            slabs.append(np.array(lines, np.float32))
    return np.concatenate(slabs, axis=1)
