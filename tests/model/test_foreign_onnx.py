import numpy as np
import onnx
import onnx.parser
import pytest

from tests.model.samples import write_text
from yoloship import Detector
from yoloship.artefact.manifest import BatchRange
from yoloship.artefact.options import NO_OPTIONS, ModelOptions
from yoloship.artefact.reader import open_onnx
from yoloship.errors import ModelError
from yoloship.export import export
from yoloship.workflows import inspect

DECODE = """
    logits = Conv <strides = [8, 8]> (images, kernel)
    flat = Reshape (logits, shape)
    raw = Transpose <perm = [0, 2, 1]> (flat)
    activated = Sigmoid (raw)
    scaled = Mul (activated, gains)
    output = Add (scaled, grid)
"""


def write_onnx(
    folder, images="float[1,3,32,64] images", outputs=None, body=DECODE, fields=7, rows=32
):
    """One level, with a constant grid of `rows` cells as in upstream's files."""
    kind = images.partition("[")[0]
    outputs = outputs or f"{kind}[1,{rows},{fields}] output"
    header = '<ir_version: 8, opset_import: ["" : 13]>'
    proto = onnx.parser.parse_model(f"{header} g ({images}) => ({outputs}) {{{body}}}")
    dtype = np.float16 if kind == "float16" else np.float32
    grid = np.zeros((1, rows, fields))
    grid[0, :, 1], grid[0, :, 0] = (np.array(np.divmod(np.arange(rows), 8)) - 0.5) * 8
    constants = {
        "kernel": np.random.default_rng(0).normal(0, 0.1, (fields, 3, 8, 8)).astype(dtype),
        "shape": np.array([0, fields, -1]),
        "gains": np.array([16, 16, 9, 9] + [1] * (fields - 4), dtype),
        "grid": grid.astype(dtype),
    }
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in constants.items())
    onnx.save(proto, folder / "theirs.onnx")
    return folder / "theirs.onnx"


def test_the_decoded_output_is_kept_and_described(tmp_path):
    path = write_onnx(tmp_path, outputs="float[1,7,4,8] logits, float[1,32,7] output")
    names = write_text(tmp_path / "names.txt", "cat\ndog")

    proto, manifest, _ = open_onnx(path, ModelOptions(names=names))

    assert [value.name for value in proto.graph.output] == ["output"]
    assert (manifest.layout, manifest.levels, manifest.names) == ("decoded", (), ("cat", "dog"))
    assert (str(manifest.canvas), manifest.batch) == ("64x32", BatchRange(1, 1, 1))


def test_one_class_scores_by_objectness(tmp_path):
    assert open_onnx(write_onnx(tmp_path, fields=6), NO_OPTIONS)[1].score_rule == "objectness"


def test_dynamic_axes_are_fixed_to_a_size_at_which_the_file_runs(tmp_path):
    path = write_onnx(tmp_path, "float[batch,3,height,width] images", "float[batch,a,y] output")

    _, manifest, _ = open_onnx(path, ModelOptions(size="64x32"))

    assert manifest.batch.dynamic
    assert manifest.output_shapes == [(32, 7)]
    with pytest.raises(ModelError, match=r"does not run at size 640x640.*--size"):
        open_onnx(path, NO_OPTIONS)


# The export is FP32, so it differs from a float16 file by that type's step below 64 pixels.
@pytest.mark.parametrize(("kind", "pixels"), [("float", 1e-3), ("float16", 2**-5)])
def test_an_adopted_file_detects_and_exports_with_the_same_boxes(tmp_path, kind, pixels):
    path = write_onnx(tmp_path, f"{kind}[1,3,32,64] images")
    image = np.random.default_rng(0).integers(0, 256, (32, 64, 3), np.uint8)

    export(path, "onnx", out=tmp_path / "ours.onnx")

    with Detector(path) as theirs, Detector(tmp_path / "ours.onnx") as ours:
        expected, found = theirs(image, conf=0.1), ours(image, conf=0.1)
    assert len(expected) > 0
    np.testing.assert_allclose(found.xyxy, expected.xyxy, atol=pixels)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"outputs": "float[1,32,7] activated"}, "undecoded"),
        ({"outputs": "float[1,32,7] scaled"}, "undecoded"),
        ({"outputs": "float[1,32,7] raw"}, "still logits"),
        ({"outputs": "float[1,7,4,8] logits"}, "raw heads"),
        ({"outputs": "float[1,32,7] output, float[1,32,8,16] masks"}, "segmentation model"),
        ({"body": DECODE.replace("activated, gains", "activated, raw")}, "pose"),
        ({"body": "x = Add (images, images)" + DECODE.replace("images", "x")}, "rescales"),
        ({"images": "float[1,32,64,3] images"}, r"one float image \[batch, 3, height, width\]"),
    ],
)
def test_other_graphs_are_refused_by_name(tmp_path, changes, message):
    with pytest.raises(ModelError, match=f"theirs.onnx: .*{message}"):
        open_onnx(write_onnx(tmp_path, **changes), NO_OPTIONS)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"size": 64}, "size 64x32 only"), ({"anchors": "a.txt"}, "--anchors does not apply")],
)
def test_options_that_disagree_with_the_file_are_refused(tmp_path, options, message):
    with pytest.raises(ModelError, match=message):
        open_onnx(write_onnx(tmp_path), ModelOptions(**options))


@pytest.mark.parametrize(
    ("whole", "damaged"),
    [
        (b"flat", b"fl\xfft"),
        (b"\x08\x01\x12\x10", b"\x08\x40\x12\x10"),
        (b"\n\x00\x10\r", b"\n\x02no"),
    ],
    ids=["name", "type", "operator set"],
)
def test_a_damaged_file_that_still_parses_is_refused(tmp_path, whole, damaged):
    path = write_onnx(tmp_path)
    path.write_bytes(path.read_bytes().replace(whole, damaged))

    with pytest.raises(ModelError, match=r"theirs\.onnx: damaged"):
        inspect(path)
