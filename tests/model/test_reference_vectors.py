"""Outputs that the original implementations gave, met by PyTorch and by our ONNX files."""

import runpy
from typing import NamedTuple

import numpy as np
import pytest
import torch

from tests.model.samples import run
from yoloship.artefact.onnx_session import open_session
from yoloship.artefact.options import ModelOptions
from yoloship.export.onnx.writer import to_onnx
from yoloship.export.tensorrt import build_plan
from yoloship.model.graph import Model
from yoloship.model.load import load_model
from yoloship.model.passes.fuse import fuse
from yoloship.runtime.decode import decode, decode_all
from yoloship.runtime.detections import Settings
from yoloship.runtime.nms import nms
from yoloship.workflows.evaluate import evaluate

UPSTREAM = ["custom", "yolov7-deploy", "yolov7-fused", "yolov7-tiny", "yolov7-tiny-1class"]
UPSTREAM += ["yolov7-tiny-torch1", "yolov7-training", "yolov7-w6"]
FULL_WIDTH = ["bubbliiiing-l", "bubbliiiing-x", "wongkinyiu-yolov7", "wongkinyiu-yolov7-tiny"]
DARKNET = ["yolov3", "yolov3-tiny", "yolov3-spp", "yolov4-tiny", "yolov7-tiny"]
VECTORS = [
    *(f"wongkinyiu/{name}" for name in UPSTREAM),
    *(f"full_width/{name}" for name in FULL_WIDTH),
    *(f"darknet/{name}" for name in DARKNET),
]


class Vector(NamedTuple):
    model: Model
    images: np.ndarray
    expected: dict

    def check_raw(self, maps, prefix="raw"):
        for raw, stride in zip(maps, self.expected["strides"], strict=True):
            relative = 0 if self.model.darknet else 1e-3
            np.testing.assert_allclose(raw, self.expected[f"{prefix}_{stride}"], relative, 1e-3)

    def check_decoded(self, rows):
        expected = self.expected["decoded"]
        if not self.model.darknet:
            np.testing.assert_allclose(rows, expected, rtol=1e-3, atol=1e-3)
            return
        np.testing.assert_allclose(rows[:, :2], expected[:, :2], rtol=0, atol=5e-3)
        np.testing.assert_allclose(rows[:, 2:4], expected[:, 2:4], rtol=1e-3, atol=0)
        np.testing.assert_allclose(rows[:, 4:], expected[:, 4:], rtol=0, atol=2e-4)


def open_vector(shared, name, scratch):
    reference, (family, stem) = shared / "reference", name.split("/")
    expected = dict(np.load(reference / f"{name}.npz"))
    height, width, _ = expected["image"].shape
    path, cfg = reference / f"{name}.pt", None
    if family == "full_width":
        state = runpy.run_path(reference / "rebuild.py")["build"](reference / f"{name}.json")
        torch.save(state, path := scratch / "model.pth")
    elif family == "darknet":
        (cfg,) = (shared / "data/darknet_cfg").glob(f"*/{stem}.cfg")
        make = runpy.run_path(reference / "darknet/make_weights.py")["make"]
        (path := scratch / "model.weights").write_bytes(make(cfg))
    model = load_model(path, ModelOptions(size=f"{width}x{height}", cfg=cfg))
    if path.parent == scratch:
        path.unlink()
    images = (expected["image"] / 255).astype(np.float32).transpose(2, 0, 1)[None]
    return Vector(model, np.ascontiguousarray(images), expected)


# One test a vector, since making and opening the large ones takes longer than checking them.
@pytest.mark.parametrize("name", VECTORS)
def test_pytorch_and_onnx_meet_the_vector_and_an_engine_builds(shared, tmp_path, name):
    vector = open_vector(shared, name, tmp_path)
    model, images, expected = vector
    levels = model.manifest.levels
    assert [level.stride for level in levels] == expected["strides"].tolist()
    np.testing.assert_array_equal([level.anchors for level in levels], expected["anchors"])

    maps = run(model, images)
    vector.check_raw(maps[: len(levels)])
    vector.check_decoded(decode_all([raw[0] for raw in maps[: len(levels)]], model.manifest))
    if f"aux_{levels[0].stride}" in expected:
        vector.check_raw(maps[len(levels) :], "aux")

    fused = fuse(model)
    heads = to_onnx(fused)
    vector.check_raw(open_session(heads, name).run(None, {"images": images}))
    (rows,) = open_session(to_onnx(fused, "decoded"), name).run(None, {"images": images})
    vector.check_decoded(rows[0])
    weight_bytes = sum(value.nbytes for value in fused.weights.values())
    assert len(build_plan(heads.SerializeToString(), fused.manifest)) > weight_bytes / 2


@pytest.mark.parametrize("name", UPSTREAM)
def test_detections_equal_upstreams(shared, tmp_path, name):
    model, images, expected = open_vector(shared, f"wongkinyiu/{name}", tmp_path)
    maps = [raw[0] for raw in run(fuse(model), images)]

    kept = nms(decode(maps, model.manifest, Settings()), Settings())

    assert model.manifest.score_rule == ("objectness" if "1class" in name else "product")
    found = np.column_stack([kept.xyxy, kept.score, kept.class_id])
    np.testing.assert_allclose(found, expected["detections"], rtol=1e-3, atol=1e-3)


def test_a_yaml_builds_the_very_graph_of_the_checkpoint_trained_from_it(shared):
    described, trained = (
        load_model(shared / f"reference/wongkinyiu/custom.{suffix}") for suffix in ("yaml", "pt")
    )

    assert described.graph == trained.graph
    assert described.manifest.levels == trained.manifest.levels


@pytest.mark.parametrize(("name", "ap"), [("1.1", 0.1518), ("1.1-xl", 0.2298)])
def test_trained_darknet_models_keep_their_accuracy(shared, name, ap):
    weights = shared / f"data/darknet_yolo_fastest/yolo-fastest-{name}.weights"

    metrics = evaluate(weights, shared / "data/coco_val80_json")

    assert metrics.ap == pytest.approx(ap, abs=0.005)


@pytest.mark.parametrize(("split", "ap"), [("val", 0.4693), ("test", 0.4399)])
def test_a_trained_upstream_model_keeps_its_accuracy(shared, split, ap):
    weights = shared / "reference/trained/yolov7-tiny-bccd.pt"

    metrics = evaluate(weights, shared / "data/bccd_voc", size=256, split=split)

    assert metrics.ap == pytest.approx(ap, abs=0.01)
