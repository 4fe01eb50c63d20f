"""`Detector` on the CPU, with each kind of file."""

import gc
import logging
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from tests.runtime import toy
from tests.runtime.toy import picture, toy_model, write_checkpoint, write_onnx
from tests.support import assert_same_boxes, slow_decode, slow_nms
from yoloship import Detector
from yoloship.errors import DeviceError, ImageError, MissingExtraError, ModelError, YoloshipError
from yoloship.model.network import Network
from yoloship.runtime import devices
from yoloship.runtime.detections import Settings

WRITERS = {
    "checkpoint": write_checkpoint,
    "onnx": write_onnx,
    "decoded": lambda folder, model=None: write_onnx(folder, model, "decoded"),
    "batch_of_3": lambda folder, model=None: write_onnx(folder, model, batch="3"),
    "batch_range": lambda folder, model=None: write_onnx(folder, model, batch="2:2:4"),
}
H100 = devices.Gpu(0, "H100", (9, 0))


@pytest.fixture(params=WRITERS)
def write(request, tmp_path):
    return lambda model=None: WRITERS[request.param](tmp_path, model)


@pytest.fixture
def detector(tmp_path):
    with Detector(write_onnx(tmp_path)) as opened:
        yield opened


@pytest.mark.parametrize(("width", "height"), [(64, 32), (32, 64)], ids=["wide", "tall"])
def test_boxes_equal_those_of_the_whole_chain_written_out(write, width, height):
    model = toy_model(f"{width}x{height}")
    small = picture(0, 32, 32)
    left, top = (width - 32) // 2, (height - 32) // 2
    canvas = np.pad(small[..., ::-1], [(top, top), (left, left), (0, 0)], constant_values=114)
    with torch.no_grad():
        maps = Network(model)(torch.tensor(canvas).permute(2, 0, 1)[None] / 255)
    candidates = [
        ([x - w / 2, y - h / 2, x + w / 2, y + h / 2], score, np.argmax(classes))
        for x, y, w, h, objectness, *classes in slow_decode([m[0] for m in maps], model.manifest)
        if (score := objectness * max(classes)) > 0.25
    ]
    boxes, scores, classes = zip(*slow_nms(candidates, Settings()), strict=True)

    with Detector(write(model)) as detector:
        found = detector(small.repeat(3, 0).repeat(3, 1))

    assert (found.width, found.height, found.class_id.tolist()) == (96, 96, list(classes))
    np.testing.assert_allclose(found.score, scores, atol=1e-5)
    expected = (np.array(boxes) - (left, top, left, top)) * 3
    np.testing.assert_allclose(found.xyxy, expected.clip(0, 96), atol=1e-3)


def test_a_result_depends_on_neither_its_batch_nor_later_calls(write):
    images = [picture(variant, 60 + 9 * variant, 70 - 3 * variant) for variant in range(11)]
    with Detector(write()) as detector:
        together = detector(images)
        backwards = detector(tuple(images[::-1]))[::-1]
        alone = [detector(image) for image in images]
        assert detector([]) == []

    assert len({found.score.tobytes() for found in alone}) == len(images)
    for found, expected in zip(together + backwards, alone * 2, strict=True):
        assert_same_boxes(found, expected)


def test_a_one_class_model_scores_by_objectness_in_every_form(write):
    model = toy_model(names=("cell",), score_rule="objectness")
    for head in ("head0", "head1"):  # a class output of -9 would leave no score over 0.001
        model = toy.with_weight(
            model, f"{head}.bias", lambda bias: bias - 9 * (np.arange(12) % 6 == 5)
        )

    with Detector(write(model)) as detector:
        assert detector(picture()).score[0] > 0.6


def test_100_runs_give_identical_output(detector):
    flat = np.full((32, 64, 3), 200, np.uint8)  # every cell of an anchor ties

    results = [detector(flat, conf=0.05) for _ in range(100)]

    assert len(set(results[0].score.tolist())) < len(results[0])
    assert len({found.xyxy.tobytes() + found.score.tobytes() for found in results}) == 1


def test_eight_threads_get_the_serial_results(write):
    jobs = [(picture(index % 5), 0.2 + index % 3 / 10) for index in range(48)]
    with Detector(write()) as detector, ThreadPoolExecutor(8) as pool:
        threaded = list(pool.map(lambda job: detector(job[0], conf=job[1]), jobs))
        for found, (image, conf) in zip(threaded, jobs, strict=True):
            assert_same_boxes(found, detector(image, conf=conf), 0, 0)


def test_a_photo_gives_the_same_boxes_through_every_entry(detector, tmp_path):
    upright, path, exif = picture(), tmp_path / "写真 é.png", Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(upright)[..., ::-1].copy()).save(path, exif=exif)
    expected = detector(upright)

    with Image.open(path) as opened:
        for found in detector([path, str(path), path.read_bytes(), opened]):
            assert (found.width, found.height) == (96, 64)
            assert_same_boxes(found, expected, 0, 0)
    assert detector(upright[..., ::-1]).score.tolist() != expected.score.tolist()


def test_class_filters_thresholds_and_caps_reach_the_result(detector):
    every = detector(picture(), conf=0.1, multi_label=True)
    strict = (every.class_id != 1) | (every.score > 0.4)

    def with_settings(**settings):
        return detector(picture(), conf=0.1, multi_label=True, **settings)

    assert 0 < (~strict).sum() < (every.class_id == 1).sum()
    assert_same_boxes(with_settings(classes="dog"), every[every.class_id == 1], 0, 0)
    assert_same_boxes(with_settings(class_conf={"dog": 0.4}), every[strict], 0, 0)
    assert len(with_settings(agnostic=True)) < len(every)
    assert with_settings(max_detections=2).capped


def test_nothing_found_is_an_ordinary_result(detector):
    found = detector(picture(), conf=1)

    assert (found.xyxy.shape, found.to_dict()["detections"], found.capped) == ((0, 4), [], False)
    assert (found.xyxy.dtype, found.score.dtype, found.class_id.dtype) == ("f4", "f4", "i4")


def test_raw_maps_run_at_other_sizes_as_the_checkpoint_does(tmp_path):
    files = write_onnx(tmp_path), write_checkpoint(tmp_path)
    for size in (96, "48x112"):
        with Detector(files[0], size=size) as exported, Detector(files[1], size=size) as source:
            assert_same_boxes(exported(picture()), source(picture()))


def test_a_bad_image_leaves_the_detector_usable_and_closing_does_not(detector):
    with pytest.raises(ImageError):
        detector([picture(), b"junk"])
    assert len(detector(picture())) > 0

    detector.close()
    detector.close()

    with pytest.raises(YoloshipError, match="closed"):
        detector(picture())


def test_memory_is_flat_over_10000_frames(detector):
    def blocks_after(frames):
        for index in range(frames):
            detector(frame, conf=0.999 + index / 1e8)
        gc.collect()
        return sys.getallocatedblocks()

    frame = picture()
    before = blocks_after(100)

    assert blocks_after(10_000) - before < 500


def test_closing_frees_the_network_at_once(write):
    detector = Detector(write())
    network = weakref.ref(detector._runner._network)

    detector.close()

    assert network() is None


def test_auto_says_what_it_chose(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "yoloship"), Detector(write_onnx(tmp_path)) as detector:
        assert detector.device == "cpu"

    assert f"{detector.backend} on CPU, fp32, size 64x32" in caplog.text


@pytest.mark.parametrize("device", ["cuda", "CUDA:3", torch.device("cuda:0"), "gpu", 0], ids=repr)
def test_a_device_that_cannot_be_used_is_an_error(write, device):
    with pytest.raises(DeviceError, match=f"Device '{device}'"):
        Detector(write(), device=device)


def test_a_backend_that_cannot_use_the_gpu_fails_when_asked_to(write, monkeypatch):
    monkeypatch.setattr(devices, "gpus", lambda: (H100,))

    with pytest.raises(DeviceError, match=r"onnxruntime-gpu|This PyTorch"):
        Detector(write(), device="cuda")
    with Detector(write()) as detector:
        assert detector.device == "cpu"


def test_a_precision_that_cannot_be_used_is_an_error(write):
    with pytest.raises(YoloshipError, match="fp16"):
        Detector(write(), precision="fp16")


@pytest.mark.parametrize(("driver", "extra"), [((12, 6), "cuda12"), ((13, 0), "cuda")])
def test_asking_for_a_gpu_without_the_extra_names_the_one_for_the_driver(
    monkeypatch, driver, extra
):
    monkeypatch.setattr(devices, "has_cuda_extra", lambda: False)
    monkeypatch.setattr(devices, "driver_version", lambda: driver)

    with pytest.raises(MissingExtraError, match=rf"pip install .*\[{extra}\]"):
        devices.choose_gpu("cuda")


@pytest.mark.parametrize("absent", ["numba_cuda", "cuda", "cuda.bindings", "cuda.core"])
def test_parts_of_the_cuda_extra_that_other_packages_brought_are_not_the_extra(monkeypatch, absent):
    assert devices.has_cuda_extra()
    monkeypatch.setitem(sys.modules, absent, None)

    assert not devices.has_cuda_extra()


def test_an_option_that_would_be_ignored_is_refused(write):
    with pytest.raises(ModelError, match="--manifest"):
        Detector(write(), manifest="other.onnx")
