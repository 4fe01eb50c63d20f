"""Small graphs with each kind of ending that exporters write, and with some that must not open."""

import cv2
import numpy as np
import onnx
import onnx.parser
import pytest

from tests.model import test_foreign_onnx as anchored
from tests.model.samples import write_text
from tests.support import assert_same_boxes, iou, slow_nms
from yoloship import Detector
from yoloship.artefact.foreign_onnx import probe
from yoloship.artefact.manifest import Canvas
from yoloship.artefact.onnx_session import open_session
from yoloship.artefact.options import ModelOptions
from yoloship.artefact.reader import open_onnx, read_manifest
from yoloship.errors import ModelError
from yoloship.export import export
from yoloship.runtime.detections import Settings
from yoloship.runtime.probe import structured_picture

IMAGE = np.random.default_rng(0).integers(0, 256, (32, 64, 3), np.uint8)
BINS, CELLS = 8, 32
SEPARATE = """
    sides = Reshape (box_map, box_shape)
    logits = Reshape (class_map, class_shape)
"""
JOINED = """
    both = Concat <axis = 1> (box_map, class_map)
    flat = Reshape (both, both_shape)
    sides, logits = Split <axis = 1> (flat, both_parts)
"""
NETWORK = """
    box_map = Conv <strides = [8, 8]> (images, box_kernel)
    class_map = Conv <strides = [8, 8]> (images, class_kernel)
    FLATTEN
    scores = Sigmoid (logits)
    by_side = Reshape (sides, bin_shape)
    by_bin = Transpose <perm = [0, 2, 1, 3]> (by_side)
    shares = Softmax <axis = 1> (by_bin)
    means = Conv (shares, steps)
    distances = Reshape (means, side_shape)
    before, after = Split <axis = 1> (distances, halves)
    low = Sub (points, before)
    high = Add (points, after)
    in_cells = Concat <axis = 1> (low, high)
    corners = Mul (in_cells, stride)
    sums = Add (low, high)
    centres = Mul (sums, half)
    sizes = Sub (high, low)
    sized = Concat <axis = 1> (centres, sizes)
    boxes = Mul (sized, stride)
"""
TABLE = "output = Concat <axis = 1> (boxes, scores)"
BEST_CLASS = """
    table = Concat <axis = 1> (corners, scores)
    rows = Transpose <perm = [0, 2, 1]> (table)
    xyxy, classes = Split <axis = 2> (rows, table_parts)
    best = ReduceMax <axes = [2]> (classes)
    index = ArgMax <axis = 2> (classes)
    id = Cast <to = 1> (index)
"""
ALL_ROWS = BEST_CLASS + "output = Concat <axis = 2> (xyxy, best, id)"
RANKED = BEST_CLASS + "top, order = TopK <axis = 1> (best, few)\n"
TOP_ROWS = RANKED + "output = Gather <axis = 1> (xyxy, order)"
WITH_NMS = (
    RANKED
    + """
    by_class = Transpose <perm = [0, 2, 1]> (top)
    output = NonMaxSuppression (xyxy, by_class, few)
"""
)


def weights(classes):
    random = np.random.default_rng(1)
    return (random.normal(0, 0.1, (count, 3, 8, 8)) for count in (4 * BINS, classes))


def write_anchor_free(
    folder, ending=TABLE, classes=3, flatten=SEPARATE, images="float[1,3,32,64]", **metadata
):
    header = '<ir_version: 8, opset_import: ["" : 13]>'
    kind, body = images.partition("[")[0], NETWORK.replace("FLATTEN", flatten) + ending
    text = f"{header} g ({images} images) => ({kind}[a,b,c] output) {{{body}}}"
    proto = onnx.parser.parse_model(text)
    box_kernel, class_kernel = weights(classes)
    floats = {
        "box_kernel": box_kernel,
        "class_kernel": class_kernel,
        "steps": np.arange(BINS).reshape(1, BINS, 1, 1),
        "points": np.indices((4, 8))[::-1].reshape(1, 2, -1) + 0.5,
        "stride": 8,
        "half": 0.5,
        "canvas": np.reshape([64, 32] * 2, (1, 4, 1)),
    }
    integers = {
        "box_shape": [0, 4 * BINS, -1],
        "class_shape": [0, classes, -1],
        "both_shape": [0, 4 * BINS + classes, -1],
        "both_parts": [4 * BINS, classes],
        "bin_shape": [0, 4, BINS, -1],
        "side_shape": [0, 4, -1],
        "halves": [2, 2],
        "table_parts": [4, classes],
        "few": [5],
    }
    for values, dtype in (floats, "f2" if kind == "float16" else "f4"), (integers, "i8"):
        proto.graph.initializer.extend(
            onnx.numpy_helper.from_array(np.array(value, dtype), name)
            for name, value in values.items()
        )
    onnx.helper.set_model_props(proto, metadata)
    onnx.save(proto, folder / "theirs.onnx")
    return folder / "theirs.onnx"


def slow_candidates(classes):
    """(box, score, class) for every class of every cell, from the weights alone."""
    box_kernel, class_kernel = weights(classes)
    for row, column in np.ndindex(4, 8):
        patch = IMAGE[8 * row :, 8 * column :, ::-1][:8, :8].transpose(2, 0, 1) / 255
        shares = np.exp((box_kernel * patch).sum(axis=(1, 2, 3))).reshape(4, BINS)
        distances = shares @ np.arange(BINS) / shares.sum(axis=1)
        box = 8 * (np.tile([column, row], 2) + 0.5 + distances * [-1, -1, 1, 1])
        for class_id, logit in enumerate((class_kernel * patch).sum(axis=(1, 2, 3))):
            yield box, 1 / (1 + np.exp(-logit)), class_id


def assert_right_boxes(path, classes=3, suppressed=True, backend="onnxruntime"):
    kept = slow_nms(slow_candidates(classes), Settings(iou=0.45 if suppressed else 1))
    boxes, scores, class_ids = zip(*(each for each in kept if each[1] > 0.1), strict=True)
    with Detector(path, backend=backend) as detector:
        found = detector(IMAGE, conf=0.1, multi_label=True)
    assert found.class_id.tolist() == list(class_ids)
    np.testing.assert_allclose(found.score, scores, rtol=0, atol=1e-5)
    np.testing.assert_allclose(found.xyxy, np.clip(boxes, 0, [64, 32] * 2), rtol=0, atol=1e-3)


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
@pytest.mark.parametrize(
    "changes",
    [
        pytest.param({}, id="centres"),
        pytest.param({"ending": TABLE.replace("boxes", "corners")}, id="corners"),
        pytest.param({"flatten": JOINED}, id="heads joined first"),
        pytest.param({"ending": ALL_ROWS}, id="corners, score, class"),
        pytest.param({"ending": WITH_NMS, "end2end": "True"}, id="its own NMS"),
        pytest.param({"ending": TOP_ROWS, "end2end": "False"}, id="ranked, but needs NMS"),
        pytest.param({"images": "float[n,3,h,w]", "imgsz": "[32, 64]"}, id="dynamic"),
        pytest.param({"classes": 1}, id="one class"),
        pytest.param({"classes": 2}, id="six fields"),
        pytest.param({"classes": CELLS - 4}, id="square table"),
    ],
)
def test_an_anchor_free_file_gives_the_boxes_of_its_weights(tmp_path, changes, backend):
    path = write_anchor_free(tmp_path, **changes)

    assert_right_boxes(path, changes.get("classes", 3), backend=backend)


def test_the_class_head_is_found_when_the_box_head_is_as_wide(tmp_path):
    assert len(read_manifest(write_anchor_free(tmp_path, classes=4 * BINS)).names) == 4 * BINS


@pytest.mark.parametrize(
    "changes", [{"ending": TOP_ROWS}, {"end2end": "True"}], ids=["by graph", "by metadata"]
)
def test_an_nms_free_model_keeps_overlapping_boxes(tmp_path, changes):
    assert_right_boxes(write_anchor_free(tmp_path, **changes), suppressed=False)


def test_an_nms_free_model_suppresses_where_agnostic_asks(tmp_path):
    with Detector(write_anchor_free(tmp_path, TOP_ROWS)) as detector:
        assert 0 < len(detector(IMAGE, agnostic=True)) < len(detector(IMAGE))


def test_host_layouts_keep_an_nms_free_models_boxes(tmp_path):
    path = write_anchor_free(tmp_path, TOP_ROWS)
    images = (IMAGE[None, ..., ::-1].transpose(0, 3, 1, 2) / 255).astype(np.float32)

    final, deepstream = (export(path, layout=layout) for layout in ("nms", "deepstream"))

    count, boxes, *_ = open_session(onnx.load(final.path), path).run(None, {"images": images})
    with Detector(path) as detector:
        assert count.item() == len(detector(IMAGE))
    assert max(iou(boxes[0, 0], other) for other in boxes[0, 1:]) > 0.45
    assert "cluster-mode=4" in deepstream.side_files[1].read_text()


def test_an_fp16_file_detects_and_exports(tmp_path):
    path = write_anchor_free(tmp_path, images="float16[1,3,32,64]")

    exported = export(path, precision="fp32", out=tmp_path / "ours.onnx")

    with Detector(path) as theirs, Detector(exported.path) as ours:
        assert theirs.manifest.precision == "fp16"
        found = ours(IMAGE)
        assert len(found) > 0
        assert_same_boxes(found, theirs(IMAGE))


def test_nodes_may_come_in_any_order(tmp_path):
    proto = onnx.load(path := write_anchor_free(tmp_path, ALL_ROWS))
    proto.graph.node.reverse()
    onnx.save(proto, path)

    assert_right_boxes(path)


def test_a_cycle_is_refused(tmp_path):
    with pytest.raises(ModelError, match="damaged: its graph has a cycle"):
        open_onnx(write_anchor_free(tmp_path, TABLE.replace("scores", "output")))


ATTENTION = """
    mixed = Conv (images, mix)
    gain = Constant <value = float {0.5}> ()
    first, second, third = Split <axis = 1, split = [1, 1, 1]> (mixed)
    turned = Transpose <perm = [0, 1, 3, 2]> (second)
    likeness = MatMul (first, turned)
    softened = Mul (likeness, gain)
    attention = Softmax <axis = 3> (softened)
    attended = MatMul (attention, third)
    features = Concat <axis = 1> (first, second, attended)
"""


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_an_opset_12_file_with_attention_and_constant_nodes_is_narrowed(tmp_path, precision):
    body = ATTENTION + anchored.DECODE.replace("images", "features")
    proto = onnx.load(path := anchored.write_onnx(tmp_path, body=body))
    mix = np.eye(3, dtype="f")[..., None, None] / 2
    proto.graph.initializer.append(onnx.numpy_helper.from_array(mix, "mix"))
    proto.opset_import[0].version = 12
    onnx.save(proto, path)
    (photos := tmp_path / "photos").mkdir()
    for variant in range(48):
        cv2.imwrite(str(photos / f"{variant}.png"), structured_picture(Canvas(64, 32), variant))
    gate = {"data": photos, "max_loss": 0.95} if precision == "int8" else {}

    exported = export(path, precision=precision, **gate)

    assert exported.parity.passed
    assert exported.manifest.precision == precision


def test_a_file_is_recognised_without_onnx_runtime(tmp_path, monkeypatch):
    expected = read_manifest(path := write_anchor_free(tmp_path))
    monkeypatch.setattr(probe, "find_spec", lambda name: None)
    monkeypatch.delattr("yoloship.artefact.onnx_session.open_session")

    assert read_manifest(path) == expected


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        pytest.param(TABLE.replace("boxes", "distances"), "undecoded", id="distances"),
        pytest.param(TABLE.replace("boxes", "sized"), "undecoded", id="in cells"),
        pytest.param(
            "part = Div (boxes, canvas)" + TABLE.replace("boxes", "part"), "fractions", id="0 to 1"
        ),
        pytest.param(
            "part = Div (corners, canvas)" + ALL_ROWS.replace("corners", "part"),
            "fractions",
            id="0 to 1, with the best class",
        ),
        pytest.param(
            "mixed = Concat <axis = 1> (low, sizes) corner = Mul (mixed, stride)"
            + TABLE.replace("boxes", "corner"),
            "another order",
            id="corner and size",
        ),
        pytest.param(TABLE.replace("scores", "logits"), "still logits", id="logits"),
        pytest.param(TABLE.replace("scores", "scores, low"), "pose", id="key points"),
        pytest.param(TABLE.replace("boxes, scores", "scores, boxes"), "not boxes", id="order"),
        pytest.param(
            "shared = Softmax <axis = 1> (logits)" + TABLE.replace("scores", "shared"),
            "not boxes",
            id="softmax",
        ),
        pytest.param(
            "best = ArgMax <axis = 1> (scores) id = Cast <to = 1> (best)"
            + TABLE.replace("scores", "id"),
            "one table",
            id="no table inside",
        ),
    ],
)
def test_other_endings_are_refused(tmp_path, ending, message):
    with pytest.raises(ModelError, match=f"theirs.onnx: not recognised: .*{message}"):
        open_onnx(write_anchor_free(tmp_path, ending))


@pytest.mark.parametrize("task", ["pose", "segment", "obb", "classify"])
def test_other_tasks_are_refused_by_name(tmp_path, task):
    with pytest.raises(ModelError, match=f"its task is '{task}'"):
        open_onnx(write_anchor_free(tmp_path, task=task))


@pytest.mark.parametrize("names", ["{2: 'c', 0: 'a', 1: \"it's\"}", "['a', \"it's\", 'c']"])
def test_names_come_from_the_metadata(tmp_path, names):
    assert read_manifest(write_anchor_free(tmp_path, names=names)).names == ("a", "it's", "c")


@pytest.mark.parametrize("names", ["{0: 'a'}", "{1: 'a', 2: 'b', 3: 'c'}", "print(1)", "[" * 999])
def test_names_that_do_not_fit_are_refused_until_others_are_given(tmp_path, names):
    path = write_anchor_free(tmp_path, names=names)
    given = ModelOptions(names=write_text(tmp_path / "names.txt", "x\ny\nz"))

    with pytest.raises(ModelError, match=r"does not name its 3 classes.*--names"):
        read_manifest(path)
    assert read_manifest(path, given).names == ("x", "y", "z")


def test_only_an_unedited_file_describes_another_tools_plan(tmp_path):
    plan = write_text(tmp_path / "theirs.engine", "a plan")

    assert read_manifest(plan, ModelOptions(manifest=anchored.write_onnx(tmp_path))).cells == CELLS
    with pytest.raises(ModelError, match="cannot describe a plan"):
        read_manifest(plan, ModelOptions(manifest=write_anchor_free(tmp_path, ALL_ROWS)))


RAW = """
    logits = Conv <strides = [8, 8]> (images, kernel)
    five = Constant <value = int64[5] {1, 1, 7, 4, 8}> ()
    split = Reshape (logits, five)
    maps = Transpose <perm = [0, 1, 3, 4, 2]> (split)
    activated = Sigmoid (maps)
"""


def test_raw_maps_need_the_right_count_of_anchors(tmp_path):
    path = anchored.write_onnx(tmp_path, outputs="float[1,1,4,8,7] maps", body=RAW)

    def with_anchors(text):
        return read_manifest(path, ModelOptions(anchors=write_text(tmp_path / "a.txt", text)))

    with pytest.raises(ModelError, match=r"raw heads.*--anchors"):
        read_manifest(path)
    with pytest.raises(ModelError, match="4 numbers, but the model needs 2"):
        with_anchors("1,2,3,4")
    (level,) = with_anchors("10,13").levels
    assert (level.stride, level.anchors) == (8, ((10, 13),))


@pytest.mark.parametrize("outputs", ["float[1,1,4,8,7] activated", "float[1,1,7,4,8] split"])
def test_maps_that_are_not_upstreams_logits_are_refused(tmp_path, outputs):
    path = anchored.write_onnx(tmp_path, outputs=outputs, body=RAW)

    with pytest.raises(ModelError, match="not logits"):
        read_manifest(path, ModelOptions(anchors=write_text(tmp_path / "a.txt", "10,13")))
