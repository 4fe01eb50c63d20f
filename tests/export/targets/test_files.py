"""Configs and labels: what they say, and what they may replace."""

import errno
import os
from types import SimpleNamespace

import pytest
import yaml

from tests.export.targets.readers import nvinfer_config
from tests.runtime.toy import assert_one_line_error, files_in, toy_model, write_checkpoint
from yoloship.artefact.reader import read_manifest
from yoloship.errors import YoloshipError
from yoloship.export import export, parity, tensorrt
from yoloship.export.targets import nms

ODD_NAMES = ("2 wheels", 'a"\n[property]\nb=\\', "no", "猫; #1: 🐈", " ")


@pytest.fixture
def checkpoint(tmp_path):
    return write_checkpoint(tmp_path, toy_model("64x64"))


@pytest.fixture
def odd(tmp_path):
    return write_checkpoint(tmp_path, toy_model("64x64", ODD_NAMES), "my #1: 'é'.safetensors")


def test_class_and_file_names_stay_text_for_deepstream(odd):
    exported = export(odd, layout="deepstream", precision="fp16")

    labels, config = exported.side_files
    keys = nvinfer_config(config)["property"]
    lines = ["2 wheels", 'a" [property] b=\\', "no", "猫, #1: 🐈", "4"]
    assert labels.read_text("utf-8").splitlines() == lines
    assert (keys["onnx-file"], keys["labelfile-path"]) == (exported.path.name, labels.name)
    assert keys["network-mode"] == "2"


def test_class_and_file_names_stay_text_for_frigate(odd):
    exported = export(odd, layout="frigate")

    labels, config = exported.side_files
    settings = yaml.safe_load(config.read_text("utf-8"))
    lines = ["2 wheels", 'a" [property] b=\\', "no", "猫; #1: 🐈", "4"]
    assert settings["objects"] == {"track": lines}
    assert labels.read_text("utf-8").splitlines() == [f"{i} {n}" for i, n in enumerate(lines)]
    assert settings["model"]["path"] == f"/config/model_cache/{exported.path.name}"


def test_a_new_export_replaces_the_earlier_ones_files_and_leaves_none_stale(checkpoint, tmp_path):
    export(checkpoint, layout="deepstream", out=(out := tmp_path / "a.onnx"))

    exported = export(checkpoint, layout="frigate", size=96, out=out)

    assert set(tmp_path.iterdir()) == {checkpoint, out, *exported.side_files}
    assert exported.side_files[0].read_text() == "0 cat\n1 dog\n2 bird\n"


def test_an_edited_config_is_never_replaced(cli, checkpoint, tmp_path):
    config = export(checkpoint, layout="deepstream").side_files[1]
    config.write_text(config.read_text().replace("gpu-id=0", "gpu-id=1"))
    before = files_in(tmp_path)

    result = cli("export", checkpoint, "--layout", "deepstream", "--batch", 2)

    assert_one_line_error(result, config, "edited")
    assert files_in(tmp_path) == before


def test_a_disk_that_fills_on_the_last_file_leaves_the_earlier_export_whole(
    checkpoint, tmp_path, monkeypatch
):
    path = export(checkpoint, layout="frigate").path
    before, calls = files_in(tmp_path), []

    def fsync(descriptor):
        calls.append(descriptor)
        if len(calls) == 3:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)

    with pytest.raises(OSError, match="No space"):
        export(checkpoint, layout="frigate", size=96, out=path)
    assert files_in(tmp_path) == before


def test_classic_tensorrt_is_given_the_proved_nms_file_and_its_plan_is_marked_unrun(
    checkpoint, monkeypatch
):
    classic = SimpleNamespace(flavour="tensorrt", version="10.3")
    for module in ("api", "tensorrt", "targets.nms"):
        monkeypatch.setattr(f"yoloship.export.{module}.choose_builder", lambda: classic)
    monkeypatch.setattr(tensorrt, "build_plan", lambda content, _: b"plan of " + content)

    exported = export(checkpoint, "trt", layout="nms")

    origin = exported.path.with_name("model-nms.engine.onnx")
    assert exported.path.read_bytes() == b"plan of " + origin.read_bytes()
    assert read_manifest(exported.path).host.nms == nms.DEFAULT
    stages = parity(checkpoint, exported.path).stages
    assert [stage.status for stage in stages] == ["passed", "passed", "built, not run"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"conf": 0.5}, "go with --layout nms"),
        ({"layout": "deepstream", "iou": 0.5}, "go with --layout nms"),
        ({"layout": "nms", "conf": 25}, "between 0 and 1"),
        ({"layout": "nms", "max_detections": 0}, "whole number"),
        ({"layout": "nms", "max_detections": 3841}, "at most 3840"),
        ({"layout": "frigate", "batch": "1:2:4"}, "batch 1"),
        ({"layout": "frigate", "precision": "fp8"}, "ONNX Runtime"),
        ({"layout": "deepstream", "precision": "int8", "target": "cpu"}, "runs TensorRT"),
        ({"format": "triton", "layout": "heads"}, "final boxes"),
        ({"format": "triton", "out": "model.onnx"}, "repository's folder"),
        ({"format": "checkpoint", "conf": 0.5, "out": "other.safetensors"}, "do not apply"),
    ],
)
def test_what_a_host_cannot_take_is_refused(checkpoint, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)

    with pytest.raises(YoloshipError, match=message):
        export(checkpoint, **options)
    assert list(tmp_path.iterdir()) == [checkpoint]


def test_frigate_is_refused_a_table_that_it_would_read_sideways(tmp_path):
    source = write_checkpoint(tmp_path, toy_model("16x16", tuple("abcdef")))

    with pytest.raises(YoloshipError, match=r"longer axis.*only 10 for 6 classes"):
        export(source, layout="frigate")
