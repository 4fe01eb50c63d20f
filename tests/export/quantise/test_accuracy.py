"""Trained models on real images. `benchmarks.quantised_accuracy` prints every combination."""

import pytest

from benchmarks.quantised_accuracy import CASES
from yoloship.export import export
from yoloship.workflows.evaluate import evaluate

BCCD_AP = 0.4693


@pytest.mark.parametrize(
    ("format", "precision", "limit"), [("onnx", "int8", 0.005), ("trt", "fp8", 0.01)]
)
def test_a_trained_yolov7_keeps_its_ap(shared, tmp_path, format, precision, limit):
    case = CASES["yolov7-tiny"]
    options = {"size": case.size, "data": shared / case.export_data, "out": tmp_path}

    record = export(
        shared / case.model, format, precision=precision, **options
    ).manifest.quantisation

    assert record.share >= 0.9
    for gate in record.gates:
        assert (gate.metric, gate.images) == ("ap", 87)
        assert gate.reference == pytest.approx(BCCD_AP, abs=1e-4)
        assert gate.loss <= limit


def test_float_layers_win_back_what_int8_costs_yolo_fastest(shared, tmp_path):
    case = CASES["yolo-fastest"]
    source = export(shared / case.model, out=tmp_path).path

    exported = export(
        source, precision="int8", data=shared / case.export_data, out=tmp_path / "8.onnx"
    )

    before, after = (
        evaluate(path, shared / case.scored_data).ap for path in (source, exported.path)
    )
    assert before - after <= 0.01
    assert exported.manifest.quantisation.float_layers
