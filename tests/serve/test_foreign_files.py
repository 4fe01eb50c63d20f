import cv2

from tests.model.test_foreign_layouts import IMAGE, WITH_NMS, write_anchor_free
from yoloship import Detector


def test_another_exporters_file_is_served_with_its_names_and_free_thresholds(start, tmp_path):
    path = write_anchor_free(tmp_path, WITH_NMS, names="{0: 'a', 1: 'b', 2: 'c'}")
    png = cv2.imencode(".png", IMAGE)[1].tobytes()

    with Detector(path) as detector:
        reply = start({"theirs": detector}).post("/detect?iou=1", content=png).json()
        assert reply == detector(IMAGE, iou=1).to_dict()

    assert len(reply["detections"]) > 5  # the graph's own limit
    assert all(each["name"] == "abc"[each["class_id"]] for each in reply["detections"])
