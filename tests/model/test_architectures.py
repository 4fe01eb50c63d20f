import math

import numpy as np
import pytest

from tests.model.samples import lively, run
from yoloship.artefact.options import ModelOptions
from yoloship.errors import ModelError
from yoloship.model.architectures import ARCHITECTURES, build_model, describe
from yoloship.model.graph import count_parameters, multiply_adds, weight_shapes
from yoloship.model.load import load_model
from yoloship.model.passes.fuse import fuse

# Parameters as built and fused, input size, and GFLOPs fused and as built, for 80 classes.
PUBLISHED = {
    "yolov7-tiny": (6_228_762, 6_219_709, 640, 13.70, 13.70),
    "yolov7-tiny-silu": (6_228_762, 6_219_709, 640, 13.70, 13.70),
    "yolov7": (37_622_682, 36_905_341, 640, 104.51, 105.77),
    "yolov7x": (71_347_394, 71_311_741, 640, 189.67, 189.67),
    "yolov7-w6": (82_312_436, 70_394_300, 1280, 359.72, 420.11),
    "yolov7-e6": (111_898_292, 97_202_940, 1280, 514.43, 588.09),
    "yolov7-d6": (154_709_364, 133_757_052, 1280, 701.74, 806.06),
    "yolov7-e6e": (166_408_884, 151_687_420, 1280, 842.18, 915.85),
    "bubbliiiing-l": (37_620_125, 36_905_341, 640, 104.51, 105.77),
    "bubbliiiing-x": (71_344_389, 71_311_741, 640, 189.67, 189.67),
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_built_in_models_have_the_published_sizes(name):
    model = describe(name)
    for key, shape in weight_shapes(model.graph, model.manifest.canvas).items():
        model.weights[key] = np.broadcast_to(np.float32(1), shape)  # only sizes matter
    fused = fuse(model)

    gflops = [round(2e-9 * sum(multiply_adds(form).values()), 2) for form in (fused, model)]
    found = count_parameters(model), count_parameters(fused), model.manifest.canvas.width, *gflops
    assert found == PUBLISHED[name]


def test_e6e_auxiliary_heads_read_the_second_elan_before_its_shortcut():
    nodes = {node.name: node for node in describe("yolov7-e6e").graph.nodes}

    sources = [nodes[f"model.{index}.conv"].inputs[0] for index in range(261, 265)]

    assert sources == ["model.186.act", "model.161.act", "model.136.act", "model.112.cv7.act"]


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_fusion_keeps_the_outputs_of_every_variant(name):
    model = lively(build_model(name, ["a", "b"], width=0.125))

    for fused, unfused in zip(run(fuse(model)), run(model), strict=False):
        np.testing.assert_allclose(fused, unfused, rtol=1e-3, atol=1e-3)


def test_a_built_in_model_takes_its_classes_from_the_names_file(tmp_path):
    (names := tmp_path / "names.txt").write_bytes("\ufeffchat\r\n\r\n  chien é \r\n".encode())

    model = load_model("YOLOv7-tiny", ModelOptions(names=names, size="320x192"))

    assert model.manifest.names == ("chat", "chien é")
    assert model.weights["model.77.m.0.bias"].shape == (21,)
    assert str(model.manifest.canvas) == "320x192"


@pytest.mark.parametrize("width", [0, -1, 5, math.nan])
def test_an_absurd_width_is_refused(width):
    with pytest.raises(ModelError, match="width multiplier"):
        build_model("yolov7-tiny", width=width)


def test_a_size_that_the_strides_do_not_divide_is_refused_with_one_that_they_do():
    with pytest.raises(ModelError, match="multiples of 64, such as 128x128"):
        load_model("yolov7-w6", ModelOptions(size=96))
