"""No labelled image is lost or given another's labels, and every other file is counted."""

import json
import logging
import shutil

import numpy as np
import pytest
from PIL import Image

from tests.data.builders import (
    BOX,
    FORMATS,
    LINE,
    coco_json,
    faults_of,
    labelled_folder,
    labels_of,
    picture,
    used_in_training,
    voc_object,
    voc_xml,
    whole,
    write,
    write_labels,
    yolo_set,
)
from yoloship.data.faults import FaultKind
from yoloship.data.load import open_dataset
from yoloship.errors import DataError
from yoloship.workflows.inspect_data import inspect_data

CAT, DOG = ["cat", *BOX], ["dog", *BOX]


@pytest.mark.parametrize("format", ["YOLO", "VOC", "LabelMe"])
@pytest.mark.parametrize(
    "splits",
    [
        {"bus": "all", "train": "all"},
        {"flasks": "all", "test_tubes": "all"},
        {"invalid": "all", "valid": "all"},
        {"cars": "all", "test": "test"},
        {"train/bus": "train", "val/bus": "val", "val/train": "val"},
        {"training/train": "train", "training/val": "val", "testing": "test"},
        {"pets_train": "train", "pets_val": "val", "extra": "all"},
    ],
    ids=" ".join,
)
def test_a_folder_is_a_split_only_where_the_layout_says_so(tmp_path, splits, format):
    names = ("cat", "invalid", "valid")
    write(tmp_path / "classes.txt", "\n".join(names))
    expected = {
        labelled_folder(tmp_path / folder, format, 1, names=names)[0]: split
        for folder, split in splits.items()
    }

    dataset = open_dataset(tmp_path)

    assert {p: n for n in dataset.split_names for p in dataset.read(n)[0].paths} == expected


def test_images_outside_the_splits_join_training_unless_a_split_has_them(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    pictures = labelled_folder(tmp_path / "originals", count=4)
    for split, original in zip(("train", "val", "test"), pictures, strict=False):
        shutil.copy(original, labelled_folder(tmp_path / split, count=1)[0])

    train, val = open_dataset(tmp_path).training_splits()

    assert train.paths == [tmp_path / "train/0.jpg", pictures[3]]
    assert val.paths == [tmp_path / "val/0.jpg"]
    assert "3 more are in a split already" in caplog.text
    assert "1 images of split 'test' are set aside" in caplog.text


@pytest.mark.parametrize("second", FORMATS)
@pytest.mark.parametrize("first", FORMATS)
def test_two_batches_are_both_used_or_both_formats_are_named(tmp_path, first, second):
    cats = labelled_folder(tmp_path / "may", first)
    dogs = labelled_folder(tmp_path / "june", second, name="dog", names=("dog", "cat"))

    if first == second:
        assert used_in_training(tmp_path) == {i: [CAT if i in cats else DOG] for i in cats + dogs}
    else:
        with pytest.raises(DataError, match=f"{first}.*{second}|{second}.*{first}"):
            used_in_training(tmp_path)


def test_labels_kept_in_two_formats_are_counted_and_stop_nothing(tmp_path, caplog):
    images = labelled_folder(tmp_path, "VOC", 3)
    labelled_folder(tmp_path, "YOLO", 3)

    assert used_in_training(tmp_path) == {image: [CAT] for image in images}
    assert "3 x file not used (its image is read with another label file)" in caplog.text


def test_an_image_labelled_in_another_format_is_never_a_background(tmp_path):
    data = yolo_set(tmp_path, LINE, LINE, None)
    write(tmp_path / "images/2.xml", voc_xml(voc_object()))

    with pytest.raises(DataError, match=r"2\.jpg would be taken as background"):
        used_in_training(data)


def test_what_a_data_yaml_leaves_out_is_counted_by_training_and_inspect(tmp_path, caplog):
    data = yolo_set(tmp_path, LINE, LINE)
    labelled_folder(tmp_path / "spare", count=5)

    assert len(used_in_training(data)) == 2
    report = inspect_data(data)

    assert (report.usable, len(report.faults)) == (True, 10)
    for text in (caplog.text, str(report)):
        assert "5 x file not used (no split names this image)" in text
        assert "5 x file not used (no split reads these YOLO labels)" in text


def test_files_reached_through_a_linked_folder_count_as_used(tmp_path):
    labelled_folder(tmp_path / "a")
    (tmp_path / "b").symlink_to("a")

    assert inspect_data(write(tmp_path / "data.yaml", "train: b\nnames: [cat]")).faults == []


def test_one_label_file_for_two_pictures_is_refused(tmp_path):
    data = yolo_set(tmp_path, LINE, LINE)
    picture(tmp_path / "images/0.png")

    with pytest.raises(DataError, match=r"0\.txt: could belong to"):
        used_in_training(data)


def test_two_exports_with_their_own_data_yaml_are_merged_by_name(tmp_path):
    yolo_set(tmp_path / "a", LINE, LINE, yaml="train: images\nnames: [cat]")
    yolo_set(tmp_path / "b", LINE, yaml="train: images\nnames: [dog, bird]")

    assert open_dataset(tmp_path).names == ("cat", "dog", "bird")
    assert sorted(used_in_training(tmp_path).values()) == [[CAT], [CAT], [DOG]]


def test_a_folder_without_a_class_list_is_refused_where_the_others_disagree(tmp_path):
    for folder, names in (("a", ("cat", "dog")), ("b", ("dog", "cat")), ("c", ("cat",))):
        labelled_folder(tmp_path / folder, names=names)
    (tmp_path / "c/classes.txt").unlink()

    with pytest.raises(DataError, match=r"c/0\.txt:1: .*class lists disagree"):
        used_in_training(tmp_path)


def test_a_class_list_that_contradicts_the_data_yaml_is_refused(tmp_path):
    data = yolo_set(tmp_path, LINE, LINE)
    write(tmp_path / "labels/classes.txt", "dog\ncat")

    with pytest.raises(DataError, match="'dog' is class 0 here, but 1 in"):
        used_in_training(data)


@pytest.mark.parametrize(
    ("written", "present"),
    [
        ("left/", "right"),
        ("C:\\site\\cam1\\", "images/cam2"),
        ("day1/front/", "images/day2/front"),
        ("cameras/1/", "cameras/2"),
    ],
)
@pytest.mark.parametrize("format", ["COCO", "CVAT", "lines"])
def test_a_written_path_never_finds_another_cameras_picture(tmp_path, format, written, present):
    picture(tmp_path / present / "0.jpg")
    (file,) = write_labels(format, tmp_path, {"0.jpg": ("cat", BOX)}, prefix=written)

    with pytest.raises(DataError, match="cannot use 1 of its 1 images"):
        whole(file)
    assert labels_of(whole(file, tmp_path / present)) == {"0.jpg": [CAT]}


@pytest.mark.parametrize(
    ("labels", "images", "found"),
    [
        ("annotations/left", "images/right", False),
        ("cam1", "cam2", False),
        ("boxes", "scans", True),
        ("xml_files/left", "jpg_files/left", True),
        ("annotations", "images/left", True),
    ],
)
def test_a_label_file_finds_only_its_own_cameras_picture(tmp_path, labels, images, found):
    image = picture(tmp_path / images / "0.jpg")
    write(tmp_path / labels / "0.xml", voc_xml(voc_object()))

    assert open_dataset(tmp_path).read("all")[0].paths == [image] * found


def test_a_stale_file_name_never_takes_a_picture_that_has_its_own_labels(tmp_path):
    labelled_folder(tmp_path, "VOC")
    write(tmp_path / "lost.xml", voc_xml("<filename>0.jpg</filename>", voc_object("dog")))

    assert labels_of(whole(tmp_path)) == {"0.jpg": [CAT], "1.jpg": [CAT]}


@pytest.mark.parametrize("elsewhere", ["other", "."], ids=["beside", "above"])
def test_the_working_directory_lends_no_pictures(tmp_path, monkeypatch, elsewhere):
    yolo_set(tmp_path / elsewhere, LINE)
    monkeypatch.chdir(tmp_path / elsewhere)

    with pytest.raises(DataError, match="cannot use 1 of its 1 images"):
        whole(write(tmp_path / "pets/a.json", coco_json(["images/0.jpg"])))
    with pytest.raises(DataError, match="'images' is not found"):
        whole(write(tmp_path / "pets/data.yaml", "train: images\nnames: [cat]"))


def test_paths_written_from_a_projects_top_are_found_from_anywhere(tmp_path):
    yolo_set(tmp_path / "datasets/pets", LINE)
    data = write(tmp_path / "cfg/sets/a.yaml", "train: datasets/pets/images\nnames: [cat]")

    assert labels_of(whole(data)) == {"0.jpg": [CAT]}


@pytest.mark.parametrize("seed", range(5))
def test_a_hold_out_moves_copies_to_their_original_and_nothing_else(tmp_path, seed):
    originals = labelled_folder(tmp_path, count=10, stem="a")
    copies = labelled_folder(tmp_path, count=10, stem="b")
    by_name = set(open_dataset(tmp_path, seed=seed).split("val").paths)
    for original, copy in zip(originals, copies[:7], strict=False):
        shutil.copy(original, copy)

    val = set(open_dataset(tmp_path, seed=seed).split("val").paths)

    assert [copy in val for copy in copies[:7]] == [each in val for each in originals[:7]]
    assert val - set(copies[:7]) == by_name - set(copies[:7])


def test_copies_of_one_picture_are_too_few_to_hold_out(tmp_path):
    shutil.copy(*labelled_folder(tmp_path))

    with pytest.raises(DataError, match="the others are copies"):
        used_in_training(tmp_path)


def test_only_equal_files_are_copies_whatever_their_names_and_ends(tmp_path):
    pixels = np.zeros((50, 100, 3), np.uint8)
    for name, shade in {"train/a": 1, "val/b": 1, "val/a": 2, "test/c": 2}.items():
        pixels[25, 50] = shade
        write(tmp_path / f"{name}.txt", LINE)
        Image.fromarray(pixels).save(tmp_path / f"{name}.bmp")

    report = inspect_data(tmp_path)

    assert report.shared_images == 1
    assert [(f.kind, f.file.name) for f in report.faults] == [
        (FaultKind.COPIED_IMAGE, name) for name in ("c.bmp", "b.bmp")
    ]


@pytest.mark.parametrize("compression", [None, "tiff_lzw"])
def test_a_tiff_that_cannot_be_decoded_is_found_before_training(tmp_path, compression):
    for name in ("a", "b", "cut", "float"):
        picture(tmp_path / f"{name}.tif", compression=compression)
        write(tmp_path / f"{name}.txt", LINE)
    (tmp_path / "cut.tif").write_bytes((tmp_path / "cut.tif").read_bytes()[:-2000])
    Image.new("F", (100, 50)).save(tmp_path / "float.tif", compression=compression)

    assert list(labels_of(whole(tmp_path))) == ["a.tif", "b.tif"]
    assert [name for _, name, _ in faults_of(tmp_path)] == ["cut.tif", "float.tif"]


@pytest.mark.parametrize("empty", ["folder", "list", "COCO"])
def test_an_empty_validation_split_is_held_out_like_an_absent_one(tmp_path, empty):
    labelled_folder(tmp_path / "train", "COCO" if empty == "COCO" else "YOLO", 5)
    (tmp_path / "val").mkdir()
    if empty == "COCO":
        write(tmp_path / "val/a.json", json.dumps(json.loads(coco_json([])) | {"file_name": ""}))
    else:
        val = write(tmp_path / "val.txt", "\n").name if empty == "list" else "val"
        write(tmp_path / "data.yaml", f"train: train\nval: {val}\nnames: [cat, dog]")

    train, val = open_dataset(tmp_path).training_splits()

    assert (len(train.samples), len(val.samples)) == (4, 1)


def test_a_folder_of_labelled_backgrounds_beside_the_splits_joins_training(tmp_path):
    labelled_folder(tmp_path / "train")
    labelled_folder(tmp_path / "val")
    write(picture(tmp_path / "empty scenes/a.jpg").with_suffix(".txt"), "")

    assert used_in_training(tmp_path)[tmp_path / "empty scenes/a.jpg"] == []
