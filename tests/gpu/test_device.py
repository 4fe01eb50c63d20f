"""Each backend and each array library through the public `Detector`, on a real GPU."""

import importlib.util
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from tests.support import assert_same_boxes, share_matched, small_model
from yoloship import Detector
from yoloship.artefact.manifest import Canvas
from yoloship.errors import DeviceError
from yoloship.export import export
from yoloship.model.checkpoint import save_checkpoint
from yoloship.runtime.probe import structured_picture

pytestmark = pytest.mark.gpu
CONF = 0.45
FRAME = structured_picture(Canvas(1333, 751))


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.safetensors"
    save_checkpoint(small_model("160x96"), path)
    return path


@pytest.fixture(scope="module")
def detector(checkpoint):
    with Detector(checkpoint, device="cuda") as opened:
        yield opened


def artefact_for(backend, checkpoint, precision):
    if backend == "pytorch":
        return checkpoint
    if backend == "onnxruntime":
        if (
            "CUDAExecutionProvider"
            not in pytest.importorskip("onnxruntime").get_available_providers()
        ):
            pytest.skip("needs onnxruntime-gpu")
        return export(checkpoint, "onnx", precision=precision, batch="1:2:4").path
    if not any(map(importlib.util.find_spec, ("tensorrt", "tensorrt_rtx"))):
        pytest.skip("needs TensorRT")
    exported = export(checkpoint, "trt", precision=precision, batch="1:2:4")
    if not exported.manifest.engine.ran:
        pytest.skip("the installed TensorRT does not target this GPU")
    return exported.path


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("backend", ["pytorch", "onnxruntime", "tensorrt"])
def test_each_backend_finds_the_cpus_boxes(checkpoint, backend, precision):
    artefact = artefact_for(backend, checkpoint, precision)
    images = [structured_picture(Canvas(480, 288), variant) for variant in range(3)]
    with (
        Detector(checkpoint, device="cpu") as cpu,
        Detector(artefact, device="cuda", precision=precision) as gpu,
    ):
        assert gpu.backend.startswith(backend)
        for count, conf in [(1, CONF), (3, CONF), (2, 0.55), (3, 0.35)]:
            for found, expected in zip(
                gpu(images[:count], conf=conf), cpu(images[:count], conf=conf), strict=True
            ):
                if precision == "fp32":
                    assert share_matched(found, expected, 0.99) >= 0.98
                else:
                    assert share_matched(found, expected) >= 0.85


def test_auto_picks_the_gpu_and_an_absent_gpu_is_an_error(checkpoint):
    with Detector(checkpoint) as detector:
        assert detector.device == "cuda:0"
    with pytest.raises(DeviceError, match="cuda:99"):
        Detector(checkpoint, device="cuda:99")


class InterfaceOnly:
    """As PyCUDA's arrays are: `__cuda_array_interface__`, no DLPack and no stream."""

    def __init__(self, tensor):
        self.tensor = tensor
        self.__cuda_array_interface__ = tensor.__cuda_array_interface__ | {
            "version": 3,
            "stream": None,
        }


def slowly_filled(frame):
    """A tensor whose pixels arrive only after long work on the current stream."""
    source = torch.from_numpy(frame).cuda()
    target = torch.zeros_like(source)
    torch.cuda._sleep(200_000_000)
    return target.copy_(source)


@pytest.mark.parametrize("producer", ["torch", "torch_side_stream", "cupy", "interface_only"])
def test_a_gpu_array_is_read_only_after_its_producer_has_written_it(detector, producer):
    expected = detector(FRAME, conf=CONF)

    with torch.cuda.stream(torch.cuda.Stream() if producer == "torch_side_stream" else None):
        image = slowly_filled(FRAME)
        if producer == "cupy":
            image = pytest.importorskip("cupy").asarray(image)
        found = detector(InterfaceOnly(image) if producer == "interface_only" else image, conf=CONF)

    assert len(expected) > 0
    assert_same_boxes(found, expected, 0, 0)


def test_results_repeat_while_other_threads_load_detectors_and_churn_memory(checkpoint, detector):
    expected, stop = detector(FRAME, conf=CONF), threading.Event()

    def churn():
        while not stop.is_set():
            junk = [torch.full((size,), float("nan"), device="cuda") for size in (99, 9999, 999999)]
            junk.append(
                torch.ones(2048, 2048, device="cuda") @ torch.ones(2048, 2048, device="cuda")
            )
            torch.cuda.current_stream().synchronize()

    def load_and_run(_):
        with Detector(checkpoint, device="cuda") as other:
            return other([FRAME] * 2, conf=CONF)[1]

    torch.cuda.empty_cache()
    with ThreadPoolExecutor(4) as pool:
        busy, others = pool.submit(churn), pool.map(load_and_run, range(4))
        try:
            for _ in range(300):
                assert_same_boxes(detector(FRAME, conf=CONF), expected, 0, 0)
            assert all(share_matched(found, expected, 0.99) >= 0.98 for found in others)
        finally:
            stop.set()
        busy.result()


def test_gpu_memory_is_flat_over_10000_frames_and_repeated_loads(checkpoint, detector):
    def used():
        free, total = torch.cuda.mem_get_info()
        return total - free

    def work(frames, loads):
        for index in range(frames):
            detector(np.ascontiguousarray(FRAME[: 100 + index % 50, :200]))
        for _ in range(loads):
            with Detector(checkpoint, device="cuda") as other:
                other(FRAME)

    work(100, 2)
    before = used()
    work(10_000, 12)

    assert used() - before <= 4 << 20
