"""What the rest of yoloship makes of a file in a host layout."""

import pytest

from tests.runtime.toy import assert_one_line_error, picture, write_checkpoint, write_picture
from yoloship import Detector
from yoloship.errors import ModelError
from yoloship.export import export
from yoloship.workflows import inspect


@pytest.fixture
def frozen(tmp_path):
    return export(write_checkpoint(tmp_path), layout="nms", conf=0.35).path


def test_detector_refuses_a_conf_below_the_frozen_one(frozen):
    with Detector(frozen) as detector:
        assert len(detector(picture(), conf=0.35)) > 0
        for lower in ({"conf": 0.3}, {"conf": 0.5, "class_conf": {"dog": 0.3}}):
            with pytest.raises(ModelError, match=r"0.35 frozen.*above the 0.3 asked"):
                detector(picture(), **lower)


def test_eval_refuses_a_file_whose_frozen_conf_would_lower_its_ap(cli, frozen, tmp_path):
    write_picture(tmp_path / "data/images/val/a.png")
    (tmp_path / "data/labels/val").mkdir(parents=True)
    (tmp_path / "data/labels/val/a.txt").write_text("0 0.5 0.5 0.2 0.2\n")
    (tmp_path / "data/data.yaml").write_text("val: images/val\nnames: [cat, dog, bird]\n")

    result = cli("eval", frozen, "--data", tmp_path / "data")

    assert_one_line_error(result, "0.35 frozen", "0.001")


def test_inspect_names_the_layout_and_its_thresholds(frozen):
    assert "nms (conf 0.35, IoU 0.45, at most 80 boxes)" in str(inspect(frozen))


def test_detector_sends_a_host_layouts_plan_to_its_onnx_file(frozen):
    (plan := frozen.with_suffix(".engine")).write_bytes(b"built by trtexec")

    with pytest.raises(ModelError, match=f"for other programs.*{frozen.name}"):
        Detector(plan, manifest=frozen)
