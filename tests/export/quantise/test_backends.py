"""One INT8 file on both CPU backends, and edits to it that parity must notice."""

import json
from collections import Counter

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from tests.export.quantise.graphs import network_of
from tests.runtime import toy
from yoloship.artefact.reader import open_onnx
from yoloship.export import export, parity
from yoloship.export.quantise.calibration import calibrate
from yoloship.export.quantise.plan import QuantisationPlan
from yoloship.runtime.backends import open_runner
from yoloship.runtime.probe import probe_input, relative_error
from yoloship.runtime.runner import LITERAL, PLAIN, RunOptions


@pytest.fixture(scope="module")
def exported(checkpoint, photos, tmp_path_factory):
    options = {"data": photos, "max_loss": 0.99, "out": tmp_path_factory.mktemp("int8")}
    return export(checkpoint, precision="int8", layout="decoded", **options)


def quantised(architecture, photos, folder, every=1):
    network, manifest = network_of(architecture, folder)
    layers = network.layers("int8")
    calibration = calibrate(network, manifest, sorted(photos.iterdir())[:2])
    plan = QuantisationPlan(calibration, "int8", "cpu", tuple(set(layers) - set(layers[::every])))
    return network, plan.apply(network, manifest)


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
@pytest.mark.parametrize("every", [1, 2], ids=["whole", "mixed"])
@pytest.mark.parametrize("architecture", ["yolov7-tiny", "yolov7", "residual"])
def test_a_backend_adds_nothing_to_the_files_own_noise(
    photos, checkpoint, architecture, every, backend
):
    network, model = quantised(architecture, photos, checkpoint.parent, every)
    canvases = probe_input(model.manifest)
    exact = open_runner(model._replace(proto=network.proto), PLAIN).run_network(canvases)[0]

    found, literal = (
        open_runner(model, run).run_network(canvases)[0] for run in (RunOptions(backend), LITERAL)
    )

    assert relative_error(found, exact, norm="rms") < 1.5 * relative_error(
        literal, exact, norm="rms"
    )


@pytest.mark.parametrize("architecture", ["yolov7-tiny", "yolov7"])
def test_openvino_stays_on_integers_from_the_pixels_to_the_heads(photos, checkpoint, architecture):
    network, model = quantised(architecture, photos, checkpoint.parent)

    compiled = open_runner(model, RunOptions("openvino"))._network._session._compiled

    steps = [node.get_rt_info() for node in compiled.get_runtime_model().get_ordered_ops()]
    run = Counter(
        (step["layerType"].astype(str), step["runtimePrecision"].astype(str)) for step in steps
    )
    assert run["Convolution", "u8"] == len(network.layers("int8"))
    assert not {kind for kind, _ in run} & {"FakeQuantize", "Pad"}


def test_the_file_holds_on_avx2_where_products_can_saturate(checkpoint, exported, photos):
    arguments = checkpoint, exported.path, "--data", photos, "--backend", "openvino", "--json"

    results = [
        toy.run_cli("parity", *arguments, **isa) for isa in ({}, {"ONEDNN_MAX_CPU_ISA": "AVX2"})
    ]

    own, avx2 = (json.loads(result.stdout)["stages"][-1] for result in results)
    assert avx2["status"] == "passed"
    assert avx2["errors"]["raw"] < 1.2 * own["errors"]["raw"]


def test_the_export_reports_its_speed_beside_fp32s(exported):
    speed = exported.speed

    assert min(speed.int8_ms, speed.fp32_ms) > 0
    assert f"INT8 takes {speed.int8_ms:.3g} ms ({speed.int8_backend})" in str(speed)
    assert "no faster" in str(speed._replace(int8_ms=2 * speed.fp32_ms))


def attribute(op_type, name, value):
    def edit(graph):
        node = [node for node in graph.node if node.op_type == op_type][-1]
        kept = [each for each in node.attribute if each.name != name]
        del node.attribute[:]
        node.attribute.extend([*kept, helper.make_attribute(name, value)])

    return pytest.param(edit, id=f"{op_type}.{name}")


def operator(old, new):
    def edit(graph):
        [node for node in graph.node if node.op_type == old][-1].op_type = new

    return pytest.param(edit, id=f"{old}_to_{new}")


def constant(op_type, index, change):
    def edit(graph):
        name = [node for node in graph.node if node.op_type == op_type][-1].input[index]
        tensor = next(tensor for tensor in graph.initializer if tensor.name == name)
        values = numpy_helper.to_array(tensor)
        tensor.CopyFrom(numpy_helper.from_array(np.asarray(change(values), values.dtype), name))

    return pytest.param(edit, id=f"{op_type}.{index}")


def shift_weights(graph):
    tensor = [t for t in graph.initializer if t.name.endswith("weight/zero_point")][-1]
    tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor) + 1, tensor.name))


def swap_pools(graph):
    pools = {f"{node.output[0]}/dq" for node in graph.node if node.op_type == "MaxPool"}
    node = next(n for n in graph.node if n.op_type == "Concat" and pools & set(n.input))
    node.input[0], node.input[1] = node.input[1], node.input[0]


@pytest.mark.parametrize(
    "edit",
    [
        attribute("Resize", "mode", "linear"),
        attribute("Resize", "nearest_mode", "ceil"),
        attribute("MaxPool", "ceil_mode", 1),
        attribute("LeakyRelu", "alpha", 0.11),
        operator("MaxPool", "AveragePool"),
        operator("LeakyRelu", "Elu"),
        constant("Mul", 1, lambda anchors: anchors * 1.02),
        constant("QuantizeLinear", 1, lambda scale: scale * 1.02),
        constant("QuantizeLinear", 2, lambda zero_point: zero_point + 1),
        shift_weights,
        swap_pools,
    ],
)
def test_an_edit_that_hides_in_the_rounding_noise_fails(checkpoint, exported, tmp_path, edit):
    edit((proto := open_onnx(exported.path).proto).graph)
    onnx.save(proto, path := tmp_path / "edited.onnx")

    stage = parity(checkpoint, path).stages[-1]

    assert (stage.status, stage.errors) == ("failed", None)
    assert stage.first_divergent_layer
