"""Each format is recognised in the layouts and spellings that users have."""

import os

import pytest

from tests.data.builders import (
    BOX,
    LINE,
    coco_json,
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
from yoloship.data.load import image_paths, looks_like_dataset, open_dataset
from yoloship.errors import DataError

CAT = ["cat", *BOX]
XML, JSON, NAMES = voc_xml(voc_object()), coco_json(["1.jpg"]), "cat\ndog\n"
YOLO_BY_KIND = {"labels/train/1.txt": LINE, "labels/val/1.txt": LINE}
YOLO_BY_SPLIT = {"train/labels/1.txt": LINE, "valid/labels/1.txt": LINE}
BY_KIND = ("images/train/1.jpg", "images/val/1.jpg")
BY_SPLIT = ("train/images/1.jpg", "valid/images/1.jpg")
FLAT = ("train/1.jpg", "valid/1.jpg")
VOC_2007 = ("VOCdevkit/VOC2007/JPEGImages/a.jpg", "VOCdevkit/VOC2007/JPEGImages/b.jpg")


def yaml_for(train, val, more=""):
    return {"data.yaml": f"{more}train: {train}\nval: {val}\nnames:\n  1: dog\n  0: cat\n"}


# The training and validation image, which mostly share a name, and the other files.
LAYOUTS = {
    "yaml": (BY_KIND, YOLO_BY_KIND | yaml_for("images/train", "[images/val]")),
    "yaml with a stale root": (
        BY_KIND,
        YOLO_BY_KIND | yaml_for("images/train", "images/val", "path: ../datasets/pets\ntest:\n"),
    ),
    "yaml from Windows": (
        BY_KIND,
        YOLO_BY_KIND | yaml_for(r"D:\pets\images\train", r"D:\pets\images\val"),
    ),
    "yaml with lists": (
        BY_KIND,
        YOLO_BY_KIND
        | yaml_for("./lists/a.txt", "lists/b.txt")
        | {"lists/a.txt": "./images/train/1.jpg", "lists/b.txt": "/gone/images/val/1.jpg"},
    ),
    "Roboflow YOLO": (BY_SPLIT, YOLO_BY_SPLIT | yaml_for("../train/images", "../valid/images")),
    "bare YOLO": (BY_KIND, YOLO_BY_KIND | {"labels/train/classes.txt": NAMES}),
    "Roboflow Darknet": (
        FLAT,
        {"train/1.txt": LINE, "valid/1.txt": LINE, "train/_darknet.labels": NAMES},
    ),
    "Darknet": (
        ("obj/a.jpg", "obj/b.jpg"),
        {
            "obj.data": "classes= 2\n# note\ntrain = data/train.txt\nvalid=data/test.txt\n"
            "names = data/obj.names\nbackup = backup/",
            "obj.names": NAMES,
            "train.txt": "data/obj/a.jpg",
            "test.txt": r"data\obj\b.jpg",
            "obj/a.txt": LINE,
            "obj/b.txt": LINE,
        },
    ),
    "VOC devkit": (
        VOC_2007,
        {
            "VOCdevkit/VOC2007/Annotations/a.xml": XML,
            "VOCdevkit/VOC2007/Annotations/b.xml": XML,
            "VOCdevkit/VOC2007/SegmentationClass/a.png": "a mask",
            "VOCdevkit/VOC2007/ImageSets/Main/trainval.txt": "a\nb\n",
            "VOCdevkit/VOC2007/ImageSets/Main/val.txt": "b\n",
            "VOCdevkit/VOC2007/ImageSets/Main/cat_val.txt": "b  1\n",
        },
    ),
    "Roboflow VOC": (FLAT, {"train/1.xml": XML, "valid/1.xml": XML}),
    "VOC by split": (BY_KIND, {"annotations/train/1.xml": XML, "annotations/val/1.xml": XML}),
    "COCO download": (
        ("train2017/1.jpg", "val2017/1.jpg"),
        {
            "annotations/instances_train2017.json": JSON,
            "annotations/instances_val2017.json": JSON,
            "annotations/captions_val2017.json": '{"images": [{"file_name": "1.jpg"}]}',
        },
    ),
    "Roboflow COCO": (
        FLAT,
        {"train/_annotations.coco.json": JSON, "valid/_annotations.coco.json": JSON},
    ),
    "COCO numbered differently": (
        BY_KIND,
        {"train.json": coco_json(["1.jpg"], None, {5: "cat", 2: "dog"}), "val.json": JSON},
    ),
    "annotation lines": (
        VOC_2007,
        {
            "2007_train.txt": rf"C:\My Work/{VOC_2007[0]} 40,15,60,35,0",
            "2007_val.txt": f"/gone/{VOC_2007[1]} 40,15,60,35,0",
            "model_data/pet_classes.txt": "cat",
            "model_data/voc_classes.txt": "aeroplane\nbicycle",
        },
    ),
}
SAVED_AS = {
    "clean": lambda text: text,
    "BOM, CRLF and blanks": lambda text: "\ufeff" + f"\n{text}\n\n".replace("\n", " \r\n"),
}


def build(root, layout, save=SAVED_AS["clean"]):
    images, files = LAYOUTS[layout]
    for name, text in files.items():
        write(root / name, save(text))
    return [picture(root / image) for image in images]


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_is_recognised_from_its_folder(tmp_path, layout, saved_as):
    root = tmp_path / "données 数据"
    images = build(root, layout, SAVED_AS[saved_as])

    splits = open_dataset(root).training_splits()

    for split, image in zip(splits, images, strict=True):
        assert [sample.path for sample in split.samples] == [image]
        assert labels_of(split) == {image.name: [CAT]}
    assert image_paths(root) == [images[1]]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_loads_with_its_images_elsewhere(tmp_path, layout):
    moved = []
    for image in build(tmp_path / "a", layout):
        moved.append(picture(tmp_path / "b" / image.relative_to(tmp_path / "a")))
        image.unlink()

    splits = open_dataset(tmp_path / "a", tmp_path / "b").training_splits()

    assert [[sample.path for sample in split.samples] for split in splits] == [[m] for m in moved]
    assert [list(labels_of(split).values()) for split in splits] == [[[CAT]]] * 2


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_lost_validation_image_is_never_replaced_by_a_training_image(tmp_path, layout):
    build(tmp_path, layout)[1].unlink()
    dataset = open_dataset(tmp_path)

    with pytest.raises(DataError):
        dataset.training_splits()


def test_traps_5_and_6_nothing_is_cached_so_edits_count_at_once(tmp_path):
    data = yolo_set(tmp_path, LINE)
    before = set(tmp_path.rglob("*"))
    assert labels_of(whole(data)) == {"0.jpg": [CAT]}
    assert set(tmp_path.rglob("*")) == before
    label = tmp_path / "labels/0.txt"
    times = label.stat()
    write(label, "1" + LINE[1:])
    os.utime(label, ns=(times.st_atime_ns, times.st_mtime_ns))
    write(tmp_path / "labels.cache", "another tool's")
    picture(tmp_path / "images/new.jpg")

    assert labels_of(whole(data)) == {"0.jpg": [["dog", *BOX]], "new.jpg": []}


def test_trap_9_each_line_is_a_box_or_a_polygon_by_itself(tmp_path):
    data = yolo_set(tmp_path, f"{LINE}\n1 0.1 0.2 0.3 0.2 0.2 0.8")

    assert labels_of(whole(data)) == {"0.jpg": [CAT, ["dog", 10, 10, 30, 40]]}


def test_keypoints_of_a_pose_dataset_are_not_read_as_a_polygon(tmp_path):
    yaml = "train: images\nnames: [cat]\nkpt_shape: [2, 2]"

    assert labels_of(whole(yolo_set(tmp_path, LINE + " 0 0 1 1", yaml=yaml))) == {"0.jpg": [CAT]}


@pytest.mark.parametrize(
    "line",
    [
        "0\t0.5\t0.5\t0.2\t0.4",
        "0,0.5,0.5,0.2,0.4",
        "0, 0.5, 0.5, 0.2, 0.4",
        "0;0,5;0,5;0,2;0,4",
        "0 0,5 0,5 0,2 0,4",
        "0.0 5e-1 .5 0.2 0.4 # a cat",
    ],
)
def test_other_spellings_of_a_label_line_give_the_same_box(tmp_path, line):
    assert labels_of(whole(yolo_set(tmp_path, line))) == {"0.jpg": [CAT]}


def test_trap_11_a_yaml_runs_nothing(tmp_path):
    marker = tmp_path / "ran"
    yaml = (
        f"download: touch {marker}\ntrain: images\nval: absent\nnames: [cat]\n"
        f"other: !!python/object/apply:os.mkdir ['{marker}']"
    )

    with pytest.raises(DataError, match="'absent' is not found"):
        open_dataset(yolo_set(tmp_path, LINE, yaml=yaml)).training_splits()
    assert not marker.exists()


def test_yaml_names_stay_as_written(tmp_path):
    data = yolo_set(tmp_path, LINE, yaml="Train: images\nNames: [no, 007, 1.10, 猫]")

    assert open_dataset(data).names == ("no", "007", "1.10", "猫")


@pytest.mark.parametrize(
    ("yaml", "message"),
    [
        ("train: images\nnc: 3\nnames: [cat]", "states 3 classes, but there are 1 names"),
        ("train: images\nnames: {0: cat, 2: dog}", "no class 1"),
        ("train: images", "neither the class names nor their count"),
        ("train: images\nnc: 999999999", "needs 1 to 100,000 classes"),
        ("names: [cat]", "names no images"),
        ("train: images\nnames: [cat\nnc: 1", r"data.yaml:3: not valid YAML"),
        (
            "train: images\nnames: " + "[" * 2000 + "]" * 2000,
            "data.yaml:2: .*(nested deeper|nesting depth)",
        ),
        ('train: "C:\\Users\\images"', "Windows path in single quotes"),
    ],
    ids=range(8),
)
def test_a_wrong_yaml_is_refused_with_its_cause(tmp_path, yaml, message):
    with pytest.raises(DataError, match=message):
        open_dataset(yolo_set(tmp_path, LINE, yaml=yaml))


def test_trap_26_only_the_last_whole_images_component_becomes_labels(tmp_path):
    root = tmp_path / "images/pets"
    picture(root / "images/my_images/images_1.JPG", format="JPEG")
    write(root / "labels/my_images/images_1.TXT", LINE)
    write(root / "labels/other/images_1.txt", "1" + LINE[1:])
    data = write(root / "data.yaml", "train: images/my_images\nnames: [cat, dog]")

    assert labels_of(whole(data)) == {"images_1.JPG": [CAT]}


def test_labels_without_names_get_numbered_classes(tmp_path, caplog):
    yolo_set(tmp_path / "set", LINE, "2" + LINE[1:]).unlink()

    assert open_dataset(tmp_path / "set").names == ("0", "1", "2")
    assert "numbered" in caplog.text


def test_voc_reads_decimals_and_a_zero_size_and_skips_parts(tmp_path):
    hand = voc_object("hand", [1, 1, 5, 5]).replace("object", "part")
    xml = voc_xml(voc_object("cat", [40.5, 15, 60, 35], hand), size=(0, 0))

    assert labels_of(whole(voc_set(tmp_path, xml))) == {"0.jpg": [["cat", 40.5, 15, 60, 35]]}


def test_trap_18_names_with_several_dots_do_not_collide(tmp_path):
    for stem, name in (("a.1", "cat"), ("a.2", "dog")):
        picture(tmp_path / f"{stem}.jpg")
        write(tmp_path / f"{stem}.xml", voc_xml(voc_object(name)))

    assert labels_of(whole(tmp_path)) == {"a.1.jpg": [CAT], "a.2.jpg": [["dog", *BOX]]}


def test_a_voc_file_that_no_list_names_is_reported(tmp_path):
    voc_set(tmp_path, XML, XML)
    write(tmp_path / "ImageSets/Main/train.txt", "0\nlost\n")

    assert faults_of(tmp_path) == [
        (FaultKind.UNUSABLE_IMAGE, "train.txt", 2),
        (FaultKind.UNUSED_FILE, "1.xml", None),
    ]


def test_traps_16_and_19_coco_takes_ids_from_the_file_and_keeps_crowds_and_backgrounds(tmp_path):
    files = [picture(tmp_path / name).name for name in ("a.jpg", "b.jpg")]
    text = coco_json(files, [{"category_id": 90}, {"iscrowd": 1}], {7: "cat", 90: "dog", 3: "ant"})

    split = whole(write(tmp_path / "any name.json", text))

    assert split.names == ("ant", "cat", "dog")
    assert labels_of(split) == {"a.jpg": [["dog", *BOX], CAT], "b.jpg": []}
    assert split.samples[0].crowd.tolist() == [False, True]


def test_a_training_list_brings_its_validation_list_and_bare_paths_are_backgrounds(tmp_path):
    build(tmp_path, "annotation lines")
    picture(tmp_path / "empty.png")
    write(tmp_path / "2007_val.txt", "empty.png\nb.jpg 40,15,60,35,0")

    val = open_dataset(tmp_path / "2007_train.txt").split("val")

    assert labels_of(val) == {"empty.png": [], "b.jpg": [CAT]}


def test_a_models_files_do_not_look_like_a_dataset(tmp_path):
    model = write(tmp_path / "model.yaml", "nc: 2\nnames: [a, b]\nbackbone: []\nhead: []")
    data = yolo_set(tmp_path, LINE)

    assert not any(map(looks_like_dataset, (model, "yolov7-tiny", "a.onnx", "a.cfg", "a.pt")))
    assert all(map(looks_like_dataset, (data, tmp_path, "obj.data", "labels.json")))


def test_a_folder_of_pictures_and_a_readme_is_not_labelled(tmp_path):
    image = picture(tmp_path / "a.png")
    write(tmp_path / "notes.txt", "Taken in May")

    assert image_paths(tmp_path) == [image]
    with pytest.raises(DataError, match="found no labels"):
        open_dataset(tmp_path)
