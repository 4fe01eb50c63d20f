"""Datasets as they arrive: oddly named, among other files, or made on another system."""

import os

import pytest

from tests.data.builders import (
    BOX,
    LINE,
    faults_of,
    labels_of,
    picture,
    voc_object,
    voc_set,
    voc_xml,
    whole,
    write,
    yolo_set,
)
from yoloship.data.faults import FaultKind
from yoloship.data.load import looks_like_dataset, open_dataset
from yoloship.errors import DataError

ONE_CAT = {"0.jpg": [["cat", *BOX]]}


@pytest.mark.parametrize("stem", ["license-plate-1", "source (2)", "test", "school_classes"])
def test_a_label_file_counts_whatever_its_image_is_called(tmp_path, stem):
    data = yolo_set(tmp_path, LINE)
    picture(tmp_path / f"images/{stem}.jpg")
    write(tmp_path / f"labels/{stem}.txt", LINE)
    write(tmp_path / "labels/README.txt", "Not a label.")

    assert labels_of(whole(data))[f"{stem}.jpg"] == [["cat", *BOX]]
    assert faults_of(data) == []


@pytest.mark.parametrize("images", [None, "images"])
def test_composed_and_decomposed_accents_are_one_name(tmp_path, images):
    data = yolo_set(tmp_path, LINE)
    picture(tmp_path / "images/caf\u00e9.jpg")
    write(tmp_path / "labels/cafe\u0301.txt", LINE)

    assert labels_of(whole(data, images and tmp_path / images))["caf\u00e9.jpg"] == [["cat", *BOX]]


@pytest.mark.parametrize(
    "yaml",
    [
        "train:\timages\t# tabs\nnames:\n\t0: cat\n\t\n",
        "Train: Images\nNames: [cat]",
        "train: images\nnames: [cat, head]\ncolours: {cat: red, head: blue}",
        "train: &all images\nnames: [cat]\nspare: *all",
    ],
    ids=["tabs", "letter case", "a class called head", "aliases"],
)
def test_a_yaml_as_people_type_it_gives_the_same_labels(tmp_path, yaml):
    assert looks_like_dataset(yolo_set(tmp_path, LINE, yaml=yaml))
    assert labels_of(whole(tmp_path)) == ONE_CAT


def test_label_files_joined_with_their_byte_order_marks_are_read(tmp_path):
    data = yolo_set(tmp_path, f"\ufeff{LINE}\n\ufeff1 .1 .1 .1 .1")

    assert whole(data).samples[0].class_id.tolist() == [0, 1]


def test_a_test_split_that_was_never_exported_stops_nothing(tmp_path):
    data = yolo_set(tmp_path, LINE, yaml="train: images\ntest: ../test/images\nnames: [cat]")

    assert open_dataset(data).split_names == ("train",)
    assert faults_of(data) == [(FaultKind.UNUSED_FILE, "data.yaml", None)]


def test_the_folder_that_unpacking_adds_is_looked_into(tmp_path):
    yolo_set(tmp_path / "pets", LINE)
    (tmp_path / "__MACOSX").mkdir()

    assert labels_of(whole(tmp_path)) == ONE_CAT


@pytest.mark.parametrize("name", ["notes.yaml", "meta.json", "settings.xml", "old.json/file"])
def test_an_unreadable_file_that_is_no_part_of_the_dataset_is_passed_over(tmp_path, name):
    yolo_set(tmp_path, LINE).unlink()
    write(tmp_path / "classes.txt", "cat")
    write(tmp_path / name, "").write_bytes(b"<\xe9")

    assert labels_of(whole(tmp_path)) == ONE_CAT


def test_a_data_yaml_in_utf_16_is_named_rather_than_passed_over(tmp_path):
    data = yolo_set(tmp_path, LINE)
    data.write_text(data.read_text(), "utf-16")

    with pytest.raises(DataError, match=r"data\.yaml: not UTF-8"):
        open_dataset(tmp_path)


def test_voc_in_an_xml_namespace_is_read(tmp_path):
    xml = voc_xml(voc_object()).replace("<annotation>", '<annotation xmlns="urn:voc">')

    assert labels_of(whole(voc_set(tmp_path, xml))) == ONE_CAT


def test_darknets_own_folder_gives_the_names_above_the_labels(tmp_path):
    picture(tmp_path / "data/obj/0.jpg")
    write(tmp_path / "data/obj/0.txt", LINE)
    write(tmp_path / "data/obj.names", "cat")
    data = write(
        tmp_path / "cfg/obj.data", "classes=1\nclasses=9\ntrain=data/obj\nnames=data/obj.names"
    )

    assert labels_of(whole(tmp_path)) == labels_of(whole(data)) == ONE_CAT


def test_a_report_prints_names_that_are_not_text_or_would_steer_the_terminal(cli, tmp_path):
    data = yolo_set(tmp_path, LINE, yaml='train: images\nnames: ["\\e[2Jcat"]')
    picture(tmp_path / os.fsdecode(b"images/\xe9.jpg"))

    code, out, _ = cli("inspect", data)

    assert code == 0
    assert "?[2Jcat" in out
    assert "images/?.jpg: no label file" in out
