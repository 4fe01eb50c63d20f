"""Small rebuilds of datasets that users report as misread or refused."""

import pytest

from tests.data.builders import used_in_training
from yoloship.data.load import open_dataset
from yoloship.errors import DataError
from yoloship.workflows.inspect_data import inspect_data

BOX = [40, 30, 120, 90]


@pytest.mark.parametrize(
    ("case", "classes", "counts", "box"),
    [
        ("class_named_train", ("bus", "car", "train"), (12, 3), BOX),
        ("two_class_lists", ("cat", "dog"), (8, 2), BOX),
        ("rotated_box", ("cat",), (5, 1), [70, 20, 90, 100]),
        ("unused_parent_category", ("cat",), (5, 1), BOX),
        ("empty_val", ("cat",), (8, 2), BOX),
        ("annotation_lines_by_split", ("cat",), (4, 4), BOX),
        ("sixth_column", ("cat",), (5, 1), BOX),
        ("labelme", ("cat",), (5, 1), BOX),
        ("cvat_xml", ("cat",), (5, 1), BOX),
    ],
)
def test_every_image_is_used_with_its_box(shared, case, classes, counts, box):
    data = shared / "cases" / case
    train, val = open_dataset(data).training_splits()
    objects = [each for boxes in used_in_training(data).values() for each in boxes]

    assert (train.names, (len(train.samples), len(val.samples))) == (classes, counts)
    each_class = sum(counts) // len(classes)
    assert sorted(objects) == [[name, *box] for name in classes for _ in range(each_class)]
    assert inspect_data(data).usable


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("mixed_label_formats", "holds YOLO labels .* as VOC"),
        ("box_and_landmarks", "kpt_shape"),
        ("other_cameras_images", "6 of its 6 images.*'cam1/0000.jpg' is not below"),
    ],
)
def test_a_dataset_whose_meaning_is_in_doubt_is_refused(shared, case, cause):
    with pytest.raises(DataError, match=cause):
        open_dataset(shared / "cases" / case).training_splits()
    assert not inspect_data(shared / "cases" / case).usable


def test_a_validation_split_of_copies_is_reported(shared, caplog):
    data = shared / "cases/val_copies_train"

    open_dataset(data).training_splits()
    report = inspect_data(data)

    assert "6 of 6 validation images are training images too" in caplog.text
    assert report.shared_images == len(report.faults) == 6
