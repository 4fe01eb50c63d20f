"""Small models and obvious slow versions that many tests share."""

import math

import numpy as np

from benchmarks.seeded import lively
from yoloship.artefact.manifest import Canvas, Level, Manifest
from yoloship.model.architectures import build_model
from yoloship.runtime.letterbox import as_floats, letterbox

LEVELS = (Level(8, ((10, 13), (16, 30))), Level(16, ((30, 20), (22, 45))))


def manifest_of(width=64, height=32, classes=3, **changes):
    fields = {"architecture": "test", "names": tuple("abcdefghij"[:classes]), "levels": LEVELS}
    return Manifest(canvas=Canvas(width, height), **fields | changes)


def small_model(size="96x64", names=("cat", "dog", "bird"), architecture="yolov7-tiny"):
    return lively(build_model(architecture, names, canvas=Canvas.parse(size), width=0.125))


def random_maps(manifest, seed=0, batch=1, objectness=0.0):
    """Seeded network outputs in the manifest's layout."""
    random = np.random.default_rng(seed)
    if manifest.layout == "decoded":
        table = random.random((batch, manifest.cells, manifest.fields), np.float32)
        table[..., :4] *= 40
        return [table]
    maps = [
        random.normal(0, 1.5, (batch, *shape)).astype(np.float32)
        for shape in manifest.output_shapes
    ]
    for raw in maps:
        raw[:, 4 :: manifest.fields] += objectness
    return maps


def slow_decode(maps, manifest):
    """Every cell of one image, from the published formulas, in double precision."""
    if manifest.layout == "decoded":
        return maps[0].astype(float)
    rows = []
    for raw, level in zip(maps, manifest.levels, strict=True):
        for index, anchor in enumerate(level.anchors):
            for y, x in np.ndindex(raw.shape[1:]):
                t = raw[index * manifest.fields : (index + 1) * manifest.fields, y, x].tolist()
                s = [1 / (1 + math.exp(-value)) for value in t]
                k = level.scale_xy
                centre = [(k * s[i] - (k - 1) / 2 + (x, y)[i]) * level.stride for i in (0, 1)]
                growth = [
                    (2 * s[i]) ** 2 if level.size_rule == "squared" else math.exp(t[i])
                    for i in (2, 3)
                ]
                rows.append([*centre, growth[0] * anchor[0], growth[1] * anchor[1], *s[4:]])
    return np.array(rows)


def iou(a, b):
    overlap = max(0, min(a[2], b[2]) - max(a[0], b[0])) * max(0, min(a[3], b[3]) - max(a[1], b[1]))
    union = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - overlap
    return overlap / union if union else 0


def slow_nms(candidates, settings):
    """A plain greedy loop over (box, score, class) triples that are in index order."""
    kept = []
    for box, score, class_id in sorted(candidates, key=lambda c: -c[1])[: settings.max_candidates]:
        if all(other != class_id or iou(box, rival) <= settings.iou for rival, _, other in kept):
            kept.append((box, score, class_id))
    return kept[: settings.max_detections]


def assert_same_boxes(found, expected, pixels=1e-3, score=1e-5):
    assert found.class_id.tolist() == expected.class_id.tolist()
    np.testing.assert_allclose(found.score, expected.score, rtol=0, atol=score)
    np.testing.assert_allclose(found.xyxy, expected.xyxy, rtol=1e-5, atol=pixels)
    assert found.capped == expected.capped


def share_matched(found, expected, min_iou=0.9):
    """The share of expected boxes that were found when rounding may reorder near ties."""
    assert len(expected) > 0
    pairs = list(zip(found.xyxy.tolist(), found.class_id, strict=True))
    hits = [
        any(
            label == class_id and (iou(box, other) > min_iou or np.allclose(box, other, atol=0.5))
            for other, label in pairs
        )
        for box, class_id in zip(expected.xyxy.tolist(), expected.class_id, strict=True)
    ]
    return np.mean(hits)


def letterbox_batch(images, manifest):
    canvases, placements = letterbox(images, manifest)
    return as_floats(canvases), placements
