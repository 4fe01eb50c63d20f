"""The ONNX Runtime CUDA adapter, on a strict mock. No GPU runs here."""

import pytest

from tests.runtime.toy import picture, toy_model, write_onnx
from tests.runtime.vendor_mocks import CUDA_PROVIDER, NestingCuda, cuda_session_type, onnxruntime
from tests.support import assert_same_boxes
from yoloship import Detector
from yoloship.errors import DeviceError
from yoloship.runtime import devices

IMAGES = [picture(variant, 32, 16) for variant in range(3)]


@pytest.fixture
def plug_in_gpu(monkeypatch):
    def plug_in(loads=True):
        cuda = NestingCuda()
        monkeypatch.setattr(devices, "driver_version", lambda: (13, 0))
        monkeypatch.setattr(devices, "gpus", lambda: (devices.Gpu(0, "H100", (9, 0)),))
        monkeypatch.setattr("yoloship.runtime.gpu.driver.DriverCuda", lambda gpu: cuda)
        monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA_PROVIDER])
        monkeypatch.setattr(onnxruntime, "InferenceSession", cuda_session_type(cuda, loads))
        # The real one prints what it cannot load, and on Windows what it skips.
        monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: print("Skip loading CUDA DLLs"))
        return cuda

    return plug_in


@pytest.mark.parametrize(("layout", "batch"), [("heads", "1:2:2"), ("decoded", "2")])
def test_it_runs_on_our_stream_and_is_never_captured(tmp_path, plug_in_gpu, layout, batch):
    path = write_onnx(tmp_path, toy_model("32x16"), layout, batch)
    with Detector(path) as cpu:
        expected = cpu(IMAGES, conf=0.4)
    cuda = plug_in_gpu()

    with Detector(path) as detector:
        found = detector(IMAGES, conf=0.4)

    assert (detector.device, cuda.captures, cuda.memory) == ("cuda:0", 0, {})
    for ours, theirs in zip(found, expected, strict=True):
        assert len(theirs) > 0
        assert_same_boxes(ours, theirs)


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_a_cuda_provider_that_falls_back_to_the_cpu_is_an_error(tmp_path, plug_in_gpu, device):
    cuda = plug_in_gpu(loads=False)

    with pytest.raises(DeviceError, match="CUDA provider did not load"):
        Detector(write_onnx(tmp_path), device=device)

    assert cuda.closed


def test_loading_the_cuda_libraries_leaves_standard_output_to_json(tmp_path, plug_in_gpu, capsys):
    plug_in_gpu()

    Detector(write_onnx(tmp_path)).close()

    assert capsys.readouterr().out == ""
