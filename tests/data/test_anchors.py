import numpy as np
import pytest

from tests.data.builders import sample
from yoloship.artefact.manifest import Canvas
from yoloship.data.anchors import anchor_coverage, box_sizes, fit_anchors
from yoloship.data.records import Split
from yoloship.model.architectures import P5_ANCHORS

CANVAS = Canvas(640, 640)


def split_of(sizes, **fields):
    return Split("train", ("cat",), [sample([[0, 0, *size] for size in sizes], **fields)])


def test_trap_21_sizes_follow_the_resize_rule_and_leave_out_crowds():
    split = split_of([(100, 100), (500, 300)], size=(1280, 320), crowd=[False, True])

    assert box_sizes(split, CANVAS, "letterbox").tolist() == [[50, 50]]
    assert box_sizes(split, CANVAS, "stretch").tolist() == [[50, 200]]


def test_trap_15_coverage_is_the_share_of_boxes_that_fit_an_anchor():
    sizes = np.exp(np.random.default_rng(0).uniform(0, 6, (300, 2)))
    anchors = [anchor for level in P5_ANCHORS for anchor in level]
    fits = [any(max(w / a, a / w, h / b, b / h) < 4 for a, b in anchors) for w, h in sizes]

    coverage = anchor_coverage(split_of(sizes), CANVAS, "letterbox", P5_ANCHORS)

    assert coverage == pytest.approx(np.mean(fits))
    assert 0 < coverage < 1


def test_trap_21_a_seeded_fit_covers_objects_that_the_defaults_miss():
    split = split_of(np.random.default_rng(0).uniform((2, 80), (5, 400), (200, 2)))

    fitted, again = (fit_anchors(split, CANVAS, "letterbox", P5_ANCHORS) for _ in range(2))

    assert anchor_coverage(split, CANVAS, "letterbox", P5_ANCHORS) < 0.1
    assert anchor_coverage(split, CANVAS, "letterbox", fitted) == 1
    assert fitted.shape == (3, 3, 2)
    assert (np.diff(fitted.prod(-1).ravel()) >= 0).all()
    np.testing.assert_array_equal(fitted, again)


def test_fewer_boxes_than_anchors_can_be_fitted():
    fitted = fit_anchors(split_of([(30, 60)]), CANVAS, "letterbox", P5_ANCHORS)

    assert [30, 60] in fitted.reshape(-1, 2).tolist()
