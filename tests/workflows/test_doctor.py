"""`doctor` on this machine, on a bare install, and on machines that are described to it."""

import json
import sys
from importlib import metadata

import pytest

from tests.runtime import toy
from yoloship import Detector
from yoloship.cli.doctor import command
from yoloship.runtime import devices
from yoloship.workflows import doctor

H100, RTX = devices.Gpu(0, "H100", (9, 0)), devices.Gpu(0, "RTX 4090", (8, 9))


@pytest.fixture
def describe(monkeypatch):
    """Pretend to a driver, GPUs and package versions; a version of None means not installed."""

    def pretend(driver=None, gpus=(), cuda_extra=True, **versions):
        def version(name, real=metadata.version):
            if (key := name.replace("-", "_")) in versions and versions[key] is None:
                raise metadata.PackageNotFoundError(name)
            return versions.get(key) or real(name)

        monkeypatch.setattr(devices, "driver_version", lambda: driver)
        monkeypatch.setattr(devices, "gpus", lambda: gpus)
        monkeypatch.setattr(devices, "has_cuda_extra", lambda: cuda_extra)
        monkeypatch.setattr(metadata, "version", version)
        return doctor()

    return pretend


def test_it_names_what_a_detector_then_uses(tmp_path, capsys):
    command(json=True)

    report = json.loads(capsys.readouterr().out)
    for job, path in (
        ("onnx", toy.write_onnx(tmp_path)),
        ("weights", toy.write_checkpoint(tmp_path)),
    ):
        with Detector(path) as detector:
            words = report["jobs"][job]["uses"].split()
            assert (detector.backend in words, words[-1]) == (True, detector.device)
    assert report["executable"] == sys.executable
    assert report["extras"]["export"]["packages"]["torch"] == metadata.version("torch")


def test_on_a_bare_install_each_job_gives_the_command_that_it_needs():
    optional = "onnxruntime openvino torch safetensors yaml tensorrt tensorrt_rtx cuda numba"
    code = "from yoloship.cli.doctor import command; command(json=True)"

    result = toy.run_python(code, without=[*optional.split(), "numba_cuda"])

    jobs = json.loads(result.stdout)["jobs"]
    assert [job["uses"] for job in jobs.values()] == [None] * 4
    for job, extra in {"onnx": "cpu", "weights": "export", "engine build": "trt"}.items():
        assert f'pip install ".[{extra}]"' in jobs[job]["problem"]


def test_a_machine_without_a_gpu_is_healthy(describe):
    report = describe()

    assert (report.warnings, report.gpus, report.driver) == ((), (), None)
    assert "needs an NVIDIA GPU" in report.jobs["engine"].problem


def test_both_onnx_runtimes_at_once_are_both_removed_first(describe):
    (warning,) = describe(onnxruntime_gpu="1.30.0").warnings

    assert 'pip uninstall -y onnxruntime onnxruntime-gpu, then pip install ".[cpu]"' in warning


def test_it_never_advises_one_onnx_runtime_on_top_of_the_other(describe):
    assert describe().extras["ort-gpu"].install.startswith("pip uninstall -y onnxruntime, then")


@pytest.mark.parametrize(
    ("machine", "advice"),
    [
        ({"driver": (13, 0), "cuda_extra": False}, 'pip install ".[cuda]"'),
        ({"driver": (12, 6), "cuda_extra": False}, 'pip install ".[cuda12]"'),
        ({"driver": (12, 6), "cuda_bindings": "13.0.1"}, 'pip install ".[cuda12]"'),
        ({"driver": (11, 4)}, "driver is too old"),
        ({"driver": (13, 0)}, "CUDA_VISIBLE_DEVICES"),
    ],
    ids=["no_extra", "no_extra_on_cuda_12", "extra_too_new", "old_driver", "no_device"],
)
def test_a_gpu_that_would_stay_idle_gets_its_reason_and_fix(describe, machine, advice):
    report = describe(**machine)

    (warning,) = report.warnings
    assert advice in warning
    assert f"Warning: {warning}" in str(report)


def test_backends_that_cannot_use_a_present_gpu_are_pointed_out(describe):
    report = describe((13, 0), (RTX,))

    assert report.gpus == ("cuda:0 RTX 4090 (compute capability 8.9)",)
    assert report.jobs["engine"].uses.endswith("on cuda:0")
    assert "[ort-gpu]" in report.warnings[0]
    assert "This PyTorch cannot use the GPU" in report.warnings[1]


def test_a_gpu_that_tensorrt_rtx_does_not_target_needs_classic_tensorrt(describe):
    assert '".[trt]"' in describe((13, 0), (H100,)).jobs["engine"].problem


@pytest.mark.parametrize(
    ("version", "shown"),
    [(None, "no torch"), ("2.6.0+cu124", "torch 2.6.0+cu124 does not fit"), ("2.10.0a0", None)],
)
def test_a_package_that_is_absent_or_too_old_marks_its_extra(describe, version, shown):
    report = describe(torch=version)

    assert report.extras["export"].unmet == (("torch",) if shown else ())
    assert (f'{shown}: pip install ".[export]"' in str(report)) == bool(shown)


def test_a_package_that_breaks_as_it_loads_is_reported(describe, monkeypatch):
    def broken():
        raise OSError("libcudnn.so.9: cannot open")

    monkeypatch.setattr("torch.cuda.is_available", broken)

    assert "libcudnn.so.9" in describe().jobs["weights"].problem
