import json
import tracemalloc

import numpy as np
import pytest

from tests.data.builders import coco_json, detections, picture, sample, whole, write
from yoloship.data import matching
from yoloship.data.metrics import COCO_FIGURES, Evaluator
from yoloship.data.records import Split

A, B, C = [0, 0, 40, 40], [100, 0, 140, 40], [200, 0, 240, 40]


def score(truth, found, names=("cat", "dog")):
    evaluator = Evaluator(Split("val", names, [truth]))
    evaluator.add(0, found)
    return evaluator.result()


def assert_equal_to_pycocotools(labels, results):
    """Score COCO results both ways; ours reads the labels through the dataset reader."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    truth, split = COCO(labels), whole(labels)
    image_id = {image["file_name"]: image["id"] for image in truth.imgs.values()}
    categories = sorted(truth.cats)
    evaluator, rounded = Evaluator(split), []
    for index, each in enumerate(split.samples):
        own = [result for result in results if result["image_id"] == image_id[each.path.name]]
        found = detections(
            [[x, y, x + w, y + h] for x, y, w, h in (result["bbox"] for result in own)],
            [result["score"] for result in own],
            [categories.index(result["category_id"]) for result in own],
        )
        evaluator.add(index, found)
        # Both sides get the same float32 numbers.
        rows = zip(own, found.xyxy.tolist(), found.score.tolist(), strict=True)
        rounded += [{**r, "bbox": [x, y, u - x, v - y], "score": s} for r, (x, y, u, v), s in rows]
    reference = COCOeval(truth, truth.loadRes(rounded), "bbox")
    reference.evaluate()
    reference.accumulate()
    reference.summarize()
    metrics = evaluator.result()
    ours = [-1 if (value := getattr(metrics, name)) is None else value for name in COCO_FIGURES]
    np.testing.assert_allclose(ours, reference.stats, rtol=0, atol=1e-6)
    np.testing.assert_allclose(
        [-1 if each.ap is None else each.ap for each in metrics.per_class],
        reference.eval["precision"][..., 0, -1].mean((0, 1)),
        rtol=0,
        atol=1e-6,
    )
    return metrics


def test_real_detections_score_as_in_pycocotools(shared):
    results = shared / "reference/darknet/yolo-fastest-1.1-xl_coco_val80.json"
    labels = shared / "data/coco_val80_json/annotations.json"

    metrics = assert_equal_to_pycocotools(labels, json.loads(results.read_text()))

    assert (round(metrics.ap, 4), round(metrics.ap50, 4), metrics.images) == (0.2298, 0.4548, 79)


@pytest.mark.parametrize("seed", range(8))
def test_crowds_ties_caps_and_faulty_boxes_score_as_in_pycocotools(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(matching, "MAX_PAIRS", 200)
    monkeypatch.setattr(matching, "MAX_IN_TURN", 50)
    random = np.random.default_rng(seed)
    files = [picture(tmp_path / f"{index}.png", (160, 160)).name for index in range(5)]
    truths = [
        {
            "image_id": int(random.integers(4)),
            "category_id": int(random.choice([7, 90])),
            # Some are empty and some cross the edge.
            "bbox": [
                *random.integers(-8, 100, 2).tolist(),
                *(8 * random.integers(0, 16, 2)).tolist(),
            ],
            "area": float(random.choice([100, 32**2, 5000, 96**2, 20000])),
            "iscrowd": int(random.random() < 0.15),
        }
        for _ in range(40)
    ]
    truths = [{**each, "id": number} for number, each in enumerate(truths + truths[:3], 1)]
    content = json.loads(coco_json(files, truths, {7: "cat", 90: "dog", 3: "ant"}))
    content["images"].reverse()
    results = [
        {
            "image_id": truth["image_id"] if random.random() < 0.7 else 0,
            "category_id": truth["category_id"] if random.random() < 0.9 else 3,
            "bbox": np.abs(truth["bbox"] + random.integers(-6, 7, 4)).tolist(),
            "score": round(random.random(), 1),
        }
        for truth in random.choice(truths, 700 if seed % 2 else 60)
    ]

    metrics = assert_equal_to_pycocotools(write(tmp_path / "a.json", json.dumps(content)), results)

    assert metrics.ap > 0


def test_trap_17_one_perfect_detection_scores_one():
    metrics = score(sample([A]), detections([A], [0.9]))

    assert (metrics.ap, metrics.ap_medium) == pytest.approx((1, 1))
    assert metrics.ap_small is None
    assert list(metrics.pr_curves) == ["cat"]
    np.testing.assert_allclose(metrics.pr_curves["cat"], np.ones(101))


def test_no_detections_at_all_score_zero():
    metrics = Evaluator(Split("val", ("cat", "dog"), [sample([A]), sample([])])).result()
    report = json.loads(json.dumps(metrics.to_dict(), allow_nan=False))

    assert [report[key] for key in ("ap", "ap50", "ap75", "images")] == [0, 0, 0, 2]
    assert [each["ap"] for each in report["per_class"]] == [0, None]
    assert metrics.confusion.tolist() == [[0, 0, 1], [0, 0, 0], [0, 0, 0]]


@pytest.mark.parametrize("found", [detections([A], [0.5]), detections([B, A], [0.9, 0.5])])
def test_trap_18_a_difficult_object_is_neither_hit_nor_miss(found):
    metrics = score(sample([A, B], difficult=np.array([False, True])), found)

    assert (metrics.ap, metrics.best_f1.f1) == pytest.approx((1, 1))
    assert metrics.per_class[0].objects == metrics.confusion.sum() == 1


def test_a_box_inside_a_crowd_is_ignored_but_inside_a_difficult_object_is_wrong():
    found, second = detections([[100, 0, 110, 10], A], [0.9, 0.5]), np.array([False, True])

    in_crowd = score(sample([A, B], crowd=second), found)
    in_difficult = score(sample([A, B], difficult=second), found)

    assert (in_crowd.ap, in_crowd.best_f1.precision) == pytest.approx((1, 1))
    assert (in_difficult.ap, in_difficult.best_f1.precision) == pytest.approx((0.5, 0.5))


def test_classes_that_the_data_lacks_are_left_out():
    assert score(sample([A]), detections([B, A], [0.9, 0.5], [-1, 0])).ap == pytest.approx(1)


@pytest.mark.parametrize("seed", range(5))
def test_the_best_f1_is_the_best_of_every_threshold(seed):
    random = np.random.default_rng(seed)
    places = np.array([[50 * index, 0, 50 * index + 40, 40] for index in range(20)])
    chosen = random.integers(0, 20, 30)  # the first 12 places hold a truth
    found = detections(places[chosen], random.integers(1, 10, 30) / 10)

    def f1_above(conf):
        kept = chosen[found.score > conf]
        return 2 * len(set(kept[kept < 12])) / (len(kept) + 12)

    best = score(sample(places[:12]), found).best_f1

    assert best.f1 == pytest.approx(max(map(f1_above, [0, *found.score])))
    assert best.f1 == pytest.approx(f1_above(best.conf))


def test_the_confusion_matrix_counts_true_against_detected_classes():
    truth = sample([A, B, C], [0, 0, 1])
    found = detections([A, B, [300, 0, 340, 40], A], [0.9, 0.8, 0.7, 0.6], [1, 1, 0, 0])

    assert score(truth, found).confusion.tolist() == [[1, 1, 0], [0, 0, 1], [1, 1, 0]]


def grid_of(count):
    corners = 20 * np.stack(np.divmod(np.arange(count), 40), 1)
    return np.hstack([corners, corners + 16])


@pytest.mark.parametrize("count", [101, 250, 2000])
def test_perfect_detections_of_a_crowded_image_score_one_and_the_cap_is_stated(count):
    metrics = score(sample(grid_of(count)), detections(grid_of(count), [0.9] * count))

    assert (metrics.ap, metrics.ar100, metrics.ar10) == pytest.approx((1, 1, 10 / count))
    assert metrics.to_dict()["detection_cap"] == 2 * count
    assert f"up to {2 * count:,} boxes of a class" in str(metrics)


def test_up_to_100_labels_the_cap_is_cocos_and_crowds_do_not_raise_it():
    truth = sample(grid_of(120), crowd=np.arange(120) >= 100)
    found = detections([[900, 900, 950, 950], *grid_of(100)], [0.9] + [0.5] * 100)

    metrics = score(truth, found)

    assert (metrics.detection_cap, metrics.ar100) == (100, pytest.approx(0.99))
    assert "COCO" not in str(metrics)


def test_each_detection_is_matched_to_its_label_at_each_overlap():
    truths = [sample([A]), sample([B, C], [0, 1], [False, True])]
    evaluator = Evaluator(Split("val", ("cat", "dog"), truths))
    evaluator.add(1, detections([C, [100, 0, 140, 25], B], [0.7, 0.9, 0.8], [1, 0, 0]))

    matches = evaluator.result().matches

    hit, wrong, ignored = matching.HIT, matching.WRONG, matching.IGNORED
    assert matches.image.tolist() == [1, 1, 1]
    assert matches.truth.tolist() == [1, matching.NO_TRUTH, 2]
    assert matches.outcome[0, [0, -1]].tolist() == [[hit, wrong, ignored], [wrong, hit, ignored]]


def test_memory_follows_the_boxes_with_1203_classes_on_5000_images():
    random, names = np.random.default_rng(0), tuple(map(str, range(1203)))
    truths = [sample(grid_of(12), random.integers(1203, size=12)) for _ in range(5000)]
    tracemalloc.start()
    try:
        evaluator = Evaluator(Split("val", names, truths))
        for index, truth in enumerate(truths):
            classes = [*truth.class_id, *random.integers(1203, size=288)]
            evaluator.add(index, detections(grid_of(300), np.linspace(1, 0.1, 300), classes))
        report = evaluator.result().to_dict()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

    assert report["ap"] == pytest.approx(1)
    assert peak < 200 * 300 * 5000  # bytes a box: 300 MB
