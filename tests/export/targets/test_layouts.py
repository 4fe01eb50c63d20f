"""Each layout, read as its host reads it, gives `Detector`'s boxes under that host's rules."""

import os

import numpy as np
import onnx
import pytest
from onnx.numpy_helper import from_array, to_array

from tests.export.targets import readers
from tests.export.targets.readers import assert_detectors_boxes
from tests.model import test_foreign_onnx as foreign
from tests.runtime.toy import changed, picture, toy_model, write_checkpoint, write_picture
from tests.support import LEVELS, assert_same_boxes
from yoloship import Detector
from yoloship.artefact.manifest import Manifest
from yoloship.artefact.reader import open_onnx, read_manifest
from yoloship.artefact.records import TOP_K_LIMIT, FrozenNms, Host
from yoloship.errors import ModelError, ParityError, YoloshipError
from yoloship.export import api, export, parity
from yoloship.export.targets.deployment import Deployment
from yoloship.export.tensorrt import build_plan
from yoloship.runtime.backends.tensorrt_library import installed_flavours
from yoloship.runtime.images import load_image
from yoloship.workflows import inspect

LAYOUTS = ["nms", "deepstream", "frigate"]
IMAGES = [picture(variant, 150, 100) for variant in range(3, 6)]
DARKNET = tuple(changed(level, size_rule="exp", scale_xy=1.05) for level in LEVELS)
FAMILIES = {
    "yolov7": {},
    "darknet": {"levels": DARKNET, "resize": "stretch"},
    "one class": {"names": ("cell",), "score_rule": "objectness"},
}


def assert_host_agrees(exported, reference, images=IMAGES):
    """`reference` is a model for `Detector`, which is given what the host would feed."""
    manifest, config = exported.manifest, exported.side_files[-1]
    images, width, height = images[: manifest.batch.max], *manifest.input_shape[:0:-1]
    backend = "onnxruntime" if manifest.quantisation else "auto"  # INT8 must round as in the host
    with Detector(reference, size=manifest.canvas, backend=backend) as detector:
        if frozen := manifest.host.nms:
            found = readers.nms_client(exported.path, images, manifest)
            limits = {"conf": frozen.conf, "iou": frozen.iou, "max_candidates": TOP_K_LIMIT}
            expected = detector(images, max_detections=frozen.max_detections, **limits)
        elif manifest.host.layout == "frigate":
            side = 2 * min(width, height)  # its crops have the canvas's shape
            crop = np.ascontiguousarray(
                np.tile(images[0], (2, 2, 1))[:side, : side * width // height]
            )
            found = [readers.frigate(config, crop)]
            expected = detector([crop], conf=0.4, iou=0.4, agnostic=True, max_detections=20)
        else:
            found = readers.deepstream(config, images)
            if manifest.resize == "letterbox":  # pad with black first, as DeepStream does
                pairs = [readers.fitted(image, width, height, True, 0) for image in images]
                padded = [
                    planes.transpose(1, 2, 0)[..., ::-1].astype(np.uint8) for planes, _ in pairs
                ]
                expected = detector(padded)
                for boxes, (_, back) in zip(expected, pairs, strict=True):
                    boxes.xyxy[:] = [back(box) for box in boxes.xyxy]
            else:
                expected = detector(images)
    for ours, theirs in zip(found, expected, strict=True):
        assert_detectors_boxes(ours, theirs)


@pytest.fixture
def checkpoint(tmp_path):
    return write_checkpoint(tmp_path, toy_model("64x64"))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("layout", "batch"),
    [
        ("nms", "2"),
        ("nms", "1:2:3"),
        ("deepstream", "2"),
        ("deepstream", "1:2:3"),
        ("frigate", "1"),
    ],
)
def test_a_host_that_knows_only_the_generated_files_finds_detectors_boxes(
    tmp_path, family, layout, batch
):
    source = write_checkpoint(tmp_path, toy_model("64x48", **FAMILIES[family]))

    exported = export(source, layout=layout, batch=batch)

    assert exported.path == tmp_path / f"model-{layout}.onnx"
    assert_host_agrees(exported, source)
    proto = onnx.load(exported.path)
    onnx.checker.check_model(proto, full_check=True)
    assert {node.domain for node in proto.graph.node} == {""}
    assert proto.ir_version <= 10  # Frigate's ONNX Runtime


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", ["float", "float16"])
def test_another_tools_file_takes_each_layout_though_it_uses_the_hosts_names(
    tmp_path, layout, kind
):
    body = foreign.DECODE.replace("flat", "input").replace("raw", "num_dets")
    theirs = foreign.write_onnx(tmp_path, f"{kind}[1,3,32,64] images", body=body)
    proto = onnx.load(theirs)
    kernel = proto.graph.initializer[0]  # raised, so that scores pass each host's threshold
    kernel.CopyFrom(from_array(to_array(kernel) + 0.02, kernel.name))
    onnx.save(proto, theirs)
    plain = export(theirs, out=tmp_path / "plain.onnx").path

    exported = export(theirs, layout=layout)

    # Unpadded: with no biases, black scores exactly 0.25, which DeepStream keeps and we do not.
    assert_host_agrees(exported, plain, [picture(3, 128, 64)])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_each_layout_wraps_the_very_network_of_a_plain_export(
    checkpoint, tmp_path, monkeypatch, layout, precision
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    options = {"precision": precision}
    if precision == "int8":
        for variant in range(30):
            write_picture(tmp_path / f"photos/{variant}.png", picture(variant))
        options |= {"data": tmp_path / "photos", "max_loss": 0.95}

    exported = export(checkpoint, layout=layout, **options)
    target = exported.manifest.target
    plain = export(checkpoint, layout="decoded", target=target, **options).path

    assert target == (
        None if precision == "fp16" else "tensorrt" if layout == "deepstream" else "cpu"
    )
    assert open_onnx(exported.path)[0].graph == onnx.load(plain).graph
    if target != "tensorrt":  # ONNX Runtime with its optimisations on is no host for those
        assert_host_agrees(exported, plain)
    assert parity(checkpoint, exported.path).passed


@pytest.mark.parametrize("layout", LAYOUTS)
def test_trained_darknet_weights_find_the_same_objects_in_each_host(shared, tmp_path, layout):
    weights = shared / "data/darknet_yolo_fastest/yolo-fastest-1.1.weights"
    plain = export(weights, size=160, out=tmp_path).path
    photos = map(load_image, sorted((shared / "data/coco_val80_json/images").iterdir()))
    with Detector(plain) as detector:
        photo = next(p for p in photos if len(detector(p[:320, :320], conf=0.5)) > 1)

    assert_host_agrees(export(plain, layout=layout), plain, [photo[:320, :320].copy()])


def test_nms_freezes_and_records_its_thresholds_and_pads_with_zeros(cli, checkpoint):
    code, out, _ = cli(
        "export", checkpoint, "--layout", "nms", "--conf", 0.5, "--iou", 0.7, "--max-detections", 7
    )

    assert code == 0
    assert read_manifest(out.strip()).host == Host("nms", FrozenNms(0.5, 0.7, 7))
    assert_host_agrees(
        export(out.strip(), batch="1:2:3", out=checkpoint.with_name("b.onnx")), checkpoint
    )
    empty = export(checkpoint, layout="nms", conf=1).path
    assert not any(a.any() for a in readers.run(empty, np.ones((1, 3, 64, 64)), "images").values())


def test_nms_keeps_within_tensorrts_top_k_on_a_large_canvas(checkpoint):
    exported = export(checkpoint, layout="nms", size=384, conf=0, max_detections=300)

    graph = onnx.load(exported.path).graph
    constants = {tensor.name: to_array(tensor) for tensor in graph.initializer}
    counts = [constants[node.input[1]].item() for node in graph.node if node.op_type == "TopK"]
    assert exported.manifest.cells > 3840
    assert counts == [3840, 300]
    assert exported.parity.passed


@pytest.mark.parametrize("layout", LAYOUTS)
def test_detector_inspect_and_export_read_the_network_inside(checkpoint, layout):
    path = export(checkpoint, layout=layout).path

    plain = export(path, layout="decoded", out=path.with_name("plain.onnx"))

    with Detector(path) as hosted, Detector(checkpoint) as source:
        assert len(source(IMAGES[0])) > 0
        assert_same_boxes(hosted(IMAGES[0]), source(IMAGES[0]))
    assert inspect(path).to_dict()["host"]["layout"] == layout
    assert plain.manifest.host is None
    assert parity(checkpoint, plain.path).passed


@pytest.mark.parametrize(
    ("layout", "right", "wrong"),
    [("nms", "Sub", "Add"), ("deepstream", "ArgMax", "ArgMin"), ("frigate", "Mul", "Max")],
)
def test_a_wrong_last_step_fails_the_export_even_if_the_pictures_hold_nothing(
    checkpoint, monkeypatch, layout, right, wrong
):
    def append_wrongly(deployment, proto, manifest, append=Deployment.append_to):
        append(deployment, proto, manifest)
        next(node for node in reversed(proto.graph.node) if node.op_type == right).op_type = wrong

    monkeypatch.setattr(Deployment, "append_to", append_wrongly)
    nothing = {"conf": 0.9} if layout == "nms" else {}

    with pytest.raises(ParityError, match="do not follow from its boxes"):
        export(checkpoint, layout=layout, **nothing)
    assert list(checkpoint.parent.iterdir()) == [checkpoint]


def test_parity_notices_thresholds_that_are_not_the_manifests(checkpoint):
    exported = export(checkpoint, layout="nms")
    proto = onnx.load(exported.path)
    (entry,) = proto.metadata_props
    entry.value = changed(exported.manifest, host=Host("nms", FrozenNms(0.25, 0.6, 100))).to_json()
    onnx.save(proto, exported.path)

    assert not parity(checkpoint, exported.path).passed


def test_a_threshold_below_the_frozen_one_is_refused():
    host = Host("nms", FrozenNms(0.25, 0.45, 100))

    host.check_conf(0.25)
    with pytest.raises(ModelError, match=r"conf 0.25 frozen.*above the 0.001 asked for"):
        host.check_conf(0.001)


def test_a_manifest_nested_without_end_is_a_plain_error():
    with pytest.raises(ModelError, match="file: unusable manifest"):
        Manifest.from_json('{"x":' + "[" * 200_000, "file")


@pytest.mark.skipif(
    "tensorrt_rtx" not in installed_flavours() and not os.environ.get("CI"),
    reason="needs the trt-rtx extra",
)
class TestWithTensorRtRtx:
    def test_it_refuses_nms_before_any_slow_step(self, checkpoint, monkeypatch):
        monkeypatch.delattr(api, "shaped")

        with pytest.raises(YoloshipError, match="TensorRT-RTX cannot build --layout nms"):
            export(checkpoint, "trt", layout="nms")

    def test_it_builds_the_file_that_deepstream_would_build(self, checkpoint):
        exported = export(checkpoint, layout="deepstream", precision="fp16", batch="1:2:4")

        assert len(build_plan(exported.path.read_bytes(), exported.manifest)) > 1000
