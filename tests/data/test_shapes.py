"""Shapes other than upright boxes, extra columns, and the formats of labelling tools."""

import json

import numpy as np
import pytest

from tests.data.builders import (
    BOX,
    LINE,
    coco_json,
    cvat_xml,
    faults_of,
    labelme_json,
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

CAT = ["cat", *BOX]
CVAT_BOX = '<box label="cat" xtl="40" ytl="15" xbr="60" ybr="35"/>'
YAML = "train: images\nnames: [cat]\n"


def line_of(values):
    return " ".join(["0", *(f"{value:.4f}" for value in np.ravel(values))])


@pytest.mark.parametrize("visibility", [None, 1, 2])
@pytest.mark.parametrize("count", [1, 2, 4, 5, 17])
def test_boxes_with_landmarks_are_refused_until_kpt_shape_is_given(tmp_path, count, visibility):
    random, lines = np.random.default_rng(count), []
    for _ in range(12):
        centre, size = random.uniform(0.3, 0.7, 2), random.uniform(0.1, 0.4, 2)
        points = centre + size * random.uniform(-0.5, 0.5, (count, 2))
        if visibility:
            points = np.column_stack([points, [visibility] * count])
        lines.append(line_of([*centre, *size, *points.ravel()]))
    data = yolo_set(tmp_path, "\n".join(lines), yaml=YAML)

    with pytest.raises(DataError, match=r"kpt_shape|6 values"):
        whole(data)
    write(data, f"{YAML}kpt_shape: [{count}, 2]")
    last = whole(data).samples[0].xyxy[-1] / [100, 50, 100, 50]
    np.testing.assert_allclose(last, [*centre - size / 2, *centre + size / 2], atol=1e-3)


@pytest.mark.parametrize("corners", [4, 9, 40])
@pytest.mark.parametrize("objects", [1, 30])
def test_outlines_of_one_length_are_still_polygons(tmp_path, corners, objects):
    random = np.random.default_rng(corners)
    angles = np.linspace(0, 2 * np.pi, corners, endpoint=False)
    ring = np.column_stack([np.cos(angles), np.sin(angles)])
    outlines = [
        random.uniform(0.4, 0.6, 2) + ring * random.uniform(0.03, 0.1, (corners, 1))
        for _ in range(objects)
    ]

    (sample,) = whole(yolo_set(tmp_path, "\n".join(map(line_of, outlines)))).samples

    expected = [[*outline.min(0), *outline.max(0)] for outline in outlines]
    np.testing.assert_allclose(sample.xyxy / [100, 50, 100, 50], expected, atol=1e-4)


def test_a_data_yaml_can_say_that_doubtful_lines_are_polygons(tmp_path):
    data = yolo_set(tmp_path, "0 .4 .3 .6 .7 .6 .3 .4 .7", yaml=YAML)

    with pytest.raises(DataError, match="task: segment"):
        whole(data)
    assert labels_of(whole(write(data, YAML + "task: segment"))) == {"0.jpg": [CAT]}


@pytest.mark.parametrize("last", ["0.31", "1", "274", "-1"])
def test_a_score_or_a_track_id_after_the_box_is_ignored_and_reported(tmp_path, last):
    data = yolo_set(tmp_path, f"{LINE} {last}")

    assert labels_of(whole(data)) == {"0.jpg": [CAT]}
    assert faults_of(data) == [(FaultKind.SIXTH_COLUMN, "0.txt", 1)]


@pytest.mark.parametrize(
    ("degrees", "box"),
    [(0, [30, 20, 70, 30]), (270, [45, 5, 55, 45]), (30, [30.18, 10.67, 69.82, 39.33])],
)
def test_a_rotated_box_gives_its_enclosing_box_in_each_of_cvats_exports(tmp_path, degrees, box):
    rotated = {"bbox": [30, 20, 40, 10], "attributes": {"rotation": degrees}}
    attribute = f"<attribute><name>rotation</name><value>{degrees}</value></attribute>"
    thing = voc_object("cat", [30, 20, 70, 30], f"<attributes>{attribute}</attributes>")
    shape = f'<box label="cat" xtl="30" ytl="20" xbr="70" ybr="30" rotation="{degrees}"/>'
    picture(tmp_path / "0.jpg")

    for data in (
        write(tmp_path / "a.json", coco_json(["0.jpg"], [rotated])),
        write(tmp_path / "a.xml", cvat_xml({'name="0.jpg"': shape})),
        voc_set(tmp_path / "voc", voc_xml(thing)),
    ):
        np.testing.assert_allclose(whole(data).samples[0].xyxy, [box], atol=0.005)


@pytest.mark.parametrize("attributes", [None, [1, 2], {"rotation": "left"}, {"occluded": True}])
def test_other_coco_attributes_leave_the_box_alone(tmp_path, attributes):
    text = coco_json([picture(tmp_path / "0.jpg").name], [{"attributes": attributes}])

    assert labels_of(whole(write(tmp_path / "a.json", text))) == {"0.jpg": [CAT]}


@pytest.mark.parametrize(
    ("parent", "used", "names", "found"),
    [
        ("pets", 1, ("cat", "dog"), "cat"),
        ("pets", 0, ("pets", "cat", "dog"), "pets"),
        ("dog", 0, ("cat", "dog"), "dog"),
    ],
)
def test_a_parent_category_is_a_class_only_if_it_is_used(tmp_path, parent, used, names, found):
    files, categories = [picture(tmp_path / "0.jpg").name], {0: parent, 1: "cat", 2: "dog"}
    content = json.loads(coco_json(files, [{"category_id": used}], categories))
    for category in content["categories"]:
        category["supercategory"] = parent if category["id"] else "none"

    split = whole(write(tmp_path / "a.json", json.dumps(content)))

    assert (split.names, labels_of(split)) == (names, {"0.jpg": [[found, *BOX]]})


def test_each_labelme_shape_with_an_area_gives_its_box(tmp_path):
    shapes = [
        ("a", "rectangle", [[60, 35], [40, 15]]),
        ("b", "polygon", [[40, 20], [50, 15], [60, 35]]),
        ("c", "circle", [[50, 25], [56, 33]]),
        ("d", "point", [[5, 5]]),
        ("__ignore__", "rectangle", [[1, 1], [9, 9]]),
    ]
    picture(tmp_path / "images/0.jpg")
    write(tmp_path / "labels/0.json", labelme_json("..\\images\\0.jpg", *shapes))

    assert labels_of(whole(tmp_path)) == {"0.jpg": [[name, *BOX] for name in "abc"]}
    assert faults_of(tmp_path) == [(FaultKind.NOT_A_BOX, "0.json", None)] * 2


@pytest.mark.parametrize(
    "damage", [lambda text: text[:-30], lambda text: text.replace("15]", "1, 5]")]
)
def test_a_broken_labelme_file_stops_the_run(tmp_path, damage):
    for name, edit in (("0", str), ("1", damage)):
        text = labelme_json(f"{name}.jpg", ("cat", "rectangle", [BOX[:2], BOX[2:]]))
        write(picture(tmp_path / f"{name}.jpg").with_suffix(".json"), edit(text))

    with pytest.raises(DataError, match=r"1\.json: "):
        whole(tmp_path)


def test_each_cvat_shape_with_an_area_gives_its_box(tmp_path):
    shapes = (
        '<polygon label="a" points="40,20;50,15;60,35"/>'
        '<ellipse label="b" cx="50" cy="25" rx="10" ry="10" rotation="45"/>'
        '<mask label="c" left="40" top="15" width="20" height="20" rle="0, 400"/>'
        '<polyline label="a" points="1,1;9,9"/>'
    )
    picture(tmp_path / "images/0.jpg")
    data = write(tmp_path / "a.xml", cvat_xml({'name="0.jpg"': shapes}, "cab"))

    assert looks_like_dataset(data)
    assert whole(data).names == ("c", "a", "b")
    assert labels_of(whole(data)) == {"0.jpg": [[name, *BOX] for name in "abc"]}
    assert faults_of(data) == [(FaultKind.NOT_A_BOX, "a.xml", 3)]


def test_a_cvat_projects_subsets_are_its_splits(tmp_path):
    subsets = ("Train", "default", "Validation")
    images = [picture(tmp_path / "images" / subset / "0.jpg") for subset in subsets]
    write(tmp_path / "a.xml", cvat_xml({f'name="0.jpg" subset="{s}"': CVAT_BOX for s in subsets}))

    train, val = open_dataset(tmp_path).training_splits()

    assert (train.paths, val.paths) == (images[:2], images[2:])


def test_cvats_video_tracks_are_refused_with_the_export_to_choose(tmp_path):
    write(tmp_path / "a.xml", cvat_xml({}).replace("</meta>", '</meta><track label="cat"/>'))

    with pytest.raises(DataError, match="CVAT for images"):
        open_dataset(tmp_path)
