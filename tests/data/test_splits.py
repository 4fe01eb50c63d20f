import pytest

from tests.data.builders import LINE, coco_json, labels_of, picture, write, yolo_set
from yoloship.data.load import open_dataset
from yoloship.errors import DataError


def names(split):
    return set(labels_of(split))


def test_data_without_validation_holds_out_a_seeded_part_that_eval_finds_again(tmp_path):
    data = yolo_set(tmp_path / "a", *[LINE] * 20)
    train, val = map(names, open_dataset(data).training_splits())

    assert (len(train), len(val), train & val) == (16, 4, set())
    assert names(open_dataset(data, seed=1).split("val")) != val
    moved = open_dataset(data.parent.rename(tmp_path / "b"))
    assert names(moved.evaluation_split("val")) == val
    assert names(moved.evaluation_split("train")) == train
    assert names(moved.evaluation_split(None)) == train | val


def test_both_parts_get_labelled_images_however_few_there_are(tmp_path):
    dataset = open_dataset(yolo_set(tmp_path, LINE, LINE, *[""] * 10))

    assert [sum(map(len, labels_of(s).values())) for s in dataset.training_splits()] == [1, 1]


def test_augmented_copies_of_a_photo_stay_on_one_side(tmp_path):
    files = [f"{photo}_jpg.rf.{copy}.jpg" for photo in range(5) for copy in "abc"]
    for name in files:
        picture(tmp_path / name)

    val = open_dataset(write(tmp_path / "a.json", coco_json(files))).split("val")

    assert len(val.samples) == 3
    assert len({name[0] for name in names(val)}) == 1


def test_training_on_a_lone_validation_file_leaves_val_whole(tmp_path):
    files = [picture(tmp_path / f"{index}.jpg").name for index in range(5)]
    dataset = open_dataset(write(tmp_path / "instances_val2017.json", coco_json(files)))

    train, held_out = dataset.training_splits()

    assert names(dataset.split("val")) == set(files)
    assert names(dataset.split("holdout")) == names(held_out) == set(files) - names(train)


def test_the_test_split_is_never_used_for_validation(tmp_path):
    data = yolo_set(tmp_path, *[LINE] * 5, yaml="train: images\ntest: gone\nnames: [cat]")

    assert [len(split.samples) for split in open_dataset(data).training_splits()] == [4, 1]


def test_an_unknown_split_lists_those_present(tmp_path):
    with pytest.raises(DataError, match=r"no split 'test'\. Choose from: train, val\."):
        open_dataset(yolo_set(tmp_path, LINE)).split("test")
