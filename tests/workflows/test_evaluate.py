"""`eval`: one evaluator behind every kind of file."""

import io
import json
import sys

import numpy as np
import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tests.data.builders import coco_json, write, yolo_set
from tests.runtime import toy
from tests.runtime.toy import NAMES, assert_one_line_error, write_checkpoint, write_onnx
from yoloship import Detector
from yoloship.cli.eval import command
from yoloship.data.load import open_dataset
from yoloship.export import export
from yoloship.train.report import class_table
from yoloship.train.validate import validate
from yoloship.workflows import eval as evaluate

FILES = [f"{index}.png" for index in range(5)]
CATEGORIES = {2: "bird", 5: "cat", 9: "dog"}  # in another order than the model's
CATEGORY_OF = {name: key for key, name in CATEGORIES.items()}


def coco_results(checkpoint, **settings):
    with Detector(checkpoint) as detector:
        found = detector([checkpoint.parent / name for name in FILES], **settings)
    return [
        {
            "image_id": index,
            "category_id": CATEGORY_OF[NAMES[label]],
            "bbox": [left, top, right - left, bottom - top],
            "score": score,
        }
        for index, each in enumerate(found)
        for (left, top, right, bottom), score, label in zip(
            each.xyxy.tolist(), each.score.tolist(), each.class_id, strict=True
        )
    ]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("eval"))


@pytest.fixture(scope="module")
def labels(checkpoint):
    """Some of the model's own boxes, moved a little, so that AP is far from both 0 and 1."""
    for index, name in enumerate(FILES):
        toy.write_picture(checkpoint.parent / name, toy.picture(index, 128 + 8 * index, 64))
    random, truths = np.random.default_rng(0), []
    for number, result in enumerate(coco_results(checkpoint, conf=0.3)[::2], 1):
        box = (result["bbox"] * random.uniform(0.9, 1, 4)).round(2).tolist()
        truths.append(result | {"id": number, "bbox": box, "area": box[2] * box[3], "iscrowd": 0})
    return write(checkpoint.parent / "labels.json", coco_json(FILES, truths, CATEGORIES))


def pycocotools_figures(labels, results):
    truth = COCO(labels)
    reference = COCOeval(truth, truth.loadRes(results), "bbox")
    reference.evaluate()
    reference.accumulate()
    reference.summarize()
    return reference.stats[:3].tolist()


@pytest.mark.parametrize("form", ["checkpoint", "heads", "decoded"])
def test_every_form_scores_as_pycocotools_does(cli, checkpoint, labels, tmp_path, form):
    model = checkpoint if form == "checkpoint" else write_onnx(tmp_path, layout=form, batch="2")
    results = coco_results(checkpoint, conf=0.001, iou=0.65, multi_label=True)

    code, out, err = cli("eval", model, "--data", labels, "--json")

    report = json.loads(out)
    expected = pycocotools_figures(labels, results)
    assert (code, report["images"]) == (0, 5)
    assert [report[key] for key in ("ap", "ap50", "ap75")] == pytest.approx(expected, abs=1e-6)
    assert 0.1 < report["ap"] < report["ap50"] < 0.9
    assert "letterbox, every class over 0.001, NMS at IoU 0.65, at most 300 boxes" in err


def test_thresholds_that_are_given_are_the_ones_used(checkpoint, labels):
    results = coco_results(checkpoint, conf=0.4, iou=0.1, multi_label=True)

    ap = evaluate(checkpoint, labels, conf=0.4, iou=0.1).ap

    assert ap == pytest.approx(pycocotools_figures(labels, results)[0], abs=1e-6)
    assert abs(ap - evaluate(checkpoint, labels).ap) > 0.01


def test_the_table_has_a_row_for_each_class_and_for_all(cli, checkpoint, labels):
    code, out, _ = cli("eval", checkpoint, "--data", labels)

    heading, *classes, total = (line.split() for line in out.splitlines())
    metrics = evaluate(checkpoint, labels)
    assert (code, heading) == (0, ["AP", "AP50", "AP75"])
    assert [row[0] for row in classes] == [each.name for each in metrics.per_class if each.objects]
    assert total[:4] == ["all,", "5", "images", f"{metrics.ap:.4f}"]


def test_the_detectors_own_cap_rises_with_the_labels_in_eval_and_in_training(cli, tmp_path):
    model = toy.toy_model("256x256", names=("cat",))
    checkpoint = write_checkpoint(tmp_path, model)
    with Detector(checkpoint) as detector:
        photo = toy.write_picture(tmp_path / "0.png", toy.picture(0, 256, 256))
        found = detector(photo, conf=0.001, iou=0.65, max_detections=600)
    found = found[(found.xyxy[:, 2:] > found.xyxy[:, :2]).all(1)][:500]
    truths = [{"bbox": [x, y, u - x, v - y]} for x, y, u, v in found.xyxy.tolist()]
    data = write(tmp_path / "labels.json", coco_json(["0.png"], truths, {1: "cat"}))

    _, out, err = cli("eval", checkpoint, "--data", data)
    split = open_dataset(data).evaluation_split(None)
    in_training = validate(model, split, torch.device("cpu")).metrics

    assert "at most 1000 boxes" in err
    assert f"{in_training.ap75:.4f}\nAn image has 500 labels" in out
    assert in_training.ar100 == 1
    assert "not COCO's 100" in class_table(in_training)


def test_a_truncated_image_stops_the_run_by_name(cli, checkpoint, tmp_path):
    content = (path := toy.write_picture(tmp_path / "0.png")).read_bytes()
    path.write_bytes(content[: len(content) // 2])
    data = write(tmp_path / "labels.json", coco_json(["0.png"]))

    code, out, err = cli("eval", checkpoint, "--data", data, "--json")

    assert (code, out) == (1, "")
    assert "0.png: image file is truncated" in err


def test_class_names_print_under_any_locale(tmp_path, monkeypatch):
    toy.write_picture(tmp_path / "0.png")
    data = write(tmp_path / "labels.json", coco_json(["0.png"], categories={1: "猫"}))
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(printed := io.BytesIO(), "cp1252"))

    command(write_onnx(tmp_path, toy.toy_model(names=("猫",))), data)

    assert rb"\u732b" in printed.getvalue()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["--split", "absent"], "absent"), (["--conf", "25"], "between 0 and 1")],
    ids=["split", "conf"],
)
def test_a_mistake_is_one_line(cli, checkpoint, labels, arguments, cause):
    assert_one_line_error(cli("eval", checkpoint, "--data", labels, *arguments), cause)


def test_a_data_yaml_without_the_eval_extra_gives_its_install_command(tmp_path):
    data = yolo_set(tmp_path, "")

    result = toy.run_cli("eval", write_onnx(tmp_path), "--data", data, without=["yaml"])

    outcome = result.returncode, result.stdout, result.stderr
    assert_one_line_error(outcome, "yaml", 'pip install ".[eval]"')


def test_a_really_trained_model_and_its_onnx_file_score_the_reference_figures(shared, tmp_path):
    weights, data = shared / "reference/trained/yolov7-tiny-bccd.pt", shared / "data/bccd_voc"

    source = evaluate(weights, data, size=256)
    exported = evaluate(export(weights, size=256, out=tmp_path).path, data)

    assert (source.ap, source.ap50, source.images) == pytest.approx((0.4693, 0.8024, 87), abs=1e-3)
    assert exported.ap == pytest.approx(source.ap, abs=1e-3)
