import numpy as np
import pytest

from tests.data.builders import detections, sample
from yoloship.data import bootstrap
from yoloship.data.bootstrap import draw_images, paired_loss, resample
from yoloship.data.records import Split
from yoloship.data.scoring import score

NAMES = ("cat", "dog", "rare", "absent")


def scene(random, rare=False):
    corner = random.uniform(0, 400, (4, 2))
    boxes = np.hstack([corner, corner + random.uniform(30, 90, (4, 2))])
    classes = [2 if rare else 0, *random.integers(2, size=3)]
    return sample(boxes, classes, random.random(4) < [0, 0, 0, 0.3])


def seen(truth, random, blur):
    """Two shaky boxes for each label."""
    boxes = np.tile(truth.xyxy, (2, 1)) + random.normal(0, blur, (8, 4))
    return detections(boxes, random.random(8), np.tile(truth.class_id, 2))


def scored(truths, found):
    return score(Split("val", NAMES, list(truths)), found)


@pytest.fixture(scope="module")
def images():
    random = np.random.default_rng(0)
    truths = [scene(random, rare=index == 0) for index in range(25)]
    return truths, [seen(truth, random, 5) for truth in truths]


@pytest.mark.parametrize("figure", ["ap", "ap50", "ap75"])
def test_each_draw_scores_as_those_images_would_if_copied_out(images, figure, monkeypatch):
    monkeypatch.setattr(bootstrap, "MAX_CELLS", 300)
    ours = resample(scored(*images), figure, draws=12)
    weighted = resample(scored(*images), figure, draws=12, by_objects=True)

    for row, counts in enumerate(draw_images(25, 12)):
        drawn = np.repeat(np.arange(25), counts.astype(int))
        slow = scored(*([part[index] for index in drawn] for part in images))
        per_class = np.array([getattr(each, figure) for each in slow.per_class], float)
        objects = [each.objects for each in slow.per_class]
        assert ours.overall[row] == pytest.approx(getattr(slow, figure), abs=1e-12)
        np.testing.assert_allclose(ours.per_class[row], per_class, atol=1e-12)
        expected = np.average(np.nan_to_num(per_class), weights=objects)
        assert weighted.overall[row] == pytest.approx(expected, abs=1e-12)
    assert 0 < np.isnan(ours.per_class[:, 2]).sum() < 12  # some draws lack the rare class


def test_a_model_loses_exactly_nothing_to_itself_however_its_ap_varies(images):
    draws = resample(scored(*images))

    assert draws.overall.std() > 0.01
    assert paired_loss(draws, resample(scored(*images))) == (0, 0, 0)


def test_a_loss_on_one_class_shows_there_alone(images):
    truths, found = images
    before = resample(scored(truths, found))
    after = resample(scored(truths, [boxes[boxes.class_id != 1] for boxes in found]))

    assert paired_loss(before, after, class_id=0) == (0, 0, 0)
    assert paired_loss(before, after, class_id=1).low > 0.1
    with pytest.raises(ValueError, match="Without labels"):
        paired_loss(before, after, class_id=3)


def test_draws_of_another_seed_are_not_paired(images):
    with pytest.raises(ValueError, match="same images"):
        paired_loss(resample(scored(*images)), resample(scored(*images), seed=1))


def test_about_nine_intervals_in_ten_hold_the_true_loss():
    random = np.random.default_rng(1)

    def loss(count, draws):
        truths = [scene(random) for _ in range(count)]
        models = ([seen(truth, random, blur) for truth in truths] for blur in (4, 5))
        return paired_loss(*(resample(scored(truths, found), draws=draws) for found in models))

    true = loss(6000, 1).value
    held = [each.low <= true <= each.high for each in (loss(30, 200) for _ in range(100))]

    assert true > 0.02
    assert 82 <= sum(held) <= 97
