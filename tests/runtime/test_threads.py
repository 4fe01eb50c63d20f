"""Threads stay within what the process may use, and streams change no result."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import loky
import pytest

from tests.runtime import toy
from tests.runtime.toy import picture, write_checkpoint, write_onnx
from tests.support import assert_same_boxes, small_model
from yoloship import Detector, stream
from yoloship.runtime.backends.onnx_network import OnnxNetwork
from yoloship.threads import in_order, usable_cores

BACKENDS = ["onnxruntime", "openvino", "pytorch"]
several_cores = pytest.mark.skipif(usable_cores() < 2, reason="needs two cores")
on_linux = pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="reads /proc")


def write_for(backend, folder):
    return (write_checkpoint if backend == "pytorch" else write_onnx)(folder, small_model("320"))


@on_linux
@several_cores
@pytest.mark.parametrize("backend", BACKENDS)
def test_no_thread_leaves_the_processs_affinity(tmp_path, backend):
    code = """
import os
os.sched_setaffinity(0, allowed := {min(os.sched_getaffinity(0))})
import numpy as np
from yoloship import Detector
detector = Detector(sys.argv[1], backend=sys.argv[2], threads=int(sys.argv[3]) or None)
detector(np.zeros((99, 99, 3), np.uint8))
print(all(os.sched_getaffinity(int(task)) == allowed for task in os.listdir("/proc/self/task")))
print(detector.streams)
"""
    path = write_for(backend, tmp_path)

    results = [toy.run_python(code, path, backend, threads) for threads in (0, 8)]

    assert [result.stdout.split() for result in results] == [["True", "1"]] * 2, results[0].stderr


@pytest.mark.parametrize("backend", BACKENDS[:2])
def test_a_cpu_quota_limits_the_threads(tmp_path, monkeypatch, backend):
    monkeypatch.setattr(loky, "cpu_count", lambda: 1)

    for threads in (None, 4):
        detector = Detector(write_onnx(tmp_path), backend=backend, threads=threads)
        assert detector._runner._network.threads == 1


@on_linux
@several_cores
@pytest.mark.parametrize("backend", BACKENDS[:2])
def test_threads_sleep_between_frames_and_one_thread_is_one(tmp_path, backend):
    code = """
import time, numpy as np
from yoloship import Detector
frame = np.zeros((1080, 1920, 3), np.uint8)
with Detector(sys.argv[1], backend=sys.argv[2]) as detector:
    idle = []
    for _ in range(9):
        detector(frame)
        start = time.process_time()
        time.sleep(0.1)
        idle.append(time.process_time() - start)
with Detector(sys.argv[1], backend=sys.argv[2], threads=1) as detector:
    start, busy = time.perf_counter(), time.process_time()
    for _ in range(50):
        detector(frame)
    print(min(idle) / 0.1, (time.process_time() - busy) / (time.perf_counter() - start))
"""
    result = toy.run_python(code, write_for(backend, tmp_path), backend)

    cores_when_idle, cores_with_one_thread = map(float, result.stdout.split())
    assert cores_when_idle < 0.1
    assert cores_with_one_thread < 1.1


@several_cores
@pytest.mark.parametrize("backend", BACKENDS[:2])
def test_crowded_calls_run_side_by_side_and_give_the_serial_results(tmp_path, monkeypatch, backend):
    detector = Detector(write_onnx(tmp_path), backend=backend, threads=2)
    images = [picture(index, 60 + index) for index in range(7)]
    expected, whole, met = detector(images), detector._runner._network, threading.Event()
    inside, survivors = set(), OnnxNetwork.survivors

    def watched(network, *arguments):
        inside.add(network)
        if len(inside) == 2 and whole not in inside:
            met.set()
        met.wait(0.005)
        try:
            return survivors(network, *arguments)
        finally:
            inside.remove(network)

    monkeypatch.setattr(OnnxNetwork, "survivors", watched)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(detector, images * 20))

    assert met.is_set()
    for ours, wanted in zip(found, expected * 20, strict=True):
        assert_same_boxes(ours, wanted, 0, 0)


@several_cores
def test_a_folder_runs_on_streams_and_keeps_its_order(tmp_path, monkeypatch):
    paths = [toy.write_picture(tmp_path / f"in/{n:02}.png", picture(0, 30 + n)) for n in range(20)]
    detector, together = Detector(write_onnx(tmp_path), threads=2), threading.Barrier(2, timeout=30)
    detect = detector.detect
    monkeypatch.setattr(detector, "detect", lambda *given: (together.wait(), detect(*given))[1])

    results = list(stream(detector, tmp_path / "in"))

    assert [result.source for result in results] == list(map(str, paths))
    assert [result.found.width for result in results] == list(range(30, 50))


def test_ordered_work_reads_only_so_far_ahead():
    items = iter(range(100))

    squares = in_order(lambda item: item**2, items, threads=3, ahead=4)

    assert [next(squares) for _ in range(3)] == [0, 1, 4]
    assert next(items) == 6


def test_a_long_list_works_on_a_thread_that_outlives_the_main_one(tmp_path):
    code = """
import threading, numpy as np
from yoloship import Detector
detector = Detector(sys.argv[1])
def later():
    threading.main_thread().join()
    print(len(detector([np.zeros((9, 9, 3), np.uint8)] * 20)))
threading.Thread(target=later).start()
"""
    assert toy.run_python(code, write_onnx(tmp_path)).stdout == "20\n"
