import math
import re
from pathlib import Path

import pytest
import torch

from yoloship.artefact.manifest import Canvas
from yoloship.errors import YoloshipError
from yoloship.model.architectures import build_model
from yoloship.model.network import Network
from yoloship.train.muon import Muon, orthogonalise
from yoloship.train.optimise import MovingAverage, Optimisers
from yoloship.train.recipe import PRESETS, Recipe, adapted, load_recipe
from yoloship.train.trainer import loss_settings


@pytest.fixture(scope="module")
def model():
    return build_model("yolov7-tiny", list("abcd"), canvas=Canvas(320, 256), width=0.06)


def optimisers(model, preset, per_epoch, epochs, batch=16):
    recipe = adapted(load_recipe(preset, {}), per_epoch * batch, 100, batch, epochs, False)
    return Optimisers(Network(model), recipe, batch, per_epoch, per_epoch * epochs)


@pytest.mark.parametrize("preset", PRESETS)
def test_warm_up_starts_at_step_0_and_ends_within_a_short_run(model, preset):
    short = optimisers(model, preset, 13, 10)
    rates = [short.schedule(step) for step in range(130)]
    assert rates[0] < max(rates) / 10
    assert rates.index(max(rates)) <= 26
    full = short.parts[0].defaults["lr"]
    assert rates[-1] == pytest.approx(full * load_recipe(preset, {}).final_lr)


def test_the_published_recipe_has_its_warm_up_decay_and_accumulation(model):
    sgd = optimisers(model, "coco-p5", 200, 300, batch=16)
    groups = {group["kind"]: group for group in sgd.parts[0].param_groups}
    decays = {kind: group["weight_decay"] for kind, group in groups.items()}
    assert decays == {"hidden": 5e-4, "head": 5e-4, "gain": 0, "bias": 0}
    sgd.schedule(499)
    assert groups["hidden"]["lr"] == pytest.approx(0.005, 1e-3)
    assert groups["bias"]["lr"] == pytest.approx(0.055, 1e-3)
    assert groups["gain"]["momentum"] == pytest.approx((0.8 + 0.937) / 2)
    assert [sgd.accumulation(step) for step in (0, 1000)] == [1, 4]
    assert sgd.schedule(59_999) == pytest.approx(0.001)


def test_the_published_gains_scale_with_size_and_classes(model):
    settings = loss_settings(load_recipe("coco-p5", {}), model.manifest)
    assert settings.gains == pytest.approx((0.05, 0.7 / 4, 0.3 * 4 / 80))
    assert settings.balance == (4, 1, 0.4)
    assert loss_settings(load_recipe("yolov3", {}), model.manifest).gains == (0.05, 1, 0.5)


def test_defaults_adapt_to_the_size_of_the_run():
    small = adapted(Recipe(), 200, 80, 16, 30, False)
    large = adapted(Recipe(), 118_000, 5000, 16, 300, False)
    assert (small.nominal_batch, large.nominal_batch) == (16, 64)
    assert small.ema_decay < 0.99 < large.ema_decay == 0.9999
    assert small.lr > 5 * large.lr
    assert small.validate_every > large.validate_every == 1
    assert adapted(Recipe(lr=0.5), 200, 80, 16, 30, True).lr == 0.5


def test_the_moving_average_follows_the_published_formula(model):
    network = Network(model)
    average, expected = MovingAverage(network, 0.9999), network.layers[1].running_var.clone()
    average.updates = 3000
    for update in (3001, 3002):
        network.layers[1].running_var += 1
        average.update()
        decay = 0.9999 * (1 - math.exp(-update / 2000))
        expected = decay * expected + (1 - decay) * network.layers[1].running_var
    torch.testing.assert_close(average.network.layers[1].running_var, expected)


@pytest.mark.parametrize("shape", [(16, 144), (64, 27), (32, 33)])
def test_orthogonalising_keeps_singular_vectors_and_levels_their_values(shape):
    matrices = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    uneven = left * torch.logspace(3, 1.3, min(shape)) @ right
    values = left.mT @ orthogonalise(uneven) @ right.mT
    diagonal = values.diagonal(dim1=1, dim2=2)
    assert 0.6 < diagonal.min() <= diagonal.max() < 1.25
    assert (values - diagonal.diag_embed()).abs().max() < 0.01


def test_orthogonalising_survives_zero_and_rank_one_gradients():
    generator = torch.Generator().manual_seed(0)
    flat = torch.randn(1, 256, 1, generator=generator) @ torch.randn(1, 1, 512, generator=generator)
    assert torch.linalg.matrix_norm(orthogonalise(flat), 2) < 1.25
    assert not orthogonalise(flat * 0).any()


def test_muon_moves_each_tensor_downhill_by_a_share_of_its_norm():
    generator = torch.Generator().manual_seed(0)
    starts = [scale * torch.randn(8, 4, 3, 3, generator=generator) for scale in (0.01, 100)]
    weights = [start.clone().requires_grad_() for start in starts]
    for weight in weights:
        weight.grad = torch.randn(weight.shape, generator=generator)
    Muon(weights, 0.02, 0.9).step()
    for weight, start in zip(weights, starts, strict=True):
        step = weight.detach() - start
        torch.testing.assert_close(weight.norm(), start.norm())
        assert step.norm() / start.norm() == pytest.approx(0.02, 0.05)
        assert torch.cosine_similarity(step.flatten(), weight.grad.flatten(), 0) < -0.8


def test_a_recipe_file_reads_as_users_save_it(tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_bytes(b"\xef\xbb\xbfpreset: COCO-tiny\r\n\r\nLR: 1e-3\r\nflip-vertical: .5\r\n")
    recipe = load_recipe(path, {" Optimizer": "AdamW ", "top": "20", "match_all": "True"})
    assert (recipe.lr, recipe.flip_vertical, recipe.classes) == (0.001, 0.5, 0.5)
    assert (recipe.optimizer, recipe.top, recipe.match_all) == ("adamw", 20, True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("mosiac: 1", "Did you mean 'mosaic'"),
        ("mosaic: 2", "mosaic"),
        ("lr: .nan", "lr"),
        ("optimizer: lion", "optimizer"),
        ("preset: [a]", "preset"),
        ("- lr", "setting: value"),
        ("lr: [", "not valid YAML"),
        ("lr: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("#" * 70_000, "over the limit"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_recipe_is_refused_by_name_and_never_executed(tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(YoloshipError, match=f"(?s)bad.yaml.*{message}"):
        load_recipe(tmp_path / "bad.yaml", {})


def test_the_manual_lists_every_setting_and_preset():
    manual = (Path(__file__).parents[2] / "docs" / "training.md").read_text()
    assert {*Recipe.__struct_fields__, *PRESETS} <= set(re.findall(r"`([\w-]+)`", manual))
