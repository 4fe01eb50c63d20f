"""Faults are repaired and reported, or stop the run, always with their file and line."""

import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from tests.data.builders import (
    BOX,
    HEIGHT,
    LINE,
    WIDTH,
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
from tests.data.test_formats import LAYOUTS, build
from yoloship.data.faults import FaultKind
from yoloship.data.headers import measure_image
from yoloship.data.load import open_dataset
from yoloship.errors import DataError, ImageError
from yoloship.runtime.images import load_image

CAT = ["cat", *BOX]
XML = voc_xml(voc_object())


def sideways():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return exif


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("0 50 25 20 20", "not pixels"),
        ("0 0.5 0.5 -0.2 0.4", "0 to 1"),
        ("0 0.5 nan 0.2 0.4", "0 to 1"),
        ("2 0.5 0.5 0.2 0.4", "class 2 is not one of 0 to 1"),
        ("-1 0.5 0.5 0.2 0.4", "class -1"),
        ("0.5 0.5 0.5 0.2 0.4", "class 0.5"),
        ("cat 0.5 0.5 0.2 0.4", "must be a number"),
        ("0 0.5 0.5 0.2", "4 values"),
        ("0 0.5 0.5 0.2 0.4 1.57", "6 values"),
        ("0 1 0.5 0.5 0.2 0.4", "track id"),
    ],
)
def test_a_wrong_yolo_line_stops_the_run(tmp_path, line, cause):
    dataset = open_dataset(yolo_set(tmp_path, LINE, f"{LINE}\n\n{line}"))

    with pytest.raises(DataError, match=rf"1\.txt:3: .*{cause}"):
        dataset.training_splits()


@pytest.mark.parametrize(
    ("thing", "cause"),
    [
        (voc_object(box=[1, 2, "x", 4]), "four finite numbers"),
        (voc_object("bird"), "class 'bird' is not in the names file"),  # trap 19
        ("<object><name>cat</name></object>", "needs a <name> and a <bndbox>"),
        ("<object></objet>", "broken XML"),
    ],
)
def test_a_wrong_voc_object_stops_the_run(tmp_path, thing, cause):
    write(tmp_path / "classes.txt", "cat")
    voc_set(tmp_path, XML, voc_xml("<!-- <object> -->" + voc_object(), thing))

    with pytest.raises(DataError, match=rf"1\.xml:4: .*{cause}"):
        whole(tmp_path)


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        ({"image_id": 9}, "no image has the id 9"),
        ({"category_id": 1}, "no category has the id 1"),
        ({"bbox": []}, "needs a bbox"),
    ],
)
def test_a_wrong_coco_annotation_stops_the_run(tmp_path, wrong, cause):
    text = coco_json([picture(tmp_path / "a.jpg").name], [{}, wrong], indent=1)
    line = text[: text.rindex('"image_id"')].count("\n") + 1

    with pytest.raises(DataError, match=rf"a\.json:{line}: annotations\[1\]: {cause}"):
        whole(write(tmp_path / "a.json", text))


def test_a_wrong_annotation_line_stops_the_run(tmp_path):
    picture(tmp_path / "a.jpg")

    with pytest.raises(DataError, match=r"a\.txt:2: '1,2,3' is not left,top,right,bottom,class"):
        whole(write(tmp_path / "a.txt", "\na.jpg 40,15,60,35,0 1,2,3"))


def test_a_split_without_labels_is_an_error(tmp_path):
    with pytest.raises(DataError, match="no labelled object in its 2 images"):
        whole(yolo_set(tmp_path, "", None))


def test_fractions_in_a_pixel_format_stop_the_run(tmp_path):
    with pytest.raises(DataError, match="needs pixels, not fractions"):
        whole(voc_set(tmp_path, voc_xml(voc_object(box=[0.1, 0.1, 0.5, 0.5]))))


def test_widths_written_in_place_of_corners_stop_the_run(tmp_path):
    objects = [voc_object(box=[50 + index, 20, 10, 10]) for index in range(6)]

    with pytest.raises(DataError, match="another convention"):
        whole(voc_set(tmp_path, voc_xml(*objects)))


def test_trap_8_a_repeat_and_an_overshoot_cost_no_image(tmp_path, caplog):
    data = yolo_set(tmp_path, f"{LINE}\n{LINE}\n1 0.5 0.5 1.0001 1\n1{LINE[1:]}", LINE)

    assert labels_of(whole(data)) == {
        "0.jpg": [CAT, ["dog", 0, 0, WIDTH, HEIGHT], ["dog", *BOX]],
        "1.jpg": [CAT],
    }
    assert faults_of(data) == [
        (FaultKind.REPEATED_BOX, "0.txt", 2),
        (FaultKind.OVERHANGING_BOX, "0.txt", 3),
    ]
    assert "0.txt:2" in caplog.text
    assert "0.txt:3" in caplog.text


def test_empty_outside_and_swapped_boxes_are_repaired_and_reported(tmp_path):
    boxes = [5, 5, 5, 9], [200, 5, 300, 9], [60, 35, 40, 15]
    voc_set(tmp_path, voc_xml(*(voc_object(box=box) for box in boxes)))

    assert labels_of(whole(tmp_path)) == {"0.jpg": [CAT]}
    assert faults_of(tmp_path) == [
        (FaultKind.EMPTY_BOX, "0.xml", 3),
        (FaultKind.OUTSIDE_BOX, "0.xml", 4),
        (FaultKind.SWAPPED_CORNERS, "0.xml", 5),
    ]


def test_trap_25_an_image_without_labels_is_background_and_lone_labels_are_reported(tmp_path):
    data = yolo_set(tmp_path, LINE, None)
    write(tmp_path / "labels/lost.txt", LINE)

    assert labels_of(whole(data)) == {"0.jpg": [CAT], "1.jpg": []}
    assert faults_of(data) == [
        (FaultKind.UNUSED_FILE, "lost.txt", None),
        (FaultKind.NO_LABEL_FILE, "1.jpg", None),
    ]


def test_trap_27_fractions_refer_to_the_upright_image(tmp_path):
    data = yolo_set(tmp_path, LINE)
    picture(tmp_path / "images/0.jpg", (HEIGHT, WIDTH), exif=sideways())

    (sample,) = whole(data).samples

    assert (sample.height, sample.width) == load_image(sample.path).shape[:2] == (HEIGHT, WIDTH)
    assert sample.xyxy.round(6).tolist() == [BOX]


def test_labels_made_for_another_size_are_not_trained_on(tmp_path, caplog):
    voc_set(tmp_path, XML, XML)
    picture(tmp_path / "JPEGImages/1.jpg", exif=sideways())

    assert labels_of(whole(tmp_path)) == {"0.jpg": [CAT]}
    assert "1.xml: labelled at 100x50, but 1.jpg is 50x100 upright" in caplog.text


def test_a_damaged_image_is_reported_and_costs_no_other(tmp_path):
    data = yolo_set(tmp_path, LINE, LINE, LINE, LINE)
    write(tmp_path / "images/1.jpg", "")
    cut = tmp_path / "images/2.jpg"
    cut.write_bytes(cut.read_bytes()[:-500])

    assert list(labels_of(whole(data))) == ["0.jpg", "3.jpg"]
    assert faults_of(data) == [(FaultKind.UNUSABLE_IMAGE, f"{index}.jpg", None) for index in (1, 2)]


@pytest.mark.parametrize("suffix", ["jpg", "png", "bmp", "webp"])
def test_an_image_may_have_data_appended_but_none_missing(tmp_path, suffix):
    image = picture(tmp_path / f"a.{suffix}", progressive=True)
    content = image.read_bytes()

    image.write_bytes(content + b"a phone's trailer")
    assert measure_image(image)[0] == (WIDTH, HEIGHT)
    for length in (0, 3, 30, len(content) // 2):
        image.write_bytes(content[:length])
        with pytest.raises(ImageError, match=image.name):
            measure_image(image)


def test_an_image_listed_twice_counts_once_unless_its_labels_differ(tmp_path):
    picture(tmp_path / "a.jpg")
    line = "a.jpg 40,15,60,35,0\n"

    assert len(whole(write(tmp_path / "a.txt", line * 2)).samples) == 1
    with pytest.raises(DataError, match="has other labels too"):
        whole(write(tmp_path / "a.txt", line + "a.jpg 1,1,9,9,0"))


PIECES = [*"\0\n\t\"'#,-./09:;<=>[\\]{}&*!²", "", "1e999", "nan", "null", "9" * 400, "../"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_edit_of_a_text_file_gives_sound_samples_or_a_data_error(tmp_path, layout):
    root = tmp_path / "a/b/c"
    build(root, layout)
    files = LAYOUTS[layout][1]

    @given(st.sampled_from(sorted(files)), st.integers(0, 400), st.sampled_from(PIECES))
    def check(name, place, piece):
        text = files[name]
        place %= len(text)
        write(root / name, text[:place] + piece + text[place + 1 :])
        try:
            with contextlib.suppress(DataError):
                for split in open_dataset(root).training_splits():
                    for sample in split.samples:
                        low, high = sample.xyxy[:, :2], sample.xyxy[:, 2:]
                        assert ((low >= 0) & (low < high) & (high <= (WIDTH, HEIGHT))).all()
                        assert set(sample.class_id) <= set(range(len(split.names)))
        finally:
            write(root / name, text)

    check()


def test_a_box_whose_area_would_overflow_stops_the_run(tmp_path):
    picture(tmp_path / "1.jpg")
    data = write(tmp_path / "a.json", coco_json(["1.jpg"], [{"bbox": [40, 15, 20, -1e308]}]))

    with pytest.raises(DataError, match="four finite numbers"):
        whole(data)
