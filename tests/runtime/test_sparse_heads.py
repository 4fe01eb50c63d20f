import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from tests.support import assert_same_boxes, small_model
from yoloship.artefact.manifest import BatchRange, Canvas
from yoloship.artefact.reader import OnnxModel
from yoloship.errors import ModelError
from yoloship.export.onnx.half import convert_to_half
from yoloship.export.onnx.writer import to_onnx
from yoloship.model.passes.fuse import fuse
from yoloship.runtime.backends import open_runner, sparse_heads
from yoloship.runtime.backends.sparse_heads import make_sparse
from yoloship.runtime.detections import Settings
from yoloship.runtime.letterbox import letterbox
from yoloship.runtime.probe import structured_picture
from yoloship.runtime.runner import RunOptions

PICTURES = [structured_picture(Canvas(150, 80), variant) for variant in range(3)]


@pytest.fixture(scope="module")
def model():
    return fuse(small_model("96x64")).with_manifest(batch=BatchRange(2, 2, 4))


@pytest.fixture(scope="module", params=["onnxruntime", "openvino"])
def run(request):
    return RunOptions(request.param)


@pytest.fixture(scope="module")
def runners(model, run):
    sparse = open_runner(file := OnnxModel(to_onnx(model), model.manifest), run)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sparse_heads, "make_sparse", lambda *_: False)
        return sparse, open_runner(file, run)


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(
    "settings", [Settings(0), Settings(0.3, multi_label=True), Settings(0.5), Settings(1)]
)
def test_sparse_heads_give_the_boxes_of_the_whole_maps(runners, settings, count):
    sparse, dense = (runner.detect(PICTURES[:count], settings) for runner in runners)

    assert (len(dense[0]) > 0) == (settings.conf < 1)
    for found, expected in zip(sparse, dense, strict=True):
        assert_same_boxes(found, expected)


def test_sparse_heads_still_give_whole_maps_when_asked(runners, model):
    batch = letterbox(PICTURES, model.manifest)[0]

    for ours, whole in zip(*(runner.run_network(batch) for runner in runners), strict=True):
        np.testing.assert_allclose(ours, whole, atol=1e-5)


@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_an_objectness_that_is_not_finite_is_an_error(model, run, value):
    proto = to_onnx(model)
    bias = next(t for t in proto.graph.initializer if t.name == f"{model.graph.outputs[0]}.bias")
    values = numpy_helper.to_array(bias).copy()
    values[4] = value
    bias.CopyFrom(numpy_helper.from_array(values, bias.name))

    with pytest.raises(ModelError, match="NaN or infinite"):
        open_runner(OnnxModel(proto, model.manifest), run).detect(PICTURES, Settings(0.999))


def test_other_heads_are_left_as_they_are(model):
    convert_to_half(half := to_onnx(model))
    unfused = to_onnx(small_model("96x64"))

    for proto in (half, unfused, to_onnx(model, "decoded")):
        before = onnx.ModelProto.FromString(proto.SerializeToString())
        assert not make_sparse(proto, model.manifest)
        assert proto == before
