"""Resume, signals, failures, other runs and several processes."""

import os
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest

from tests.train.shapes import write_shapes
from yoloship.errors import DataError, ModelError, YoloshipError
from yoloship.model.checkpoint import load_checkpoint, load_training_state
from yoloship.train import folder, train
from yoloship.train.loss import DetectionLoss
from yoloship.train.trainer import Trainer


@pytest.fixture
def at_step(monkeypatch):
    """Call an action just before a step."""
    learn = Trainer.learn

    def arrange(step, action):
        def watched(trainer, batch):
            if trainer.step == step:
                monkeypatch.setattr(Trainer, "learn", learn)
                action(trainer)
            return learn(trainer, batch)

        monkeypatch.setattr(Trainer, "learn", watched)

    return arrange


def interrupt(_):
    signal.raise_signal(signal.SIGINT)


def crash(_):
    raise MemoryError


def outcome(result):
    tensors = load_training_state(result.last).tensors
    rows = [(row.lr, row.box_loss, row.class_loss, row.ap) for row in result.history]
    models = [load_checkpoint(path).sha256() for path in (result.best, result.last)]
    return models, rows, {key: value.tobytes() for key, value in tensors.items()}


@pytest.mark.parametrize(
    "options",
    [
        {"model": "yolov7-tiny", "set": {"validate_every": 2, "multi_scale": 0.3}},
        {"recipe": "coco-tiny", "set": {"nominal_batch": 8}},
        {"set": {"optimizer": "adamw", "precision": "fp16", "validate_every": 1}},
    ],
    ids=["muon", "sgd-accumulating", "adamw-scaled"],
)
def test_a_run_stopped_twice_and_resumed_equals_one_run_bit_for_bit(
    run, darknet_cfg, at_step, tmp_path, options
):
    options = {"model": darknet_cfg(), "epochs": 4} | options
    whole = run("whole", **options)
    at_step(3, interrupt)  # mid-epoch
    with pytest.raises(KeyboardInterrupt):
        run("parts", **options)
    assert folder.load_run(tmp_path / "parts")[1].counters.step in (4, 5)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    at_step(7, crash)  # with no chance to save
    with pytest.raises(MemoryError):
        run("parts", resume=True, **options)
    assert outcome(train(None, None, tmp_path / "parts", resume=True, device="cpu")) == outcome(
        whole
    )


def test_sigterm_saves_too_and_the_command_exits_as_interrupted(
    cli, shapes, darknet_cfg, at_step, tmp_path
):
    at_step(0, lambda _: signal.raise_signal(signal.SIGTERM))
    code, _, said = cli(
        "train", "--model", darknet_cfg(), "--data", shapes, "--out", tmp_path / "run"
    )
    assert code == 130
    assert "--resume" in said
    assert folder.load_run(tmp_path / "run")[1].counters.step == 1


def test_a_run_can_grow_and_its_data_can_move_but_nothing_else_may_change(
    run, darknet_cfg, tmp_path
):
    cfg, data = darknet_cfg(), write_shapes(tmp_path / "data")
    first = run(model=cfg, data=data)
    assert run(model=cfg, data=data, resume=True).metrics.ap == first.metrics.ap
    data = data.rename(tmp_path / "moved")
    assert len(run(model=cfg, data=data, resume=True, epochs=3).history) == 3
    for change in (
        {"batch": 8},
        {"size": 96},
        {"seed": 1},
        {"set": {"lr": 1}},
        {"recipe": "custom"},
        {"model": "yolov7x", "width": None},
    ):
        with pytest.raises(YoloshipError, match="cannot resume"):
            run(**{"model": cfg, "data": data, "resume": True, "epochs": 4} | change)
    with pytest.raises(DataError, match="not those that the run began with"):
        run(model=cfg, data=write_shapes(tmp_path / "other", seed=1), resume=True)


def test_an_earlier_or_a_running_run_is_never_overwritten(run, darknet_cfg, tmp_path):
    result = run(model=darknet_cfg())
    before = result.best.read_bytes(), result.last.read_bytes()
    with pytest.raises(YoloshipError, match="holds an earlier run"):
        run(model=darknet_cfg(), seed=1)
    with folder.claimed(tmp_path / "run"), pytest.raises(YoloshipError, match="another run"):
        run(model=darknet_cfg(), resume=True, epochs=3)
    assert (result.best.read_bytes(), result.last.read_bytes()) == before


def test_a_failed_write_leaves_the_last_checkpoint_whole(run, darknet_cfg, monkeypatch):
    last = run(model=darknet_cfg()).last
    before = last.read_bytes()

    def full_disk(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        run(model=darknet_cfg(), resume=True, epochs=3)
    assert last.read_bytes() == before
    assert not list(last.parent.glob("*partial*"))


def test_a_checkpoint_without_training_state_cannot_resume(run, darknet_cfg):
    result = run(model=darknet_cfg(), epochs=1)
    result.best.replace(result.last)
    with pytest.raises(ModelError, match="no training state"):
        run(model=darknet_cfg(), resume=True)


def test_a_persistent_nan_stops_the_run_and_spares_the_checkpoints(
    run, darknet_cfg, at_step, monkeypatch, tmp_path
):
    saved, loss = {}, DetectionLoss.__call__

    def poison(_):
        saved.update({path: path.read_bytes() for path in (tmp_path / "run").glob("*.safetensors")})
        monkeypatch.setattr(DetectionLoss, "__call__", lambda *given: loss(*given) * np.nan)

    at_step(3, poison)
    with pytest.raises(YoloshipError, match="NaN or infinite for 10 steps"):
        run(model=darknet_cfg(), epochs=10, set={"validate_every": 1})
    assert len(saved) == 2
    assert {path: path.read_bytes() for path in saved} == saved


def test_one_bad_step_is_skipped_and_leaves_no_nan_behind(run, darknet_cfg, at_step):
    def poison_once(trainer):
        def poison(*given):
            hook.remove()
            return given[-1] * np.nan

        hook = trainer.network.layers[0].register_forward_hook(poison)

    at_step(1, poison_once)
    result = run(model=darknet_cfg())
    assert folder.load_run(result.last.parent)[1].counters.updates == 5
    assert all(
        np.isfinite(value).all() for value in load_training_state(result.last).tensors.values()
    )
    assert all(np.isfinite(row.box_loss) for row in result.history)


def test_gradients_left_at_the_end_of_an_epoch_are_applied(run, darknet_cfg):
    settings = {"nominal_batch": 8, "warmup_steps": 0, "warmup_epochs": 0}
    result = run(model=darknet_cfg(), set=settings)  # three batches an epoch, two to an update
    assert folder.load_run(result.last.parent)[1].counters.updates == 4


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_processes_under_torchrun_train_as_one_does(run, shapes, darknet_cfg, tmp_path):
    cfg = darknet_cfg(batch_norm=0)  # whose statistics are each process's own
    settings = {"optimizer": "sgd", "nominal_batch": 8, "precision": "fp32"}
    one = run("one", cfg, set=settings)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", "-m", "yoloship", "train"]
    command += [f"--model={cfg}", f"--data={shapes}", f"--out={tmp_path / 'two'}", "--device=cpu"]
    command += ["--batch=4", "--epochs=2", *(f"--set={k}={v}" for k, v in settings.items())]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Epoch 2/2") == 1

    two, record, _ = folder.load_run(tmp_path / "two")
    for key, value in load_checkpoint(one.last).weights.items():
        np.testing.assert_allclose(two.weights[key], value, atol=1e-5, err_msg=key)
    assert record.history[-1].box_loss == pytest.approx(one.history[-1].box_loss, 1e-4)


def test_a_run_killed_while_it_writes_resumes_from_its_last_checkpoint(run, darknet_cfg):
    last = run(model=darknet_cfg()).last
    before = last.read_bytes()
    # Past this limit the kernel kills the writer.
    code = f"""
import resource, signal
from yoloship.train import train
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, ({len(before) // 2},) * 2)
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
train(None, None, {str(last.parent)!r}, resume=True, epochs=3, device="cpu")
"""

    killed = subprocess.run([sys.executable, "-B", "-c", code], capture_output=True)

    assert killed.returncode == -signal.SIGXFSZ, killed.stderr
    assert last.read_bytes() == before
    assert list(last.parent.glob(".*partial*"))
    assert len(run(model=darknet_cfg(), resume=True, epochs=3).history) == 3
    assert not list(last.parent.glob(".*partial*"))
