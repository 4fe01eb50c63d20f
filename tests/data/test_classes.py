import pytest

from yoloship.artefact.options import read_names
from yoloship.data.classes import match_classes
from yoloship.data.load import open_dataset
from yoloship.errors import DataError


@pytest.mark.parametrize(
    ("model", "data", "expected", "logged"),
    [
        ("cat dog", "cat dog", [0, 1], ""),
        ("Potted_Plant dog", "dog pottedplant", [1, 0], ""),
        ("cat dog ant", "dog cat", [1, 0, -1], "left out: ant"),
        ("cat", "dog cat", [1], "missed: dog"),
        ("cat dog sofa", "cat dog couch", [0, 1, 2], "sofa = couch"),
        ("a b c d e", "a b c e d", [0, 1, 2, 4, 3], ""),
        ("cat ant", "cat dog", [0, -1], "left out: ant"),
        ("0 1", "cat dog", [0, 1], "model's classes are only numbered"),
        ("cat dog", "0 1", [0, 1], "data's classes are only numbered"),
        ("0 1", "1 0", [1, 0], ""),
    ],
)
def test_classes_match_by_name_or_else_by_index(caplog, model, data, expected, logged):
    assert match_classes(model.split(), data.split()).tolist() == expected
    assert logged in caplog.text
    assert bool(logged) == bool(caplog.text)


@pytest.mark.parametrize("model", [["ant", "bee"], ["0", "1", "2"]])
def test_no_class_in_common_is_an_error(model):
    with pytest.raises(DataError, match="no name in common"):
        match_classes(model, ["cat", "dog"])


def test_darknets_spelling_of_coco_loses_no_class(shared, caplog):
    darknet = read_names(shared / "data/darknet_yolo_fastest/coco.names")
    coco = open_dataset(shared / "data/coco_val80_json").names

    assert match_classes(darknet, coco).tolist() == list(range(80))
    assert "motorbike = motorcycle" in caplog.text
