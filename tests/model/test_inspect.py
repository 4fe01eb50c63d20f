import json
import subprocess
import sys

import pytest

from tests.model.samples import CFG, CFG_VALUES, write_darknet_files
from yoloship.export import export
from yoloship.workflows import inspect


def test_json_gives_a_models_facts(cli):
    code, out, _ = cli("inspect", "yolov7-tiny", "--json")

    report = json.loads(out)
    assert (code, report["family"], report["classes"]) == (0, "yolov7", 80)
    assert (report["parameters"], report["fused_parameters"]) == (6_228_762, 6_219_709)
    assert round(report["gflops"], 2) == 13.70
    assert report["levels"][0]["anchors"] == [[10, 13], [16, 30], [33, 23]]
    assert sum(layer["parameters"] for layer in report["layers"]) == report["parameters"]


def test_text_says_that_a_cfgs_nms_kind_is_not_used(cli, tmp_path):
    weights = write_darknet_files(tmp_path, CFG + "nms_kind=greedynms")

    code, out, _ = cli("inspect", weights, "--layers")

    assert code == 0
    for fact in (
        "nms_kind=greedynms",
        "64x32 RGB, stretch",
        f"{CFG_VALUES - 16} (",
        "model.6.conv",
    ):
        assert fact in out


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_an_onnx_file_reports_the_counts_of_its_fused_source(tmp_path, precision):
    weights = write_darknet_files(tmp_path)
    export(weights, "onnx", precision=precision, out=tmp_path / "net.onnx")

    source, exported = inspect(weights), inspect(tmp_path / "net.onnx")

    assert (exported.parameters, exported.gflops) == (source.fused_parameters, source.gflops)
    assert (exported.family, exported.manifest.precision) == ("darknet", precision)


def test_an_engine_and_its_onnx_file_are_described_without_torch(tmp_path):
    export(write_darknet_files(tmp_path), "trt", precision="fp32", out=tmp_path / "net.engine")
    code = "import sys; sys.modules['torch'] = None; from yoloship.workflows import inspect"
    code += "; print(inspect(sys.argv[1]), inspect(sys.argv[1] + '.onnx'))"

    out = subprocess.check_output([sys.executable, "-c", code, tmp_path / "net.engine"], text=True)

    assert "(TensorRT engine)" in out
    assert out.count("anchors 20,21 30.5,31") == 2


def test_a_dataset_is_told_from_a_model(cli, shared):
    code, out, _ = cli("inspect", shared / "data/bccd_voc", "--json")

    assert (code, json.loads(out)["kind"]) == (0, "dataset")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["yolov9"], "no such file. Built-in models"),
        (["yolov7", "--out", "a.jpg"], "--out does not"),
    ],
)
def test_a_mistake_is_one_message(cli, arguments, message):
    code, out, error = cli("inspect", *arguments)

    assert (code, out, error.count("\n")) == (1, "", 1)
    assert message in error
