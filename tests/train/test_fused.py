"""A fused model borrows batch norm while it trains, and comes back with its own layers."""

import signal
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.model import samples
from tests.support import small_model
from tests.train.test_survival import outcome
from yoloship.model import ops
from yoloship.model.backends.pytorch import TorchNetwork
from yoloship.model.checkpoint import load_checkpoint, load_training_state, save_checkpoint
from yoloship.model.importers.darknet_writer import write_darknet
from yoloship.model.load import load_model
from yoloship.model.passes.fuse import fold_batch_norm, fuse
from yoloship.model.passes.unfuse import bare_convolutions, restore_batch_norm
from yoloship.runtime.letterbox import as_floats
from yoloship.runtime.probe import probe_input
from yoloship.train import trainer
from yoloship.train.batches import network_input
from yoloship.train.trainer import Trainer

UNFUSED = small_model("64x64")
FUSED = fuse(UNFUSED)


@pytest.fixture
def fused(tmp_path):
    save_checkpoint(FUSED, path := tmp_path / "fused.safetensors")
    return path


def peak(path):
    model = load_checkpoint(path)
    trace = TorchNetwork(model).trace(as_floats(probe_input(model.manifest)))
    return max(np.abs(value).max() for _, value in trace)


def stop_at(step, monkeypatch, learn=Trainer.learn):
    def watched(self, batch):
        if self.step == step:
            monkeypatch.setattr(Trainer, "learn", learn)
            signal.raise_signal(signal.SIGINT)
        return learn(self, batch)

    monkeypatch.setattr(Trainer, "learn", watched)


def test_restoring_and_folding_change_no_output_even_with_a_dead_kernel():
    kernels = FUSED.weights["model.1.bn.weight"].copy()
    kernels[0] = 0
    model = replace(FUSED, weights=FUSED.weights | {"model.1.bn.weight": kernels})
    bare = bare_convolutions(model)

    restored = restore_batch_norm(model, bare)

    norms = [node.name for node in UNFUSED.graph.nodes if isinstance(node.op, ops.BatchNorm)]
    assert (bare, bare_convolutions(UNFUSED), bare_convolutions(restored)) == (norms, [], [])
    assert fold_batch_norm(restored, bare).graph == model.graph
    for found, expected in zip(samples.run(restored), samples.run(model), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-3)


def test_the_first_step_sees_the_fused_models_own_outputs(run, fused, monkeypatch):
    def checked(self, batch, learn=Trainer.learn):
        if self.step:
            return learn(self, batch)
        expected = self.average.network.eval()(network_input(batch.images, torch.device("cpu")))
        self.average.network.train()
        with self.network.register_forward_hook(lambda _, __, maps: found.extend(maps)):
            terms = learn(self, batch)
        errors.extend((a - b).abs().max().item() for a, b in zip(found, expected, strict=True))
        return terms

    found, errors = [], []
    monkeypatch.setattr(Trainer, "learn", checked)

    run(model=fused, epochs=1, set={"precision": "fp32"})

    assert len(errors) == 3
    assert max(errors) < 0.01


def test_values_stay_in_range_and_the_layers_stay_the_same(run, fused, monkeypatch):
    options = {"model": fused, "epochs": 10, "set": {"validate_every": 10}}
    held = run("held", **options)
    monkeypatch.setattr(trainer, "bare_convolutions", lambda _: [])
    loose = run("loose", **options)

    assert load_checkpoint(held.best).graph == load_checkpoint(loose.best).graph
    assert peak(held.last) < 2 * peak(fused) < peak(loose.last)


@pytest.mark.parametrize("began_with_norms", [True, False], ids=["this_version", "0.1.0"])
def test_a_run_resumes_bit_for_bit(run, fused, monkeypatch, began_with_norms):
    with pytest.MonkeyPatch.context() as earlier:
        if not began_with_norms:
            earlier.setattr(trainer, "bare_convolutions", lambda _: [])
        whole = run("whole", fused)
        stop_at(3, monkeypatch)
        with pytest.raises(KeyboardInterrupt):
            run("parts", fused)

    assert outcome(run("parts", fused, resume=True)) == outcome(whole)


def test_frozen_layers_borrow_nothing_and_keep_their_weights(run, fused):
    weights = load_checkpoint(run(model=fused, freeze=2, epochs=1).last).weights

    same = {key for key in weights if np.array_equal(weights[key], FUSED.weights[key])}
    assert same == {f"model.{n}.bn.{tensor}" for n in (0, 1) for tensor in ("weight", "bias")}


def test_darknet_weights_without_batch_norm_borrow_it_and_can_be_written_back(
    run, darknet_cfg, tmp_path
):
    def borrowed(result):
        return any("running_var" in key for key in load_training_state(result.last).tensors)

    scratch = run("scratch", darknet_cfg(batch_norm=0), epochs=1)
    write_darknet(load_checkpoint(scratch.best), tmp_path / "first.weights")
    tuned = run("tuned", tmp_path / "first.weights", epochs=1)
    write_darknet(model := load_checkpoint(tuned.best), tmp_path / "second.weights")

    assert (borrowed(scratch), borrowed(tuned)) == (False, True)
    assert load_model(tmp_path / "second.weights").sha256() == model.sha256()
