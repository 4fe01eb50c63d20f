import json
from dataclasses import replace

import numpy as np
import pytest

from tests.support import manifest_of
from yoloship import Detections, YoloshipError
from yoloship.runtime.detections import Settings

MANIFEST = manifest_of(names=("cat", "Cat", "hot dog", "0"))
FOUND = Detections(
    np.array([[0, 0, 1.234, 2], [1, 1, 3, 3], [2, 2, 4, 4]], np.float32),
    np.array([0.9, 0.5, 0.3], np.float32),
    np.array([1, 0, 1], np.int32),
    ("cat", "犬"),
    8,
    6,
)


@pytest.mark.parametrize(
    ("classes", "wanted"),
    [
        ("Cat", [1]),
        ("CAT", [0, 1]),
        ([" hot dog", np.int64(0)], [0, 2]),
        ("0", [3]),
        ("2", [2]),
        (0, [0]),
        ([], []),
    ],
    ids=repr,
)
def test_a_class_is_its_exact_name_or_its_name_in_any_case_or_its_number(classes, wanted):
    assert np.flatnonzero(Settings(classes=classes).floors(MANIFEST) < 1).tolist() == wanted


@pytest.mark.parametrize("key", ["horse", 4, -1, 1.5])
def test_an_unknown_class_is_refused_with_the_models_classes(key):
    for settings in (Settings(classes=[key]), Settings(class_conf={key: 0.5})):
        with pytest.raises(YoloshipError, match=f"no class '{key}'.*cat, Cat, hot dog"):
            settings.floors(MANIFEST)


def test_a_class_threshold_overrides_conf_but_not_the_class_filter():
    settings = Settings(0.5, classes=[0, 2], class_conf={"hot dog": 0.125, 1: 0.25})

    assert settings.floors(MANIFEST).tolist() == [0.5, 1, 0.125, 1]


def test_equal_settings_hash_alike_and_survive_copying():
    settings = Settings(classes=iter([1, 2]), class_conf={1: 0.5})

    assert len({settings, replace(settings), Settings(classes=[1, 2], class_conf=[(1, 0.5)])}) == 1


@pytest.mark.parametrize(
    "mistake",
    [
        {"conf": 25},
        {"conf": float("nan")},
        {"conf": "0.3"},
        {"iou": -0.1},
        {"iou": None},
        {"max_candidates": 0},
        {"max_detections": 10**6},
        {"max_detections": 2.5},
    ],
    ids=str,
)
def test_a_setting_out_of_range_is_refused_by_name(mistake):
    with pytest.raises(YoloshipError, match=f"^{next(iter(mistake))} must be"):
        Settings(**mistake)


def test_the_eval_preset_takes_its_overlap_from_the_model():
    preset = Settings.for_evaluation(manifest_of(eval_iou=0.6))

    assert (preset.conf, preset.iou, preset.multi_label) == (0.001, 0.6, True)


@pytest.mark.parametrize(
    ("index", "rows"),
    [(FOUND.class_id == 1, [0, 2]), (slice(2), [0, 1]), (-1, [2]), ([2, 0], [2, 0]), ([], [])],
    ids=["mask", "slice", "number", "list", "nothing"],
)
def test_indexing_keeps_the_arrays_parallel(index, rows):
    chosen = FOUND[index]

    assert chosen.xyxy.shape == (len(chosen), 4) == (len(rows), 4)
    for field in ("xyxy", "score", "class_id"):
        assert np.array_equal(getattr(chosen, field), getattr(FOUND, field)[rows])


def test_the_plain_form_is_the_documented_json():
    assert json.loads(json.dumps(FOUND[0].to_dict())) == {
        "width": 8,
        "height": 6,
        "detections": [{"xyxy": [0, 0, 1.23, 2], "score": 0.9, "class_id": 1, "name": "犬"}],
        "capped": False,
    }
