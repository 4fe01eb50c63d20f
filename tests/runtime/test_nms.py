"""Blocked NMS against a plain greedy loop."""

import tracemalloc
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import slow_nms
from yoloship.runtime.decode import Candidates
from yoloship.runtime.detections import Settings
from yoloship.runtime.nms import nms

BOX = [10, 10, 50, 50]


def candidates_of(boxes, scores, classes=None):
    classes = np.zeros(len(scores), np.intp) if classes is None else np.array(classes, np.intp)
    xyxy = np.array(boxes, np.float32).reshape(-1, 4)
    return Candidates(xyxy, np.arange(len(xyxy)), np.array(scores, np.float32), classes)


def crowd(seed, count, classes=3, spread=60, offset=0):
    """Whole pixels, so both sides get exact areas; scores tie, and some boxes are empty."""
    random = np.random.default_rng(seed)
    corners = random.integers(0, spread, (count, 2)) + offset
    boxes = np.hstack([corners, corners + random.integers(0, 30, (count, 2))])
    scores = random.integers(1, 20, count) / 20
    return candidates_of(boxes, scores, random.integers(0, classes, count))


def assert_equals_the_loop(candidates, settings):
    boxes, scores = candidates.xyxy.tolist(), candidates.score.tolist()
    # The class rides behind each box, since agnostic NMS is the loop with one class for all.
    triples = [
        ([*box, label], score, 0 if settings.agnostic else label)
        for box, score, label in zip(boxes, scores, candidates.class_id.tolist(), strict=True)
    ]

    kept = nms(candidates, settings)

    found = np.column_stack([kept.xyxy, kept.class_id, kept.score]).tolist()
    assert found == [[*box, score] for box, score, _ in slow_nms(triples, settings)]


@pytest.mark.parametrize("agnostic", [False, True], ids=["by_class", "agnostic"])
@given(
    seed=st.integers(0, 999),
    count=st.integers(0, 120),
    block=st.sampled_from([1, 7, 192]),
    iou=st.sampled_from([0, 0.125, 0.25, 0.5, 0.75, 1]),
    caps=st.tuples(st.sampled_from([1, 40, 30000]), st.sampled_from([1, 9, 300])),
)
def test_nms_equals_a_greedy_loop(agnostic, seed, count, block, iou, caps):
    settings = Settings(0, iou, False, *caps, agnostic=agnostic)

    with patch("yoloship.runtime.nms.BLOCK", block):
        assert_equals_the_loop(crowd(seed, count), settings)


def test_large_coordinates_and_many_classes_lose_no_precision():
    candidates = crowd(0, 700, classes=40, spread=12, offset=8000)

    assert_equals_the_loop(
        candidates._replace(class_id=candidates.class_id * 100), Settings(iou=0.25)
    )


def test_identical_boxes_of_two_classes_both_stay_unless_agnostic():
    dog_and_cat = candidates_of([BOX, BOX], [0.8, 0.9], [1, 0])

    assert nms(dog_and_cat, Settings()).class_id.tolist() == [0, 1]
    assert nms(dog_and_cat, Settings(agnostic=True)).class_id.tolist() == [0]


def test_an_overlap_equal_to_the_threshold_does_not_suppress():
    half = candidates_of([[0, 0, 10, 10], [0, 0, 10, 5]], [0.9, 0.8])

    assert [len(nms(half, Settings(iou=iou)).score) for iou in (0.5, 0.499)] == [2, 1]


def test_a_suppressed_box_suppresses_nothing_along_a_long_chain():
    boxes = [[3 * index, 0, 3 * index + 10, 10] for index in range(599)]

    kept = nms(candidates_of(boxes, np.linspace(1, 0.3, 599)), Settings())

    assert kept.xyxy.tolist() == boxes[::2]


def test_equal_scores_go_to_the_lower_index():
    boxes = [
        [100 * (index // 2), 0, 100 * (index // 2) + 40, 40 + index % 2] for index in range(600)
    ]

    kept = nms(candidates_of(boxes, [0.5] * 600), Settings(max_candidates=400))

    assert kept.xyxy.tolist() == boxes[:400:2]


@pytest.mark.parametrize("cap", ["max_candidates", "max_detections"])
@pytest.mark.parametrize(("limit", "capped"), [(3, True), (5, False), (6, False)])
def test_a_cap_keeps_the_best_and_says_when_it_was_hit(cap, limit, capped):
    scores = [0.3, 0.9, 0.4, 0.8, 0.7]
    apart = candidates_of([[50 * index, 0, 50 * index + 9, 9] for index in range(5)], scores)

    kept = nms(apart, Settings(**{cap: limit}))

    assert kept.score.tolist() == pytest.approx(sorted(scores, reverse=True)[:limit])
    assert kept.capped is capped


def test_30000_candidates_need_no_matrix_of_every_pair():
    candidates = crowd(0, 30_000, classes=1, spread=20)

    tracemalloc.start()
    kept = nms(candidates, Settings(iou=0.125, max_detections=30_000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert not kept.capped
    assert peak < 30_000**2 / 20
