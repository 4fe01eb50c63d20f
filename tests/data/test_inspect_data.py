import json

import numpy as np
import pytest
from PIL import Image

from tests.data.builders import LINE, yolo_set
from yoloship.errors import DataError
from yoloship.workflows.inspect_data import inspect_data


def test_the_report_counts_classes_and_lists_every_fault_without_stopping(tmp_path):
    data = yolo_set(tmp_path, f"{LINE}\n{LINE}", "\n".join(["0 50 25 20 20"] * 12), None)

    report = inspect_data(data, size=320)
    plain = json.loads(json.dumps(report.to_dict(), allow_nan=False))

    assert not plain["usable"]
    assert plain["splits"]["train"]["boxes_by_class"] == [1, 0]
    assert plain["boxes"]["width"] == [64] * 5
    assert [fault["line"] for fault in plain["faults"] if fault["fatal"]] == list(range(1, 13))
    assert all(place in str(report) for place in ("0.txt:2", "1.txt:12", "2.jpg"))


def test_a_dataset_without_one_usable_box_still_gets_a_report(tmp_path):
    report = inspect_data(yolo_set(tmp_path, "0 50 25 20 20"), out=tmp_path / "out")

    assert (report.boxes, report.sheet) == (None, None)
    assert "not pixels" in str(report)


def test_poor_anchor_coverage_is_pointed_out(tmp_path):
    report = inspect_data(yolo_set(tmp_path, "0 0.5 0.5 0.004 0.9"))

    assert report.boxes.anchor_coverage == {"yolov7-tiny": 0, "yolov7": 0, "fitted": 1}
    assert "cover this data poorly" in str(report)


def test_the_sheet_draws_each_box_where_its_label_puts_it(tmp_path):
    data = yolo_set(tmp_path, LINE)
    Image.new("RGB", (100, 100)).save(tmp_path / "images/0.jpg")

    sheet = np.asarray(Image.open(inspect_data(data, out=tmp_path / "sheet.png").sheet))

    drawn = np.flatnonzero(sheet[240, 4:-4].any(1)) + 4
    np.testing.assert_allclose(drawn, [0.4 * 480, 0.6 * 480], atol=2)


def test_the_sheet_never_replaces_an_image_of_the_dataset(tmp_path):
    data = yolo_set(tmp_path, LINE)
    before = (image := tmp_path / "images/0.jpg").read_bytes()

    with pytest.raises(DataError, match="one of the dataset's images"):
        inspect_data(data, out=image)
    assert image.read_bytes() == before
