from types import SimpleNamespace

import onnx
import pytest

from tests.export.quantise.test_calibration import nudge_one_weight
from yoloship.export import export, tensorrt
from yoloship.runtime.devices import Gpu


@pytest.fixture
def builds(monkeypatch):
    """The plans that were built; these tests are about when, not what."""
    plans = []

    def build(onnx_bytes, manifest):
        plans.append(f"plan {len(plans)}".encode())
        return plans[-1]

    monkeypatch.setattr(tensorrt, "build_plan", build)
    return plans


def test_an_engine_is_reused_until_any_input_changes(float_onnx, builds, tmp_path, monkeypatch):
    source, out = tmp_path / "model.onnx", tmp_path / "model.engine"
    onnx.save(proto := onnx.load(float_onnx), source)

    def plan(**options):
        return export(source, "trt", precision="fp32", out=out, **options).path.read_bytes()

    assert plan() == plan() == b"plan 0"
    nudge_one_weight(proto)
    onnx.save(proto, source)
    assert plan() == plan() == b"plan 1"
    monkeypatch.setattr(tensorrt.choose_builder(), "version", "1.99")
    assert plan() == b"plan 2"
    monkeypatch.setattr(tensorrt, "RTX_TARGETS", "another GPU")
    assert plan() == b"plan 3"
    out.write_bytes(b"truncated")
    assert plan() == b"plan 4"
    assert plan(batch=2) == b"plan 5"


class Config:
    """The timing-cache calls of classic TensorRT's builder configuration."""

    def create_timing_cache(self, blob):
        return None if blob == b"damaged" else SimpleNamespace(serialize=lambda: blob + b"+")

    def set_timing_cache(self, timings, ignore_mismatch):
        self.started_with = timings.serialize()[:-1]
        return not ignore_mismatch


class Classic(str):
    flavour = "tensorrt"

    def take_errors(self):
        return ""


def test_kernel_timings_are_kept_for_one_gpu_and_one_tensorrt(cache, monkeypatch):
    def timings_at_start(version, gpu):
        monkeypatch.setattr(tensorrt, "first_gpu", lambda: Gpu(0, gpu, (8, 9)))
        with tensorrt.timing_cache(Classic(version), config := Config()):
            return config.started_with

    assert [timings_at_start("10.3", "L4") for _ in range(3)] == [b"", b"+", b"++"]
    next((cache / "timing").iterdir()).write_bytes(b"damaged")
    assert [timings_at_start("10.3", "L4") for _ in range(2)] == [b"", b"+"]
    assert timings_at_start("11.4", "L4") == timings_at_start("10.3", "L40") == b""
