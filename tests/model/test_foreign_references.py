"""Files that other exporters really wrote, against the boxes and the AP that they gave there."""

import json

import numpy as np
import onnx
import pytest

from tests.model.samples import write_text
from tests.support import assert_same_boxes
from yoloship import Detector
from yoloship.artefact.onnx_graph import OnnxView
from yoloship.export import export
from yoloship.workflows import inspect
from yoloship.workflows.evaluate import evaluate

FORMS = ["raw", "grid", "end2end-ort", "end2end-trt", "include-nms", "corners-score-class"]
UPSTREAM, TRAINED = [f"yolov7-{form}" for form in FORMS], ["yolov8", "yolo26-nmsfree"]
BACKENDS = ["onnxruntime", "openvino"]


@pytest.fixture
def folder(shared):
    return shared / "reference/foreign_onnx"


@pytest.fixture
def bccd(shared):
    return shared / "data/bccd_voc"


@pytest.fixture
def vector(shared):
    return np.load(shared / "reference/wongkinyiu/yolov7-tiny-torch1.npz")


@pytest.fixture
def options(name, vector, tmp_path):
    anchors = write_text(tmp_path / "anchors.txt", ",".join(map(str, vector["anchors"].ravel())))
    return {"anchors": anchors} if name == "yolov7-raw" else {}


def reference(folder, name):
    return json.loads((folder / f"{name}.json").read_text())


def rows_of(found):
    return np.column_stack([found.xyxy, found.score, found.class_id])


def test_every_file_is_covered(folder):
    assert {path.stem for path in folder.glob("*.onnx")} == {*UPSTREAM, *TRAINED}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", UPSTREAM)
def test_each_form_of_yolov7_gives_upstreams_boxes(folder, vector, options, name, backend):
    expected = vector["detections"].copy()
    expected[:, :4] = expected[:, :4].clip(0, [288, 160] * 2)
    assert expected[:, 4].min() < 0.35  # under what the end2end files had frozen

    with Detector(folder / f"{name}.onnx", backend=backend, **options) as detector:
        found = detector(np.ascontiguousarray(vector["image"][..., ::-1]))

    np.testing.assert_allclose(rows_of(found), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", TRAINED)
def test_a_trained_model_gives_its_own_predictors_boxes(folder, bccd, name, backend):
    with Detector(folder / f"{name}.onnx", backend=backend) as detector:
        assert detector.names == ("Platelets", "RBC", "WBC")
        for image, expected in reference(folder, name)["detections"].items():
            found = detector(next(bccd.rglob(image)))
            np.testing.assert_allclose(rows_of(found), expected, rtol=0, atol=2e-3)  # 3 decimals


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", TRAINED)
def test_a_trained_model_keeps_its_ap(folder, bccd, name, backend):
    metrics = evaluate(folder / f"{name}.onnx", bccd, split="val", backend=backend)

    assert metrics.ap == pytest.approx(reference(folder, name)["ap"], abs=0.01)


@pytest.mark.parametrize("name", [*UPSTREAM, *TRAINED])
def test_each_file_builds_an_engine(folder, options, name, tmp_path):
    exported = export(folder / f"{name}.onnx", "trt", out=tmp_path / "model.engine", **options)

    assert not exported.parity.failed
    assert exported.path.stat().st_size > 100_000
    assert inspect(exported.path).manifest.nms_free == (name == "yolo26-nmsfree")


def test_yolov8_passes_the_int8_gate(folder, bccd, tmp_path):
    exported = export(folder / "yolov8.onnx", precision="int8", data=bccd, out=tmp_path / "8.onnx")

    gate = (record := exported.manifest.quantisation).gates[0]
    assert (gate.metric, gate.limit, gate.passed) == ("ap", 0.01, True)
    assert exported.parity.passed
    assert record.share > 0.5


def test_an_fp16_export_still_decodes_in_fp32(folder, tmp_path):
    exported = export(folder / "yolov8.onnx", precision="fp16", out=tmp_path / "half.onnx")

    view = OnnxView(onnx.load(exported.path))
    (softmax,) = (node for node in view.graph.node if node.op_type == "Softmax")
    assert view.is_float(softmax.output[0])


@pytest.mark.parametrize("layout", ["decoded", "nms", "deepstream", "frigate"])
def test_an_export_keeps_the_boxes_names_and_licence(folder, bccd, tmp_path, layout):
    source, image = folder / "yolo26-nmsfree.onnx", next(bccd.rglob("BloodImage_00014.jpg"))

    exported = export(source, layout=layout, out=tmp_path / "ours.onnx")

    with Detector(source) as theirs, Detector(exported.path) as ours:
        assert_same_boxes(ours(image), theirs(image))
        assert ours.names == theirs.names
    assert "AGPL-3.0" in str(inspect(exported.path))
