import csv
import json
import logging
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from tests.train.shapes import write_shapes
from yoloship.artefact.options import ModelOptions
from yoloship.data.load import open_dataset
from yoloship.errors import YoloshipError
from yoloship.model.checkpoint import load_checkpoint, save_checkpoint
from yoloship.model.load import load_for_training
from yoloship.train import loop
from yoloship.train.recipe import PRESETS, load_recipe
from yoloship.train.validate import validate


def changed_keys(before, after):
    return {k for k, v in after.weights.items() if not np.array_equal(v, before.weights.get(k))}


def test_the_command_learns_and_leaves_results_to_look_at(cli, tmp_path):
    names = ("_disc $\\oops$", "=square")  # which a plot must not read as markup
    data, out = write_shapes(tmp_path / "data", train=32, val=8, names=names), tmp_path / "out"
    arguments = ["--width", 0.125, "--size", 64, "--batch", 8, "--epochs", 25, "--json"]
    code, printed, said = cli(
        "train", "--model", "yolov7-tiny", "--data", data, "--out", out, *arguments
    )
    assert code == 0
    result = json.loads(printed)
    assert result["ap50"] > 0.8
    assert {row["name"] for row in result["per_class"]} == set(names)
    assert f"--conf {result['best_f1']['conf']:.2f}" in said

    rows = list(csv.DictReader((out / "metrics.csv").read_text().splitlines()))
    assert [int(row["epoch"]) for row in rows] == list(range(1, 26))
    assert max(float(row["ap"] or 0) for row in rows) == pytest.approx(result["ap"], abs=1e-6)
    assert json.loads((out / "results.json").read_text())["ap"] == result["ap"]
    assert load_recipe(out / "recipe.yaml", {}).lr > 0
    for name in (
        "curves.png",
        "pr_curves.png",
        "confusion.png",
        "predictions.jpg",
        "first_batch.jpg",
    ):
        with Image.open(out / name) as picture:
            assert np.asarray(picture).std() > 5
    again = validate(
        load_checkpoint(out / "best.safetensors"), open_dataset(data).split("val"), "cpu"
    )
    assert again.metrics.ap == result["ap"]


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_trains_every_weight(run, darknet_cfg, preset):
    cfg = darknet_cfg()
    result = run(model=cfg, recipe=preset, size="96x64", set={"validate_every": 2})
    start, _ = load_for_training(cfg, ModelOptions(), ["disc", "square"], 1.0, 0)
    trained = load_checkpoint(result.last)
    assert changed_keys(start, trained) == set(start.weights)
    assert (trained.darknet, trained.manifest.resize) == (start.darknet, "stretch")
    assert str(trained.manifest.canvas) == "96x64"


def test_a_darknet_network_with_other_anchor_counts_learns(run, darknet_cfg):
    assert run(model=darknet_cfg(), epochs=40, set={"validate_every": 40}).metrics.ap50 > 0.5


def test_auxiliary_heads_train(run):
    trained = load_checkpoint(run(model="yolov7-w6", size=128, width=0.02, epochs=1).last)
    start, _ = load_for_training("yolov7-w6", ModelOptions(), ["disc", "square"], 0.02, 0)
    assert trained.graph.aux_outputs
    assert {key for key in start.weights if key.endswith(".weight")} <= changed_keys(start, trained)


@pytest.mark.parametrize("rule", ["objectness", "product"], ids=["yolov7", "darknet"])
def test_one_class_multiplies_the_score_only_where_its_logit_is_trained(
    run, darknet_cfg, tmp_path, rule
):
    model = darknet_cfg() if rule == "product" else "yolov7-tiny"
    result = run(model=model, data=write_shapes(tmp_path / "one", names=("thing",)))
    assert load_checkpoint(result.best).manifest.score_rule == rule
    assert [row.class_loss > 0 for row in result.history] == [rule == "product"] * 2


def test_fine_tuning_takes_new_classes_and_freezing_keeps_layers_as_loaded(
    run, darknet_cfg, tmp_path
):
    first = run("first", darknet_cfg(), write_shapes(tmp_path / "one", names=("thing",))).best
    tuned = load_checkpoint(run("second", first, freeze=2).best)
    assert (tuned.manifest.names, tuned.manifest.score_rule) == (("disc", "square"), "product")
    frozen = {key for key in tuned.weights if key.startswith(("model.0.", "model.1."))}
    assert len(frozen) == 10
    assert changed_keys(load_checkpoint(first), tuned) == tuned.weights.keys() - frozen
    with pytest.raises(YoloshipError, match="nothing to train"):
        run("third", tmp_path / "second" / "best.safetensors", freeze=99)


def test_layers_without_trained_weights_are_never_frozen(run):
    with pytest.raises(YoloshipError, match="would stay random"):
        run(freeze=10)


def test_the_best_checkpoint_follows_ap_and_patience_stops_the_run(run, darknet_cfg, monkeypatch):
    scores, seen = iter([0.0, 0.0, 0.0, 0.2, 0.5, 0.4, 0.45, 0.9]), []

    def scripted(model, *rest):
        seen.append(model.sha256())
        result = validate(model, *rest)
        return result._replace(metrics=replace(result.metrics, ap=next(scores)))

    monkeypatch.setattr(loop, "validate", scripted)
    result = run(model=darknet_cfg(), epochs=20, patience=2, set={"validate_every": 1})
    assert (len(result.history), result.metrics.ap) == (7, 0.5)
    assert load_checkpoint(result.best).sha256() == seen[4]
    assert load_checkpoint(result.last).sha256() == seen[6]
    assert len(run(model=darknet_cfg(), epochs=20, resume=True).history) == 7


def test_poor_anchor_coverage_is_reported_and_refitted(run, darknet_cfg, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    huge = tmp_path / "anchors.txt"
    huge.write_text("300,300," * 5)
    model, _ = load_for_training(darknet_cfg(), ModelOptions(anchors=huge), ["a"], 1.0, 0)
    save_checkpoint(model, tmp_path / "huge.safetensors")

    kept = run("kept", darknet_cfg(), anchors=huge, epochs=1)
    assert "cover 0.0% of the boxes" in caplog.text
    assert "--set anchors=fit" in caplog.text
    assert load_checkpoint(kept.best).manifest.levels == model.manifest.levels

    levels = load_checkpoint(
        run("fitted", tmp_path / "huge.safetensors", epochs=1).best
    ).manifest.levels
    assert [len(level.anchors) for level in levels] == [3, 2]
    assert max(side for level in levels for anchor in level.anchors for side in anchor) < 40


def test_an_option_that_cannot_act_is_reported(run, darknet_cfg, caplog):
    run(model=darknet_cfg(), epochs=1, set={"mosaic": 0, "mixup": 0.5})
    assert "mixup blends mosaics" in caplog.text


def test_a_dataset_with_2000_objects_in_an_image_trains(run, darknet_cfg, tmp_path):
    data = write_shapes(tmp_path / "crowd", train=1, val=1, size=(400, 320))
    box = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    objects = [
        f"<object><name>disc</name><bndbox>{box.format(x, y, x + 7, y + 7)}</bndbox></object>"
        for x in range(0, 400, 8)
        for y in range(0, 320, 8)
    ]
    (data / "Annotations" / "train0.xml").write_text(f"<annotation>{''.join(objects)}</annotation>")
    (epoch,) = run(model=darknet_cfg(), data=data, size=320, batch=1, epochs=1).history
    assert 0 < epoch.box_loss < 10


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--epochs", 0], "--epochs must be"),
        (["--batch", -1], "--batch must be"),
        (["--size", 100], "multiples of 32"),
        (["--size", 32, "--batch", 1], "raise --size or --batch"),
        (["--device", "cuda:7"], "cuda:7"),
        (["--device", "tpu"], "write auto, cpu"),
        (["--recipe", "fast"], "neither a file nor one of"),
        (["--set", "mosiac=1"], "Did you mean 'mosaic'"),
        (["--set", "mosaic"], "KEY=VALUE"),
        (["--resume"], "no run to resume"),
    ],
    ids=str,
)
def test_a_mistake_is_one_message_and_leaves_nothing(cli, shapes, tmp_path, arguments, message):
    common = [
        "--model",
        "yolov7-tiny",
        "--width",
        0.06,
        "--data",
        shapes,
        "--out",
        tmp_path / "out",
    ]
    code, printed, said = cli("train", *common, *arguments)
    assert code != 0
    assert message in said
    assert not printed
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_follows_full_precision(run, darknet_cfg, precision):
    full, mixed = (
        run(name, darknet_cfg(), epochs=1, set={"precision": name}).history[0]
        for name in ("fp32", precision)
    )
    assert mixed.box_loss != full.box_loss
    assert mixed.box_loss == pytest.approx(full.box_loss, 0.05)


def test_training_leaves_the_callers_random_state_alone(run, darknet_cfg):
    before = torch.get_rng_state()
    run(model=darknet_cfg(), epochs=1)
    assert torch.equal(torch.get_rng_state(), before)
