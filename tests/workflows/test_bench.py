import itertools
import json
import time

import pytest
from onnxruntime import InferenceSession

from tests.runtime import toy
from tests.runtime.toy import assert_one_line_error, write_onnx
from yoloship import Detector
from yoloship.workflows import bench
from yoloship.workflows.benchmark import Percentiles

STAGES = ["letterbox", "network", "decode", "nms"]


@pytest.fixture
def model(tmp_path):
    return write_onnx(tmp_path, batch="1:2:4")


@pytest.fixture
def photo(tmp_path):
    return toy.write_picture(tmp_path / "photo.png")


def test_the_json_names_the_setting_and_gives_percentiles_of_every_stage(cli, model):
    code, out, _ = cli(
        "bench", model, "--batch", 2, "--runs", 3, "--json", "--backend", "onnxruntime"
    )

    report = json.loads(out)
    setting = [report[key] for key in ("backend", "device", "precision", "batch", "size", "frame")]
    assert (code, setting) == (0, ["onnxruntime", "CPU", "fp32", 2, "64x32", "1920x1080"])
    assert list(report["stages"]) == STAGES
    for times in [*report["stages"].values(), report["end_to_end"]]:
        assert list(times) == ["p50", "p90", "p99"]


def test_the_figures_leave_out_the_warm_up_and_count_every_frame(model, photo, monkeypatch):
    now, costs = [0.0], itertools.chain([60], itertools.repeat(0.002))

    def run_network(*arguments, run=InferenceSession.run, **options):
        now[0] += next(costs)
        return run(*arguments, **options)

    monkeypatch.setattr(InferenceSession, "run", run_network)
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    report = bench(model, batch=2, runs=4, source=photo, backend="onnxruntime")

    assert report.end_to_end == report.stages["network"] == Percentiles(4, 4, 4)
    assert report.stages["nms"] == Percentiles(0, 0, 0)
    assert report.images_per_second == 500


def test_percentiles_are_in_milliseconds():
    assert Percentiles.of([index / 1000 for index in range(101)]) == Percentiles(50, 90, 99)


def test_the_table_describes_the_users_own_picture(cli, model, photo):
    code, out, _ = cli("bench", model, "--source", photo, "--conf", 0.4, "--runs", 1)

    with Detector(model) as detector:
        assert f"96x64 frame with {len(detector(photo, conf=0.4))} boxes over 0.4" in out
    assert code == 0
    assert [line.split()[0] for line in out.splitlines()[2:7]] == [*STAGES, "end"]


@pytest.mark.parametrize(
    ("option", "value", "cause"),
    [
        ("--batch", 8, "at most 4. Export one with --batch 8"),
        ("--batch", 0, "batch must be at least 1"),
        ("--runs", 0, "runs must be at least 1"),
        ("--device", "cuda", "CUDA finds 0 GPUs"),
        ("--precision", "fp16", "exported in fp32"),
    ],
)
def test_a_mistake_is_one_line(cli, model, photo, option, value, cause):
    assert_one_line_error(cli("bench", model, "--source", photo, option, value), cause)


def test_a_built_in_name_is_timed_with_random_weights(cli, photo):
    arguments = "--size", 32, "--runs", 1, "--source", photo, "--json"

    code, out, err = cli("bench", "yolov7-tiny", *arguments)

    assert (code, json.loads(out)["size"]) == (0, "32x32")
    assert "random ones" in err
