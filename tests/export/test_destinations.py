"""An export never replaces another variant, a hand-written file or a run."""

from pathlib import Path

import pytest

from tests.runtime.toy import assert_one_line_error, toy_model, with_weight, write_checkpoint
from yoloship.export import export
from yoloship.export.spec import destination, variant_tag
from yoloship.model.checkpoint import TrainingState, load_checkpoint, save_checkpoint

CFG = """[net]
width=32
height=32
channels=3
[convolutional]
filters=6
size=1
stride=1
activation=linear
[yolo]
classes=1
num=1
mask=0
anchors=4,4
"""


@pytest.fixture
def checkpoint(tmp_path):
    return write_checkpoint(tmp_path)


def test_variants_exported_in_turn_all_stay(checkpoint):
    plain = export(checkpoint).path
    before = plain.read_bytes()

    half = export(plain, precision="fp16").path
    decoded = export(checkpoint, layout="decoded").path
    both = export(decoded, precision="fp16").path
    widened = export(half, precision="fp32").path

    tags = [path.stem.removeprefix("model") for path in (plain, half, decoded, both, widened)]
    assert tags == ["", "-fp16", "-decoded", "-fp16-decoded", "-fp32"]
    assert plain.read_bytes() == before


@pytest.mark.parametrize(
    ("source", "source_tag", "variant", "name"),
    [
        ("a.pt", "", ("trt", "fp16", None, "heads"), "a.engine"),
        ("a.pt", "", ("trt", "fp32", None, "heads"), "a-fp32.engine"),
        ("a.pt", "", ("onnx", "int8", "cpu", "nms"), "a-int8-nms.onnx"),
        ("a-int8.onnx", "-int8", ("onnx", "int8", "tensorrt", "heads"), "a-int8-tensorrt.onnx"),
        ("a-int8.onnx", "-int8", ("trt", "int8", "tensorrt", "heads"), "a-int8.engine"),
        ("a.engine.onnx", "-fp16", ("trt", "fp16", None, "heads"), "a.engine"),
        ("a-fp32.engine.onnx", "", ("trt", "fp32", None, "heads"), "a-fp32.engine"),
    ],
)
def test_a_default_name_says_what_the_file_is(tmp_path, source, source_tag, variant, name):
    found = destination(tmp_path / source, variant[0], None, variant_tag(*variant), source_tag)

    assert found == tmp_path / name


def test_replacing_an_earlier_export_is_said(cli, checkpoint):
    assert "Wrote" in cli("export", checkpoint)[2]
    assert "Replaced" in cli("export", checkpoint, "--batch", 2)[2]


def test_naming_darknet_weights_does_not_overwrite_the_cfg_beside_them(cli, tmp_path):
    (source := tmp_path / "net.cfg").write_text(CFG)
    arguments = "export", source, "--format", "darknet", "--out", tmp_path / "tuned.weights"
    assert cli(*arguments)[0] == cli(*arguments)[0] == 0
    (tmp_path / "tuned.cfg").write_text("# my notes\n" + CFG)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}

    assert_one_line_error(cli(*arguments), "tuned.cfg exists already")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_run_that_can_be_resumed_is_not_replaced(cli, checkpoint):
    last = checkpoint.with_name("last.safetensors")
    save_checkpoint(load_checkpoint(checkpoint), last, TrainingState("{}", {}))
    before = last.read_bytes()

    result = cli("export", checkpoint, "--format", "checkpoint", "--out", last)

    assert_one_line_error(result, "last.safetensors", "can be resumed")
    assert last.read_bytes() == before


@pytest.mark.parametrize("below", ["new.onnx", "deeper/new.onnx"])
def test_a_file_where_a_folder_must_be_is_named(cli, checkpoint, below):
    result = cli("export", checkpoint, "--out", checkpoint / below)

    assert_one_line_error(result, f"{checkpoint}: a file, where a folder is needed")


@pytest.mark.parametrize("format", ["onnx", "trt", "triton"])
def test_a_default_name_replaces_only_the_same_source_at_the_same_size(cli, tmp_path, format):
    first, second = (write_checkpoint(tmp_path / run, name="best.safetensors") for run in "ab")
    options = "--format", format, "--out", tmp_path / "exports"
    path = Path(cli("export", first, *options)[1].strip())
    before = path.read_bytes()

    assert_one_line_error(cli("export", second, *options), path, "another model")
    assert_one_line_error(cli("export", first, *options, "--size", 96), path, "at size 64x32")
    assert path.read_bytes() == before
    assert str(tmp_path).encode() not in before

    write_checkpoint(
        first.parent, with_weight(toy_model(), "head0.bias", lambda bias: bias + 1), first.name
    )
    assert "Replaced" in cli("export", first, *options)[2]


def test_a_file_that_is_named_is_replaced_and_an_export_stands_for_its_source(checkpoint):
    plain = export(checkpoint).path

    assert export(checkpoint, precision="fp16").path == export(plain, precision="fp16").path
    assert export(checkpoint, size=96, out=plain).manifest.canvas.width == 96
