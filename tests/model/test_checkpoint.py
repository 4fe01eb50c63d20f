from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import save_file

from yoloship.artefact.options import ModelOptions
from yoloship.errors import ModelError
from yoloship.model.architectures import build_model
from yoloship.model.checkpoint import (
    TrainingState,
    load_checkpoint,
    load_training_state,
    save_checkpoint,
)
from yoloship.model.load import load_model

MODEL = build_model("yolov7-w6", ["猫", "dog"], width=0.05)


@pytest.fixture
def path(tmp_path):
    save_checkpoint(MODEL, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def test_a_checkpoint_gives_back_the_same_model_whatever_its_name(path):
    loaded = load_model(path.rename(path.with_suffix(".pt")))

    assert (loaded.sha256(), loaded.manifest) == (MODEL.sha256(), MODEL.manifest)


def test_training_state_travels_beside_the_model(path):
    assert load_training_state(path) is None
    save_checkpoint(MODEL, path, TrainingState('{"epoch": 3}', {"m": np.arange(6).reshape(2, 3).T}))

    state = load_training_state(path)

    assert state.json == '{"epoch": 3}'
    assert state.tensors["m"].tolist() == [[0, 3], [1, 4], [2, 5]]
    assert load_checkpoint(path).sha256() == MODEL.sha256()


@pytest.mark.parametrize("share", [0, 0.001, 0.5, 0.999])
def test_a_truncated_checkpoint_is_refused_by_name(path, share):
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])

    with pytest.raises(ModelError, match=r"model.safetensors: truncated or damaged"):
        load_model(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda value: value * np.nan, "NaN"),
        (lambda value: -value, "negative variance"),
        (lambda value: value[1:], "has shape"),
    ],
)
def test_a_damaged_tensor_is_named(path, change, message):
    key = "model.1.bn.running_var"
    save_checkpoint(replace(MODEL, weights=MODEL.weights | {key: change(MODEL.weights[key])}), path)

    with pytest.raises(ModelError, match=f"{key}.*{message}"):
        load_model(path)


def test_a_newer_format_asks_for_an_upgrade(path):
    save_checkpoint(MODEL.with_manifest(format_version=99), path)

    with pytest.raises(ModelError, match=r"version 99 is newer.*Upgrade"):
        load_model(path)


def test_another_tools_safetensors_file_is_refused(path):
    save_file({"weight": np.zeros(3)}, path)

    with pytest.raises(ModelError, match="not a yoloship checkpoint"):
        load_model(path)


@pytest.mark.parametrize("option", ["cfg", "anchors", "manifest"])
def test_options_that_a_checkpoint_has_no_use_for_are_refused(path, option):
    with pytest.raises(ModelError, match=f"--{option} does not apply"):
        load_model(path, ModelOptions(**{option: path}))


def test_names_rename_classes_only_if_their_number_agrees(path, tmp_path):
    (names := tmp_path / "names.txt").write_text("a\nb\n")
    assert load_model(path, ModelOptions(names=names)).manifest.names == ("a", "b")

    names.write_text("a\nb\nc\n")
    with pytest.raises(ModelError, match="3 names, but the model has 2 classes"):
        load_model(path, ModelOptions(names=names))
