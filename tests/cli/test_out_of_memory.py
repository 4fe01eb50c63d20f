"""No memory is used up here: a request for exabytes is refused before a page is touched."""

import errno

import cv2
import numpy as np
import pytest
import torch

from tests.runtime import toy
from tests.runtime.toy import assert_one_line_error
from tests.train.shapes import write_shapes
from yoloship.runtime.detector import Detector
from yoloship.train.trainer import Trainer


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


HOST, GPU = "This machine is out of memory", "The GPU is out of memory"
FAILURES = {
    "python": (raising(MemoryError()), HOST),
    "numpy": (lambda *_, **__: np.empty(1 << 60, np.uint8), f"{HOST} (1.00 EiB more"),
    "torch": (lambda *_, **__: torch.empty(1 << 60, dtype=torch.uint8), f"{HOST} ({1 << 60} bytes"),
    "opencv": (lambda *_, **__: cv2.resize(np.zeros((1, 1), np.uint8), (1 << 30,) * 2), HOST),
    "system": (raising(OSError(errno.ENOMEM, "Cannot allocate memory")), HOST),
    "torch cuda": (raising(torch.OutOfMemoryError("CUDA out of memory.")), "is out of memory"),
    "cuda": (raising(RuntimeError("CUDA error: out of memory\nFor debugging consider")), GPU),
    "cublas": (raising(RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling")), GPU),
    "killed worker": (
        raising(RuntimeError("DataLoader worker (pid 7) is killed by signal: Killed. ")),
        "This machine is probably out of memory",
    ),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return toy.write_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_shapes(tmp_path_factory.mktemp("data"), names=toy.NAMES[:2])


@pytest.mark.parametrize(("fail", "words"), FAILURES.values(), ids=FAILURES)
def test_training_says_what_to_lower(cli, model, data, tmp_path, monkeypatch, fail, words):
    monkeypatch.setattr(Trainer, "learn", fail)

    result = cli("train", "--model", model, "--data", data, "--out", tmp_path, "--workers", 0)

    assert_one_line_error(result, words, "Lower --batch")


@pytest.mark.parametrize(("fail", "words"), FAILURES.values(), ids=FAILURES)
def test_eval_says_what_to_lower(cli, model, data, monkeypatch, fail, words):
    monkeypatch.setattr(Detector, "detect", fail)

    assert_one_line_error(cli("eval", model, "--data", data), words, "Lower --size")


def test_parity_exits_as_unchecked_and_not_as_failed(cli, model, monkeypatch):
    monkeypatch.setattr(torch.nn.Conv2d, "forward", raising(MemoryError()))

    assert_one_line_error(cli("parity", model), HOST, status=2)


def test_any_other_error_keeps_its_traceback(cli, model, data, monkeypatch):
    monkeypatch.setattr(Detector, "detect", raising(RuntimeError("an illegal memory access")))

    with pytest.raises(RuntimeError, match="illegal memory access"):
        cli("eval", model, "--data", data)
