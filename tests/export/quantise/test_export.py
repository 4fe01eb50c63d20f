"""Seeded weights have no accuracy to keep, so most of these lift the gate's limit."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest

from benchmarks.ours import export_ungated
from tests.model.test_foreign_onnx import DECODE, write_onnx
from tests.train.shapes import write_shapes
from yoloship import Detector
from yoloship.artefact.onnx_file import set_metadata
from yoloship.artefact.reader import read_manifest
from yoloship.errors import DataError, ModelError, ParityError
from yoloship.export import export, parity
from yoloship.model.checkpoint import save_checkpoint
from yoloship.model.load import load_model

LAX = 0.95


@pytest.fixture(scope="module")
def int8(float_onnx, photos, tmp_path_factory):
    out = tmp_path_factory.mktemp("int8") / "int8.onnx"
    return export(float_onnx, precision="int8", data=photos, max_loss=LAX, out=out).path


def changed(checkpoint, folder, edit):
    model = load_model(checkpoint)
    weights = {key: value.copy() for key, value in model.weights.items()}
    edit(weights)
    save_checkpoint(replace(model, weights=weights), folder / "changed.safetensors")
    return folder / "changed.safetensors"


def test_an_int8_file_is_for_the_cpu_small_and_records_its_gate(int8, float_onnx, photos):
    with Detector(int8) as detector:
        found, record = detector(photos / "1.png"), detector.manifest.quantisation

    assert len(found) > 0
    assert (record.target, record.float_layers) == ("cpu", ())
    assert [(gate.target, gate.metric, gate.images) for gate in record.gates] == [
        ("cpu", "agreement", 20),
        ("tensorrt", "agreement", 20),
    ]
    assert all(gate.interval[0] < gate.loss < gate.interval[1] for gate in record.gates)
    assert int8.stat().st_size < 0.7 * float_onnx.stat().st_size


def test_an_int8_file_builds_an_engine_with_no_images_cache_or_torch(int8, checkpoint, tmp_path):
    engine = tmp_path / "int8.engine"
    script = (
        "import sys; sys.modules['torch'] = sys.modules['yaml'] = None\n"
        "from yoloship.export import export; export(sys.argv[1], 'trt', out=sys.argv[2])"
    )
    environment = ["env", f"XDG_CACHE_HOME={tmp_path}"]

    subprocess.run([*environment, sys.executable, "-c", script, int8, engine], check=True)

    manifest = read_manifest(engine)
    assert (manifest.precision, manifest.target) == ("int8", "tensorrt")
    assert manifest.engine.probe.limit < 0.5  # outputs of all zeros would be refused
    statuses = [stage.status for stage in parity(checkpoint, engine).stages]
    assert statuses == ["passed", "passed", "built, not run"]


def test_fp8_builds_an_engine_whose_decoding_stays_in_fp32(float_onnx, photos, tmp_path):
    options = {"precision": "fp8", "data": photos, "max_loss": LAX, "layout": "decoded"}

    exported = export(float_onnx, "trt", batch="1:2:3", out=tmp_path, **options)

    graph = onnx.shape_inference.infer_shapes(onnx.load(f"{exported.path}.onnx")).graph
    types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    decoding = [node.output[0] for node in graph.node if node.op_type == "Sigmoid"]
    assert {types[name] for name in decoding} == {onnx.TensorProto.FLOAT}
    assert {onnx.TensorProto.FLOAT8E4M3FN, onnx.TensorProto.FLOAT16} < set(types.values())
    assert exported.manifest.engine.targets.startswith("compute capability 8.9")
    again = export(f"{exported.path}.onnx", "trt", batch=2, out=tmp_path / "again.engine")
    assert again.manifest.quantisation == exported.manifest.quantisation


def test_an_fp16_file_is_quantised_like_its_source(int8, float_onnx, photos, tmp_path):
    half = export(float_onnx, precision="fp16", out=tmp_path / "16.onnx").path

    exported = export(half, precision="int8", data=photos, max_loss=LAX, out=tmp_path / "8.onnx")

    assert len(onnx.load(exported.path).graph.node) == len(onnx.load(int8).graph.node)
    assert parity(float_onnx, exported.path).passed


def test_another_tools_opset_13_file_is_quantised(photos, tmp_path):
    body = "pooled = Conv (images, mix) active = Relu (pooled)" + DECODE.replace("images", "active")
    proto = onnx.load(path := write_onnx(tmp_path, body=body))
    mix = np.eye(3, dtype="f")[..., None, None]
    proto.graph.initializer.append(onnx.numpy_helper.from_array(mix, "mix"))
    onnx.save(proto, path)

    exported = export(path, precision="int8", data=photos, max_loss=LAX, out=tmp_path / "8.onnx")

    assert exported.parity.passed
    assert 0 < exported.manifest.quantisation.share < 1


def test_the_gate_finds_the_layers_that_int8_ruins_and_keeps_them_in_float(
    cli, photos, checkpoint, tmp_path
):
    def hide_an_outlier_channel(weights):  # the next layer ignores it, so FP32 is unharmed
        weights["model.0.bn.bias"][0] = 3000
        weights["model.1.conv.weight"][:, 0] = 0

    # Seeded weights lose some 0.7 to any rounding, and nearly 0.9 to the outlier.
    source = changed(checkpoint, tmp_path, hide_an_outlier_channel)

    code, _, log = cli("export", source, "--precision", "int8", "--data", photos, "--max-loss", 0.8)

    kept = read_manifest(source.with_name("changed-int8.onnx")).quantisation.float_layers
    assert code == 0
    assert set(kept[:2]) == {"model.0.bn", "model.1.bn"}  # the one that writes it, and its reader
    assert f"kept in float: {', '.join(kept)}." in log


def test_a_model_that_fails_the_gate_is_never_written(float_onnx, photos, tmp_path):
    (out := tmp_path / "model.onnx").write_text("the earlier model")

    with pytest.raises(ParityError, match=r"fp8 loses too much.*limit 0\)"):
        export(float_onnx, precision="fp8", data=photos, max_loss=0, out=out)

    assert [path.read_text() for path in tmp_path.iterdir()] == ["the earlier model"]


def test_a_model_that_finds_nothing_cannot_pass_the_gate(checkpoint, photos, tmp_path):
    def blind(weights):
        for key in weights:
            if ".m." in key and key.endswith("bias"):
                weights[key] -= 60

    with pytest.raises(DataError, match="finds nothing"):
        export(changed(checkpoint, tmp_path, blind), precision="int8", data=photos)


@pytest.mark.parametrize("names", [("cat", "dog"), ("disc", "square")], ids=["no AP", "others"])
def test_labels_that_show_nothing_give_way_to_the_float_models_boxes(float_onnx, tmp_path, names):
    data = write_shapes(tmp_path / "data", train=2, val=20, names=names)

    exported = export(float_onnx, precision="fp8", data=data, max_loss=LAX, out=tmp_path)

    assert exported.manifest.quantisation.gates[0].metric == "agreement"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--precision int8", "with --data"),
        ("--precision int8 --data EMPTY", "found no images"),
        ("--precision fp8 --target cpu --data PHOTOS", "--target cpu is for INT8 ONNX"),
        ("--precision int8 --format trt --target cpu --data PHOTOS", "--target cpu is for INT8"),
        ("--precision int8 --max-loss nan --data PHOTOS", "--max-loss is in AP"),
        ("--target tensorrt", "go with --precision int8 or fp8"),
    ],
)
def test_a_mistake_is_one_message(cli, float_onnx, photos, tmp_path, options, message):
    folders = {"PHOTOS": photos, "EMPTY": tmp_path}
    words = [folders.get(word, word) for word in options.split()]

    code, _, error = cli("export", float_onnx, *words, "--out", tmp_path)

    assert (code, list(tmp_path.iterdir())) == (1, [])
    assert message in error


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "fp16"}, "rounded to int8"),
        ({"precision": "fp8"}, "rounded to int8"),
        ({"size": 64}, "measured at size 96x64 only"),
        ({"target": "tensorrt", "max_loss": 0}, "fails the gate"),
    ],
)
def test_a_quantised_source_refuses_what_its_gate_does_not_cover(int8, tmp_path, options, message):
    with pytest.raises(ModelError, match=message):
        export(int8, out=tmp_path, **options)


def test_a_calibration_of_a_later_format_is_refused(int8, tmp_path):
    proto = onnx.load(int8)
    stored = next(entry for entry in proto.metadata_props if entry.key == "yoloship.calibration")
    set_metadata(proto, stored.key, json.dumps(json.loads(stored.value) | {"format_version": 2}))
    onnx.save(proto, tmp_path / "later.onnx")

    with pytest.raises(ModelError, match="newer than this yoloship reads"):
        export(tmp_path / "later.onnx", "trt")


def test_an_ungated_file_runs_but_export_refuses_it(float_onnx, photos, tmp_path):
    out = tmp_path / "timing.onnx"

    exported = export_ungated(float_onnx, out, [photos / "0.png"], "int8", ["model.0.bn"], batch=2)

    assert exported.manifest.quantisation.float_layers == ("model.0.bn",)
    with pytest.raises(ModelError, match="never measured"):
        export(out, "trt")


def test_parity_names_the_layer_in_which_another_source_differs(int8, checkpoint, tmp_path):
    def retrain(weights):
        weights["model.5.conv.weight"][0, 0, 0, 0] += np.abs(weights["model.5.conv.weight"]).max()

    assert parity(checkpoint, int8).passed
    stage = parity(changed(checkpoint, tmp_path, retrain), int8).stages[-1]
    assert (stage.status, stage.first_divergent_layer) == ("failed", "model.5.bn")


def test_parity_fails_a_file_with_a_wrong_activation_scale(int8, float_onnx, tmp_path):
    proto = onnx.load(int8)
    scale = next(t for t in proto.graph.initializer if t.name == "model.1.act/scale")
    scale.raw_data = (np.frombuffer(scale.raw_data, "f") / 8).tobytes()
    onnx.save(proto, tmp_path / "damaged.onnx")

    assert not parity(float_onnx, tmp_path / "damaged.onnx").passed
