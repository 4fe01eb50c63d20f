"""Real datasets load as they were published."""

import numpy as np
import pytest

from tests.data.builders import labels_of, whole
from yoloship.data.headers import measure_image
from yoloship.data.load import image_paths, open_dataset
from yoloship.errors import DataError
from yoloship.runtime.images import find_images, image_size


@pytest.mark.parametrize(
    ("path", "classes", "counts"),
    [
        ("bccd_voc", 3, {"train": (205, 2804), "val": (87, 1137), "test": (72, 945)}),
        # One of the 2,108 published training boxes repeats another.
        ("chess_yolo", 13, {"train": (202, 2107), "valid": (58, 386), "test": (29, 376)}),
        ("chess_yolo/data.yaml", 13, {"validation": (58, 386)}),
        ("chess_yolo/valid/images", 13, {"all": (58, 386)}),
        ("coco128", 80, {"train": (128, 929), "val": (128, 929)}),
        ("coco_val80_json", 80, {"all": (79, 624)}),
        ("coco_val80_json/annotations.json", 80, {"all": (79, 624)}),
        ("voc100_multiformat", 20, {"all": (100, 273)}),
    ],
)
def test_a_published_set_has_its_published_counts(shared, path, classes, counts):
    dataset = open_dataset(shared / "data" / path)

    assert len(dataset.names) == classes
    for name, expected in counts.items():
        samples = dataset.split(name).samples
        assert (len(samples), sum(len(sample.xyxy) for sample in samples)) == expected


@pytest.mark.parametrize(
    "labels",
    [
        "yolo_format",
        "yolo_format/obj.data",
        "yolo_format/train.txt",
        "yolo_format/obj_train_data",
        "coco_format_v1",
        "coco_format_v2/instances_v2.json",
    ],
)
def test_the_same_labels_in_another_format_give_the_boxes_and_held_out_part_of_voc(shared, labels):
    root = shared / "data/voc100_multiformat"
    voc, other = (open_dataset(root / p, root / "images") for p in ("pascalvoc_format", labels))
    expected, found = labels_of(voc.evaluation_split()), labels_of(other.evaluation_split())

    assert found.keys() == expected.keys()
    for name, rows in expected.items():
        ours, theirs = (
            sorted(each, key=lambda row: (row[0], *map(round, row[1:])))
            for each in (found[name], rows)
        )
        assert [row[0] for row in ours] == [row[0] for row in theirs]
        np.testing.assert_allclose([r[1:] for r in ours], [r[1:] for r in theirs], atol=1e-3)
    assert labels_of(other.split("val")).keys() == labels_of(voc.split("val")).keys()


def test_voc_keeps_its_difficult_boxes_and_coco_its_crowds(shared):
    voc, coco = whole(shared / "data/voc100_multiformat"), whole(shared / "data/coco_val80_json")

    assert sum(sample.difficult.sum() for sample in voc.samples) == 38
    assert sum(sample.crowd.sum() for sample in coco.samples) == 5
    assert voc.names == tuple(sorted(voc.names))


def test_labels_without_their_images_ask_for_the_images_option(shared):
    with pytest.raises(DataError, match=r"cannot use 100 of its 100 images.*--images"):
        whole(shared / "data/voc100_multiformat/coco_format_v1")


def test_a_validation_set_that_repeats_the_training_set_is_pointed_out(shared, caplog):
    open_dataset(shared / "data/coco128").training_splits()

    assert "128 of 128 validation images are training images too" in caplog.text


@pytest.mark.parametrize(
    ("path", "count"),
    [("bccd_voc", 87), ("exif_orientation", 8), ("exif_orientation/Landscape_1.jpg", 1)],
)
def test_image_paths_gives_the_validation_images_or_plain_pictures(shared, path, count):
    assert len(image_paths(shared / "data" / path)) == count


def test_the_quick_size_of_every_real_image_is_the_decoders(shared):
    images = list(find_images(shared / "data"))

    assert len(images) > 900
    assert [measure_image(image)[0] for image in images] == [image_size(image) for image in images]
