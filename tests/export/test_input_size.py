"""The input size is never guessed into a file."""

import shutil

import pytest
import torch

from tests.runtime.toy import assert_one_line_error, toy_model, write_checkpoint
from yoloship.artefact.manifest import Canvas
from yoloship.data.load import open_dataset
from yoloship.errors import ModelError
from yoloship.export import export
from yoloship.model.architectures import build_model
from yoloship.model.load import load_model
from yoloship.workflows.evaluate import evaluate
from yoloship.workflows.shapes import write_shapes

LINE = "{}/9 1.2G 0.03 0.03 0.03 0.1 4 {} 0.25 0.47 0.36 0.25 0.01 0.01 0.01\n"


def write_state_dict(path, classes=3, **entries):
    model = build_model("yolov7-tiny", tuple(map(str, range(classes))), width=0.125)
    tensors = {key: torch.tensor(value) for key, value in model.weights.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save({"model": tensors, **entries}, path)
    return path


@pytest.mark.parametrize("format", ["onnx", "triton", "checkpoint"])
def test_with_nothing_to_go_by_export_stops_and_asks(cli, tmp_path, format):
    source = write_state_dict(tmp_path / "best.pt")

    assert_one_line_error(cli("export", source, "--format", format), source, "--size")
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(
    ("place", "name", "text"),
    [
        ("weights", "opt.yaml", "epochs: 9\nimg_size:\n- 96\n- 128\n"),
        ("", "opt.yaml", "\ufeffimg_size: 90\r\n"),
        ("weights", "results.txt", LINE.format(0, 96) + LINE.format(1, 96)),
    ],
    ids=["run", "beside_and_rounded", "results"],
)
def test_the_size_comes_from_the_runs_files(tmp_path, place, name, text):
    source = write_state_dict(tmp_path / place / "best.pt")
    (tmp_path / name).write_text(text, encoding="utf-8")

    assert export(source).manifest.canvas == load_model(source).manifest.canvas == Canvas(96, 96)


def test_a_checkpoints_own_results_count_unless_their_sizes_vary(tmp_path):
    steady = write_state_dict(tmp_path / "a.pt", training_results=LINE.format(0, 64) * 2)
    varied = write_state_dict(
        tmp_path / "b.pt", training_results=LINE.format(0, 64) + LINE.format(1, 96)
    )

    assert export(steady).manifest.canvas == Canvas(64, 64)
    with pytest.raises(ModelError, match="records no input size"):
        export(varied)


def test_a_stock_coco_model_keeps_its_size(tmp_path):
    source = write_state_dict(tmp_path / "yolov7-tiny.pt", classes=80)

    assert export(source, "checkpoint").manifest.canvas == Canvas(640, 640)


def test_labels_give_the_size_and_the_ap(shared, tmp_path, cli):
    source = shutil.copy(shared / "reference/trained/yolov7-tiny-bccd.pt", tmp_path)
    assert_one_line_error(cli("export", source), "--size")

    exported = export(source, data=shared / "data/bccd_voc")

    assert exported.manifest.canvas.width in (256, 320)  # trained at 256, and as good at 320
    assert exported.ap > 0.469


@pytest.mark.parametrize(
    "options", [{"layout": "nms"}, {"format": "checkpoint"}, {"format": "trt"}], ids=str
)
def test_every_kind_of_export_reports_its_ap(tmp_path, caplog, options):
    write_shapes(data := tmp_path / "data", train=2, val=2)
    source = write_checkpoint(tmp_path, toy_model(names=open_dataset(data).names))

    with caplog.at_level("INFO", "yoloship"):
        exported = export(source, data=data, out=tmp_path / "out", **options)

    assert exported.ap == pytest.approx(evaluate(source, data).ap, abs=1e-3)
    assert f"{exported.ap:.4f} at size 64x32, on 2 images" in caplog.text
