"""Files of format version 1 keep opening. Never regenerate them: a new version gets a new folder.

`model.safetensors` has seeded weights and one of every operator; `model.engine.json` is the
manifest of its engine. `training_state.json` and `int8.onnx` come from a three-layer network.
"""

import json
from pathlib import Path

import msgspec
import numpy as np
import onnx
import pytest

from tests.model import samples
from yoloship.artefact.manifest import BatchRange, Canvas, Level, Manifest
from yoloship.artefact.onnx_file import metadata
from yoloship.export import export
from yoloship.export.quantise.calibration import Calibration
from yoloship.model.checkpoint import TrainingState, load_training_state, save_checkpoint
from yoloship.model.importers.darknet_writer import write_darknet
from yoloship.model.load import load_model
from yoloship.runtime.letterbox import as_floats
from yoloship.runtime.probe import probe_input
from yoloship.train.folder import load_run

STORED = Path(__file__).parents[1] / "stored/v1"
LEVELS = (Level(4, ((6, 9.5),), 2, "squared"), Level(8, ((14, 11),), 1.05, "exp"))


def assert_holds(found, stored):
    """Later versions may add fields, but every stored one must come back."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_holds(found[key], value)
    else:
        assert found == stored


def test_a_version_1_checkpoint_describes_itself_as_it_did():
    manifest = load_model(STORED / "model.safetensors").manifest
    state = load_training_state(STORED / "model.safetensors")

    assert (manifest.names, manifest.levels) == (("cat", "犬"), LEVELS)
    assert (manifest.canvas, manifest.pad_value, manifest.eval_iou) == (Canvas(16, 8), 128, 0.5)
    assert (state.json, state.tensors["momentum"].tolist()) == ('{"epoch": 3}', [0, 1, 2])


def test_a_version_1_checkpoint_gives_its_recorded_outputs():
    images = np.linspace(0, 1, 3 * 8 * 16, dtype=np.float32).reshape(1, 3, 8, 16) ** 2

    maps = samples.run(load_model(STORED / "model.safetensors"), images)

    recorded = json.loads((STORED / "model.outputs.json").read_text())
    for found, expected in zip(maps, recorded, strict=True):
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5)


def test_a_version_1_checkpoint_of_a_darknet_model_is_written_back_whole(tmp_path):
    original = samples.write_darknet_files(tmp_path)

    write_darknet(load_model(STORED / "darknet.safetensors"), tmp_path / "back.weights")

    assert (tmp_path / "back.weights").read_bytes() == original.read_bytes()
    assert (tmp_path / "back.cfg").read_text() == samples.CFG


@pytest.fixture
def engine_json():
    return (STORED / "model.engine.json").read_bytes()


def test_a_version_1_engine_manifest_comes_back_whole(engine_json):
    manifest = Manifest.from_json(engine_json, "model.engine.json")

    assert json.loads(engine_json)["format_version"] == 1
    assert_holds(json.loads(manifest.to_json()), json.loads(engine_json))
    assert (manifest.levels, manifest.batch) == (LEVELS, BatchRange(1, 2, 4))
    assert manifest.source_sha256 == load_model(STORED / "model.safetensors").sha256()


def test_a_version_1_probe_still_fits_the_model_that_it_was_taken_from(engine_json):
    manifest = Manifest.from_json(engine_json, "model.engine.json")

    maps = samples.run(load_model(STORED / "model.safetensors"), as_floats(probe_input(manifest)))

    values, probe = np.concatenate([raw.ravel() for raw in maps[:2]]), manifest.engine.probe
    np.testing.assert_allclose(values[list(probe.positions)], probe.values, rtol=0, atol=1e-4)


def test_a_version_1_training_state_comes_back_whole(tmp_path):
    stored = (STORED / "training_state.json").read_text()
    model = load_model(STORED / "model.safetensors")
    save_checkpoint(model, tmp_path / "last.safetensors", TrainingState(stored, {}))

    _, record, _ = load_run(tmp_path)

    assert_holds(json.loads(msgspec.json.encode(record)), json.loads(stored))


def test_a_version_1_calibration_comes_back_whole_and_builds_an_engine(tmp_path):
    proto = onnx.load(path := STORED / "int8.onnx")
    stored = json.loads(metadata(proto)["yoloship.calibration"])

    calibration = Calibration.stored_in(proto, path)
    exported = export(path, "trt", out=tmp_path / "int8.engine")

    assert stored["format_version"] == 1
    assert_holds(json.loads(msgspec.json.encode(calibration)), stored)
    assert (exported.manifest.precision, exported.manifest.target) == ("int8", "tensorrt")
