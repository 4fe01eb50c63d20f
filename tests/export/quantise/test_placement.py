import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from tests.export.quantise.graphs import kernels, network_of
from yoloship.artefact.onnx_graph import COPIES
from yoloship.export.quantise.calibration import calibrate
from yoloship.export.quantise.plan import QuantisationPlan
from yoloship.export.quantise.qdq import dequantised
from yoloship.runtime.backends import open_runner
from yoloship.runtime.probe import probe_input, relative_error
from yoloship.runtime.runner import LITERAL, PLAIN

ARCHITECTURES = ("yolov7-tiny", "yolov7", "residual")
FORMS = (("int8", "cpu"), ("int8", "tensorrt"), ("fp8", "tensorrt"))


@pytest.fixture
def quantise(photos, checkpoint):
    def run(architecture, precision="int8", target="cpu", float_layers=()):
        network, manifest = network_of(architecture, checkpoint.parent)
        calibration = calibrate(network, manifest, sorted(photos.iterdir())[:2])
        plan = QuantisationPlan(calibration, precision, target, tuple(float_layers))
        return network, plan.apply(network, manifest)

    return run


def requantised_values(proto):
    """Walk back from each Q through copies: all that it reaches must have no other scale."""
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in proto.graph.initializer}
    producer = {name: node for node in proto.graph.node for name in node.output}
    grids, faults = {}, []

    def claim(value, grid):
        if grids.setdefault(value, grid) != grid:
            faults.append(value)
        if node := producer.get(value):
            if node.op_type == "DequantizeLinear" and grid_of(node) != grid:
                faults.append(value)
            for name in node.input if node.op_type in COPIES else ():
                if name and name not in constants:
                    claim(name, grid)

    def grid_of(node):
        return tuple(float(constants[name]) for name in node.input[1:])

    for node in proto.graph.node:
        if node.op_type == "QuantizeLinear":
            claim(node.input[0], grid_of(node))
    assert len(grids) > 3
    return faults


@pytest.mark.parametrize("form", FORMS, ids="-".join)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_no_placement_forces_a_requantisation(quantise, architecture, form):
    network, whole = quantise(architecture, *form)
    _, mixed = quantise(architecture, *form, network.layers(form[0])[1::4])

    assert requantised_values(whole.proto) == requantised_values(mixed.proto) == []
    onnx.checker.check_model(mixed.proto, full_check=True)


def test_the_requantisation_check_notices_untied_scales(quantise, monkeypatch):
    network, _ = quantise("yolov7-tiny")
    monkeypatch.setattr(network, "tied", {value: [value] for value in network.tied})

    assert requantised_values(quantise("yolov7-tiny", "int8", "tensorrt")[1].proto)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_cpu_stays_on_integers_from_the_input_to_the_heads(quantise, architecture, tmp_path):
    network, candidate = quantise(architecture)
    heads = len(candidate.manifest.levels)

    run = kernels(candidate.proto, tmp_path)

    assert run["QLinearConv"] == len(network.convolutions) - heads
    assert (run["QuantizeLinear"], run["Transpose"]) == (1, 1 + heads)
    assert run["DequantizeLinear"] <= 2 * heads  # a SiLU reads its input twice
    assert run["Concat"] == run["Add"] == run["MaxPool"] == run["Relu"] == 0


def test_onnx_runtime_leaves_a_float_layer_in_float(quantise, tmp_path):
    network, _ = quantise("residual")
    layers = network.layers("int8")
    between_integer_layers = layers[::2]

    _, candidate = quantise("residual", float_layers=between_integer_layers)

    assert kernels(candidate.proto, tmp_path)["QLinearConv"] == len(layers[1::2])


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_integer_kernels_give_what_the_graph_says(quantise, architecture):
    network, candidate = quantise(architecture)
    picture = probe_input(candidate.manifest)
    exact = open_runner(candidate._replace(proto=network.proto), PLAIN).run_network(picture)[0]

    fused, literal = (
        open_runner(candidate, run).run_network(picture)[0] for run in (PLAIN, LITERAL)
    )

    noise = relative_error(literal, exact, norm="rms")
    assert noise < 0.2
    assert relative_error(fused, exact, norm="rms") < 1.5 * noise


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_tensorrt_gets_symmetric_q_dq_on_inputs_and_none_at_the_heads(quantise, precision):
    network, candidate = quantise("yolov7", precision, "tensorrt")
    graph = candidate.proto.graph
    kind = {name: node.op_type for node in graph.node for name in node.output}
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}

    for node in graph.node:
        if node.op_type == "Conv":
            quantised = node.output[0] in network.layers(precision)
            assert [kind.get(x) == "DequantizeLinear" for x in node.input] == [quantised] * 2 + [0]
        elif node.op_type == "QuantizeLinear":
            assert kind.get(node.input[0]) not in ("Conv", "Sigmoid")
            zero = constants[node.input[2]]
            assert (zero.dtype.name, zero) == ({"fp8": "float8_e4m3fn"}.get(precision, "int8"), 0)
    assert {value.name for value in graph.output}.isdisjoint(network.layers(precision))


def test_tensorrt_reads_the_skip_of_a_residual_sum_quantised(quantise):
    _, candidate = quantise("residual", "int8", "tensorrt")

    sums = [node.input for node in candidate.proto.graph.node if node.op_type == "Add"]

    assert [sorted(name.endswith("/dq") for name in inputs) for inputs in sums] == [[0, 1]] * 2


def test_fp8_passes_over_narrow_and_grouped_convolutions(quantise):
    network, _ = quantise("residual")

    assert len(network.layers("int8")) - len(network.layers("fp8")) == 3  # the stem, two depthwise


def test_taking_q_dq_out_gives_the_float_graph_back(quantise):
    network, _ = quantise("residual")
    _, candidate = quantise("residual", float_layers=network.layers("int8")[3:4])

    restored = dequantised(candidate.proto).graph

    steps = [
        [(node.op_type, node.input[0], node.output[0]) for node in graph.node]
        for graph in (restored, network.proto.graph)
    ]
    assert steps[0] == steps[1]
    stem = next(t for t in restored.initializer if t.name == restored.node[0].input[1])
    expected = network.array(network.body[0].input[1])
    assert np.abs(numpy_helper.to_array(stem) - expected).max() < np.abs(expected).max() / 60
