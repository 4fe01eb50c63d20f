"""The backend table, `auto`, and what is particular to OpenVINO."""

import json
import logging
import os
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from tests.runtime import toy
from tests.runtime.toy import picture, toy_model, write_checkpoint, write_onnx
from tests.support import assert_same_boxes, share_matched, small_model
from yoloship import Detector, YoloshipError
from yoloship.artefact.reader import open_onnx
from yoloship.export import export, parity
from yoloship.model import ops
from yoloship.model.builder import GraphBuilder
from yoloship.model.graph import INPUT
from yoloship.model.initialise import fill_missing_weights
from yoloship.runtime.backends import BACKENDS, Backend, fastest, open_runner, openvino_cpu
from yoloship.runtime.backends.onnx_network import OnnxNetwork
from yoloship.runtime.cpu import CpuNetwork, CpuRunner
from yoloship.runtime.letterbox import letterbox
from yoloship.runtime.runner import PLAIN, RunOptions

CPU_BACKENDS = ["onnxruntime", "openvino"]
HAS_BF16 = "BF16" in openvino_cpu._core()[0].get_property("CPU", "OPTIMIZATION_CAPABILITIES")
needs_bf16 = pytest.mark.skipif(not HAS_BF16, reason="needs a CPU with bf16")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/yoloship"


def model_that_starts_with(op):
    net, toy_manifest = GraphBuilder(), toy_model().manifest
    x = net.add("first", op, INPUT)
    x = net.add("stem", ops.Conv(4, *[8 // net.stride(x)] * 2, bias=True), x)
    linear = net.add("linear", ops.Conv(6, bias=True), x)
    heads = [(net.add("head", ops.Conv(16, bias=True), linear), toy_manifest.levels[0])]
    return fill_missing_weights(
        net.build(heads, (), toy_manifest.canvas, architecture="toy", names=toy.NAMES)
    )


@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.parametrize("layout", ["heads", "decoded"])
@pytest.mark.parametrize("batch", ["1", "2", "2:2:4"])
def test_each_backend_gives_the_boxes_of_the_weights(tmp_path, backend, layout, batch):
    images = [picture(variant, 90 + variant) for variant in range(3)]
    expected = Detector(write_checkpoint(tmp_path))(images)

    detector = Detector(write_onnx(tmp_path, layout=layout, batch=batch), backend=backend)

    assert (detector.backend, len(expected[0]) > 0) == (backend, True)
    for found, wanted in zip(detector(images), expected, strict=True):
        assert_same_boxes(found, wanted)


@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.parametrize(
    "op",
    [ops.Conv(3, 3, padding=1), ops.Conv(3, 3, padding=1, groups=3), ops.SpaceToDepth()],
    ids=["plain", "depthwise", "space_to_depth"],
)
def test_any_first_layer_takes_pixels_and_a_linear_ending_folds(tmp_path, backend, op):
    model = open_onnx(write_onnx(tmp_path, model_that_starts_with(op)))
    canvases = letterbox([picture()], model.manifest)[0]

    (found,), (expected,) = (
        open_runner(model, run).run_network(canvases) for run in (RunOptions(backend), PLAIN)
    )

    assert np.ptp(expected[0, 0]) > 1e-3
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_a_smaller_picture_leaves_nothing_of_the_one_before(tmp_path, backend):
    used, fresh = (Detector(write_onnx(tmp_path), backend=backend) for _ in range(2))
    used(picture(0, 64, 32))

    assert_same_boxes(used(picture(1, 20, 30)), fresh(picture(1, 20, 30)), 0, 0)


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_weights_run_on_an_onnx_backend_that_is_named(tmp_path, backend):
    path = write_checkpoint(tmp_path)

    detector = Detector(path, backend=backend)

    assert detector.backend == backend
    assert_same_boxes(detector(picture()), Detector(path)(picture()))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"backend": "opencv"}, "Unknown backend 'opencv': use auto, onnxruntime, openvino"),
        ({"backend": "pytorch"}, "runs weights only.*onnxruntime or openvino"),
        ({"backend": "tensorrt"}, "runs engines only"),
        ({"backend": "onnxruntime", "precision": "bf16"}, "on backend openvino"),
        ({"threads": 0}, "threads must be"),
    ],
)
def test_what_cannot_be_honoured_is_refused(tmp_path, options, cause):
    with pytest.raises(YoloshipError, match=cause):
        Detector(write_onnx(tmp_path), **options)


@pytest.mark.parametrize("winner", CPU_BACKENDS)
def test_auto_times_once_takes_the_faster_and_says_which(tmp_path, monkeypatch, caplog, winner):
    races = []

    def timed(runners):
        races.append(len(runners))
        return [0.001 if runner.backend == winner else 0.002 for runner in runners]

    monkeypatch.setattr(fastest, "least_seconds", timed)
    with caplog.at_level(logging.INFO, "yoloship"):
        chosen = [Detector(write_onnx(tmp_path)).backend for _ in range(2)]

    assert (chosen, races) == ([winner] * 2, [2])
    assert f"{winner} 1 ms" in caplog.text
    assert f"{winner} on CPU" in caplog.text
    Detector(write_onnx(tmp_path, toy_model("96x32")))
    assert races == [2, 2]


def test_auto_passes_over_a_backend_that_computes_something_else(tmp_path, monkeypatch, caplog):
    def doubled(session, *inputs, run=openvino_cpu._Session.run):
        return [each * 2 if each.dtype == np.float32 else each for each in run(session, *inputs)]

    monkeypatch.setattr(openvino_cpu._Session, "run", doubled)
    monkeypatch.setattr(fastest, "least_seconds", pytest.fail)

    assert Detector(write_onnx(tmp_path)).backend == "onnxruntime"
    assert "openvino is passed over" in caplog.text


@pytest.mark.parametrize("absent", CPU_BACKENDS)
def test_either_backend_is_enough_to_detect(tmp_path, absent):
    photo = toy.write_picture(tmp_path / "photo.png")

    result = toy.run_cli("detect", write_onnx(tmp_path), photo, "--json", without=[absent])

    assert json.loads(result.stdout)["detections"]
    assert absent not in result.stderr.replace(str(tmp_path), "")


def test_a_backend_is_one_module_and_one_row(tmp_path, monkeypatch, cli):
    from onnx.reference import ReferenceEvaluator

    class Network(CpuNetwork):
        def __init__(self, model):
            self.manifest, self.backend = model.manifest, "numpy"
            self._evaluator = ReferenceEvaluator(model.proto)

        def run(self, batch):
            return self._evaluator.run(None, {"images": batch})

    module = SimpleNamespace(open_runner=lambda model, run: CpuRunner(Network(model)))
    monkeypatch.setitem(sys.modules, "numpy_backend", module)
    monkeypatch.setitem(BACKENDS, "numpy", Backend("onnx", "numpy_backend"))
    source = write_checkpoint(tmp_path)

    exported = export(source)

    assert "numpy (cpu, fp32)" in exported.parity.stages[-1].backends
    assert_same_boxes(
        Detector(exported.path, backend="numpy")(picture()), Detector(source)(picture())
    )
    assert (
        json.loads(cli("bench", exported.path, "--backend", "numpy", "--runs", 1, "--json")[1])[
            "backend"
        ]
        == "numpy"
    )


def test_a_compiled_model_is_reused_until_its_file_changes(tmp_path, monkeypatch, cache):
    compiled = []
    monkeypatch.setattr(
        openvino_cpu, "tuned", lambda m, f=openvino_cpu.tuned: compiled.append(1) or f(m)
    )

    def found(model=None):
        return Detector(write_onnx(tmp_path, model), backend="openvino")(picture())

    first, again = found(), found()
    assert len(compiled) == 1
    assert_same_boxes(again, first, 0, 0)
    (stored,) = (cache / "openvino").iterdir()
    stored.write_bytes(stored.read_bytes()[:-1])
    assert_same_boxes(found(), first, 0, 0)
    assert len(found(toy.with_weight(toy_model(), "head0.bias", lambda bias: bias - 9))) < len(
        first
    )
    assert len(compiled) == 3


def test_openvino_loads_no_telemetry_and_a_programs_own_use_of_it_still_works(tmp_path):
    code = """
from yoloship import Detector
detector = Detector(sys.argv[1], backend="openvino")
print([name for name in sys.modules if "telemetry" in name or ".ovc" in name])
import openvino
print(openvino.Core().get_property("CPU", "ENABLE_CPU_PINNING"), hasattr(openvino, "nonsense"))
from openvino import convert_model
from openvino.tools import ovc
print(convert_model is ovc.convert_model, len(openvino.convert_model(sys.argv[1]).outputs))
"""
    # With CI set, the converter that this test loads on purpose reports nothing.
    result = toy.run_python(code, write_onnx(tmp_path), CI="true", HOME=str(tmp_path))

    assert result.stdout.splitlines() == ["[]", "True False", "True 2"], result.stderr


@needs_bf16
def test_bf16_is_used_only_when_asked_for_and_parity_checks_it(tmp_path, cli):
    source = write_checkpoint(tmp_path, small_model())
    path = export(source).path

    exact, rounded = (parity(source, path, backend="openvino", precision=p) for p in (None, "bf16"))

    assert (exact.passed, rounded.passed) == (True, True)
    assert rounded.stages[-1].backends == ("openvino (cpu, bf16)",)
    assert exact.stages[-1].errors.raw < 1e-3 < rounded.stages[-1].errors.raw
    assert parity(path, precision="bf16").passed
    detector = Detector(source, precision="bf16")
    assert str(detector).startswith("openvino on CPU, bf16")
    assert share_matched(detector(picture()), Detector(source)(picture()), 0.5) > 0.5
    toy.assert_one_line_error(
        cli(
            "detect",
            export(source, precision="fp16").path,
            toy.write_picture(tmp_path / "a.png"),
            "--precision",
            "bf16",
        ),
        "fp16",
    )


@needs_bf16
def test_parity_fails_a_wrong_result_in_bf16(tmp_path, monkeypatch):
    source = write_checkpoint(tmp_path)
    path, run = export(source).path, OnnxNetwork.run

    def shifted(network, batch):
        return [raw + 0.5 * (network.manifest.precision == "bf16") for raw in run(network, batch)]

    monkeypatch.setattr(OnnxNetwork, "run", shifted)

    assert [parity(source, path, precision=p).passed for p in (None, "bf16")] == [True, False]


def test_a_cpu_without_bf16_refuses_it(tmp_path, monkeypatch, cli):
    core = SimpleNamespace(get_property=lambda *_: ["FP32", "INT8"])
    monkeypatch.setattr(openvino_cpu, "_core", lambda: (core, os.getpid()))

    toy.assert_one_line_error(cli("bench", write_onnx(tmp_path), "--precision", "bf16"), "no bf16")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
def test_a_forked_worker_detects_whatever_its_parent_has_opened(tmp_path):
    code = """
import multiprocessing
from yoloship import Detector
from yoloship.runtime.backends import fastest
fastest.least_seconds = lambda runners: [2, 1]

def work():
    with Detector(sys.argv[1]) as detector:
        return detector.backend, len(detector(sys.argv[2])) > 0

def in_a_worker():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        print(*pool.apply_async(work).get(60))

in_a_worker()
work()
in_a_worker()
"""
    result = toy.run_python(code, write_onnx(tmp_path), toy.write_picture(tmp_path / "a.png"))

    assert result.stdout.splitlines() == ["openvino True", "onnxruntime True"], result.stderr


def test_a_remembered_backend_that_no_longer_loads_is_passed_over(tmp_path, monkeypatch, caplog):
    def broken(*_):
        raise ImportError("libtbb.so.12: cannot open")

    monkeypatch.setattr(fastest, "least_seconds", lambda _: [2, 1])
    assert Detector(write_onnx(tmp_path)).backend == "openvino"
    monkeypatch.setattr(openvino_cpu, "open_runner", broken)

    assert Detector(write_onnx(tmp_path)).backend == "onnxruntime"
    assert "libtbb" in caplog.text
