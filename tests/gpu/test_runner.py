"""The whole GPU runner behind `Detector`, against the CPU runner."""

import gc
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

from tests.support import assert_same_boxes, small_model
from yoloship import Detector
from yoloship.artefact.manifest import BatchRange, Canvas
from yoloship.errors import ImageError, ModelError
from yoloship.model.backends.pytorch import TorchNetwork
from yoloship.model.passes.fuse import fuse
from yoloship.runtime.cpu import CpuRunner
from yoloship.runtime.detections import Settings
from yoloship.runtime.gpu import runner as gpu_runner
from yoloship.runtime.letterbox import as_floats
from yoloship.runtime.probe import relative_error, structured_picture

CONF = 0.45
double_only = pytest.mark.parametrize("rig", ["double"], indirect=True)


@pytest.fixture(scope="module")
def model():
    return fuse(small_model("64x32")).with_manifest(batch=BatchRange(1, 2, 3))


@pytest.fixture
def open_detector(rig, model, monkeypatch):
    opened = []

    def open_one(graphs=True, batch=None, load=rig.model_network):
        chosen = model.with_manifest(batch=batch) if batch else model
        runner = gpu_runner.GpuRunner(rig.cuda, lambda _: load(chosen), graphs=graphs)
        monkeypatch.setattr("yoloship.runtime.detector.open_runner", lambda *_: runner)
        opened.append(Detector("model"))
        return opened[-1]

    yield open_one
    for detector in opened:
        detector.close()


def picture(variant, width=64, height=32):
    """At the canvas's size, both letterboxes copy it exactly."""
    return structured_picture(Canvas(width, height), variant)


def on_cpu(model, image, **thresholds):
    return CpuRunner(TorchNetwork(model)).detect([image], Settings(**thresholds))[0]


def assert_matches_cpu(found, model, image, **thresholds):
    assert_same_boxes(found, on_cpu(model, image, **thresholds), pixels=0.02, score=1e-4)


@pytest.mark.parametrize("graphs", [True, False], ids=["graph", "no_graph"])
def test_replays_follow_new_images_and_thresholds(open_detector, model, graphs):
    detector = open_detector(graphs)
    counts = set()
    for variant, conf, iou in [(0, CONF, 0.45), (1, 0.55, 0.1), (2, 1, 0.45), (0, CONF, 0.9)]:
        found = detector(picture(variant), conf=conf, iou=iou)
        assert_matches_cpu(found, model, picture(variant), conf=conf, iou=iou)
        counts.add(len(found))
    assert len(counts) > 2


@pytest.mark.parametrize("batch", [BatchRange(1, 2, 3), BatchRange(2, 2, 2)], ids=str)
def test_a_result_does_not_depend_on_its_batch_or_on_later_calls(open_detector, model, batch):
    detector = open_detector(batch=batch)
    images = [picture(variant) for variant in range(4)]

    together = detector(images, conf=CONF)
    alone = detector(images[1], conf=CONF)

    for found, image in [*zip(together, images, strict=True), (alone, images[1])]:
        assert len(found) > 0
        assert_matches_cpu(found, model, image, conf=CONF)


def test_images_of_changing_sizes_get_boxes_in_their_own_pixels(open_detector, model):
    detector = open_detector()
    for width, height in [(32, 32), (192, 96), (64, 20), (320, 160)]:
        image = picture(1, width, height)
        found = detector(image, conf=CONF)
        assert (found.width, found.height) == (width, height)
        assert_matches_cpu(found, model, image, conf=CONF)


def test_a_gpu_array_gives_the_host_arrays_boxes(rig, open_detector):
    detector, image = open_detector(), picture(3, 100, 70)

    on_device, on_host = detector(rig.on_gpu(image), conf=CONF), detector(image, conf=CONF)

    assert len(on_host) > 0
    assert_same_boxes(on_device, on_host, 0, 0)


def test_eight_threads_get_the_serial_results(rig, open_detector):
    detector = open_detector()
    variants = [index % 3 for index in range(400 if rig.real else 8)]

    with ThreadPoolExecutor(8) as pool:
        threaded = list(pool.map(lambda variant: detector(picture(variant), conf=CONF), variants))

    serial = [detector(picture(variant), conf=CONF) for variant in range(3)]
    for found, variant in zip(threaded, variants, strict=True):
        assert_same_boxes(found, serial[variant], 0, 0)


def test_a_bad_image_leaves_the_detector_usable(rig, open_detector, model):
    detector = open_detector()

    with pytest.raises(ImageError):
        detector([rig.on_gpu(picture(0)), rig.on_gpu(np.zeros((4, 4, 3), np.float32))])

    assert_matches_cpu(detector(picture(1), conf=CONF), model, picture(1), conf=CONF)


def test_raw_maps_match_and_a_batch_out_of_range_names_the_range(rig, model):
    runner = gpu_runner.GpuRunner(rig.cuda, lambda _: rig.model_network(model))
    batch = np.random.default_rng(0).integers(256, size=(4, 32, 64, 3), dtype=np.uint8)

    found, expected = runner.run_network(batch[:2]), TorchNetwork(model).run(as_floats(batch[:2]))

    assert max(map(relative_error, found, expected)) < 1e-3
    with pytest.raises(ModelError, match="1:2:3"):
        runner.run_network(batch)
    runner.close()


def test_every_stage_is_timed(open_detector, model):
    detector = open_detector()

    seconds = detector.time_stages([picture(0)], Settings(CONF))

    assert list(seconds) == ["letterbox", "network", "decode", "nms"]
    assert_matches_cpu(detector(picture(1), conf=CONF), model, picture(1), conf=CONF)


@double_only
def test_thresholds_and_image_sizes_reuse_one_graph(rig, open_detector):
    detector = open_detector()

    for conf, width in [(0.9, 64), (0.8, 30), (0.7, 200)]:
        detector(picture(0, width), conf=conf)

    assert (rig.cuda.captures, rig.cuda.replays) == (1, 3)


@double_only
def test_a_network_that_cannot_be_captured_runs_on_the_stream(rig, open_detector, model):
    def uncapturable(chosen):
        network = rig.model_network(chosen)
        network.capturable = False
        return network

    found = open_detector(load=uncapturable)(picture(0), conf=CONF)

    assert rig.cuda.captures == 0
    assert_matches_cpu(found, model, picture(0), conf=CONF)


@double_only
def test_only_the_rows_that_the_resize_reads_go_up(rig, open_detector):
    detector, frame = open_detector(), picture(0, 640, 320)
    detector(frame, conf=1)
    before = rig.cuda.uploaded_bytes

    detector(frame, conf=1)

    assert rig.cuda.uploaded_bytes - before == frame.nbytes // 5


@double_only
def test_plans_are_bounded_and_closing_frees_everything(rig, open_detector, monkeypatch):
    monkeypatch.setattr(gpu_runner, "MAX_PLANS", 2)
    detector = open_detector()

    for cap in (1, 2, 300):
        detector(picture(0), conf=1, max_detections=cap)
    assert len(rig.cuda.graphs) == 1
    for cap in (600, 1200, 2400):
        detector(picture(0), conf=1, max_detections=cap)
    assert len(rig.cuda.graphs) == 2
    detector.close()

    assert rig.cuda.closed
    assert rig.cuda.memory == rig.cuda.pinned == rig.cuda.graphs == {}


@double_only
def test_a_runner_dropped_without_closing_frees_everything(rig, model):
    runner = gpu_runner.GpuRunner(rig.cuda, lambda _: rig.model_network(model))
    runner.detect([picture(0)], Settings(1))

    del runner
    gc.collect()

    assert rig.cuda.closed
    assert not rig.cuda.memory


@double_only
def test_no_network_loads_and_no_garbage_is_freed_during_a_capture(rig, open_detector, model):
    detector, other, capture, seen = open_detector(), type(rig)(), rig.cuda.capture, []

    def capture_while_another_loads(enqueue):
        loading = pool.submit(
            gpu_runner.GpuRunner, other.cuda, lambda _: other.model_network(model)
        )
        seen.append((loading, wait([loading], timeout=0.5).done, gc.isenabled()))
        return capture(enqueue)

    rig.cuda.capture = capture_while_another_loads
    with ThreadPoolExecutor(1) as pool:
        detector(picture(0), conf=1)

    ((loading, done, collecting),) = seen
    loading.result().close()
    assert not done
    assert not collecting
    assert gc.isenabled()
