import numpy as np
import pytest

from tests.model import samples
from yoloship.artefact.options import NO_OPTIONS
from yoloship.errors import ModelError
from yoloship.model.architectures import build_model
from yoloship.model.checkpoint import save_checkpoint
from yoloship.model.load import load_for_training, load_model
from yoloship.model.passes.fuse import fuse

MODEL = samples.lively(build_model("yolov7-w6", ["cat", "dog"], width=0.05))


def start(source, names, width=1.0, seed=0):
    return load_for_training(source, NO_OPTIONS, names, width, seed)


def saved(model, folder):
    save_checkpoint(model, folder / "model.safetensors")
    return folder / "model.safetensors"


def test_the_same_classes_keep_every_weight(tmp_path):
    model, loaded = start(saved(MODEL, tmp_path), ["cat", "dog"])

    assert (model.sha256(), loaded) == (MODEL.sha256(), MODEL.weights.keys())


@pytest.mark.parametrize("source", [MODEL, fuse(MODEL)], ids=["training form", "fused"])
def test_new_heads_keep_the_box_the_objectness_and_classes_of_the_same_name(tmp_path, source):
    model, loaded = start(saved(source, tmp_path), ["owl", "Dog", "fox"])

    for new, old in zip(samples.run(model), samples.run(source), strict=True):
        kept, before = new.reshape(3, 8, -1), old.reshape(3, 7, -1)
        fields = [0, 1, 2, 3, 4, 6]
        np.testing.assert_allclose(kept[:, fields], before[:, fields], rtol=1e-5, atol=1e-5)
        assert not np.allclose(kept[:, 5], before[:, 5])
    assert all(key.startswith("model.122.") for key in model.weights.keys() - loaded)


def test_the_score_rule_follows_the_new_number_of_classes(tmp_path):
    lone, _ = start(saved(MODEL, tmp_path), ["cat"])
    several, _ = start(saved(lone, tmp_path), ["cat", "dog"])

    assert (lone.manifest.score_rule, several.manifest.score_rule) == ("objectness", "product")


def test_a_darknet_backbone_loads_its_layers_only(tmp_path):
    whole = load_model(samples.write_darknet_files(tmp_path))
    path = samples.write_darknet_files(tmp_path, values=samples.FIRST_LAYER_VALUES)

    model, loaded = start(path.rename(tmp_path / "net.conv.2"), ["a", "b", "c"])

    assert loaded == {key for key in whole.weights if key.startswith("model.0.")}
    assert all(np.array_equal(model.weights[key], whole.weights[key]) for key in loaded)
    assert model.weights["model.2.conv.bias"].shape == (16,)


@pytest.mark.parametrize("source", ["yolov7-tiny", "net.yaml", "net.cfg"])
def test_a_description_starts_from_weights_that_the_seed_settles(tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    samples.write_text(tmp_path / "net.yaml", samples.YAML)
    samples.write_text(tmp_path / "net.cfg", samples.CFG)

    (first, loaded), (again, _), (other, _) = (start(source, "abc", seed=s) for s in (1, 1, 2))

    assert (first.manifest.names, loaded) == (("a", "b", "c"), frozenset())
    assert first.sha256() == again.sha256() != other.sha256()


def test_width_does_not_apply_to_trained_weights(tmp_path):
    with pytest.raises(ModelError, match="--width applies to built-in models and YAML"):
        start(saved(MODEL, tmp_path), ["cat"], width=0.5)
