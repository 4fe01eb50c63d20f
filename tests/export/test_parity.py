"""`parity` passes a true export, and says where a false one parts from its source."""

import json

import numpy as np
import onnx
import pytest

from tests.runtime import toy
from tests.runtime.toy import toy_model, write_checkpoint, write_onnx
from tests.support import LEVELS, small_model
from yoloship import Detector
from yoloship.artefact.manifest import Level
from yoloship.export import export, parity


@pytest.fixture
def checkpoint(tmp_path):
    return write_checkpoint(tmp_path)


def edit(path, change):
    change((proto := onnx.load(path)).graph)
    onnx.save(proto, path)
    return path


def change_one_value(name, change):
    def change_graph(graph):
        tensor = next(tensor for tensor in graph.initializer if tensor.name == name)
        values = onnx.numpy_helper.to_array(tensor).copy()
        values.flat[0] = change(values.flat[0])
        tensor.CopyFrom(onnx.numpy_helper.from_array(values, name))

    return change_graph


def test_true_exports_of_several_sizes_pass_and_print_json_only(cli, checkpoint, tmp_path):
    wide = export(checkpoint, size="96x32", out=tmp_path / "wide.onnx").path
    half = export(checkpoint, precision="fp16", layout="decoded").path

    code, out, _ = cli("parity", checkpoint, wide, half, "--json")

    report = json.loads(out)
    assert (code, report["passed"]) == (0, True)
    assert [stage["name"] for stage in report["stages"]] == ["fused", "onnx"] * 2
    assert all(stage["boxes"]["matched"] > 0 for stage in report["stages"])
    assert report["stages"][1]["errors"]["raw"] < report["stages"][1]["limits"]["raw"] == 1e-3


def test_with_no_artefact_a_temporary_one_is_checked(checkpoint):
    report = parity(checkpoint)

    assert [(each.name, each.status) for each in report.stages] == [
        ("fused", "passed"),
        ("onnx", "passed"),
    ]
    assert list(checkpoint.parent.iterdir()) == [checkpoint]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_one_corrupted_weight_in_a_built_in_model_fails_with_its_layer(cli, tmp_path, precision):
    source = write_checkpoint(tmp_path, small_model())
    path = export(source, precision=precision).path
    conv = [node for node in onnx.load(path).graph.node if node.op_type == "Conv"][30]
    edit(path, change_one_value(conv.input[1], lambda value: value + 0.01))

    code, out, _ = cli("parity", source, path, "--json")

    report = json.loads(out)
    assert (code, report["passed"]) == (1, False)
    assert report["stages"][-1]["first_divergent_layer"] == conv.name


def test_a_nan_weight_fails_and_the_report_is_still_json(cli, checkpoint):
    path = edit(export(checkpoint).path, change_one_value("down1.weight", lambda _: np.nan))

    code, out, _ = cli("parity", checkpoint, path, "--json")

    stage = json.loads(out, parse_constant=pytest.fail)["stages"][-1]
    assert (code, stage["status"], stage["first_divergent_layer"]) == (1, "failed", "down1")


def test_no_boxes_on_either_side_proves_nothing(tmp_path):
    model = toy_model()
    for head in ("head0", "head1"):
        model = toy.with_weight(model, f"{head}.bias", lambda bias: bias - 30)
    source = write_checkpoint(tmp_path, model)

    def gate_with_tanh(graph):
        next(node for node in graph.node if node.op_type == "Sigmoid").op_type = "Tanh"

    stage = parity(source, edit(export(source).path, gate_with_tanh)).stages[-1]

    assert (stage.boxes.reference, stage.boxes.found) == (0, 0)
    assert (stage.status, stage.first_divergent_layer) == ("failed", "stem.act")


@pytest.mark.parametrize(
    "rule",
    [
        {"levels": (LEVELS[0], Level(16, ((30, 20), (22, 46))))},
        {"names": ("dog", "cat", "bird")},
        {"resize": "stretch"},
    ],
    ids=lambda rule: next(iter(rule)),
)
def test_right_numbers_under_other_rules_fail(checkpoint, rule):
    report = parity(checkpoint, write_onnx(checkpoint.parent, toy_model(**rule)))

    assert not report.passed
    assert report.stages[-1].reason.endswith(next(iter(rule)))


def test_a_file_that_is_right_only_for_a_batch_of_one_fails(checkpoint):
    def average_over_the_batch(graph):
        gate = next(node for node in graph.node if node.op_type == "Sigmoid")
        index, (name,) = list(graph.node).index(gate), gate.output
        gate.output[0] = "own"
        graph.initializer.append(onnx.numpy_helper.from_array(np.array([0]), "axes"))
        graph.node.insert(index + 1, onnx.helper.make_node("ReduceMean", ["own", "axes"], [name]))

    reports = [
        parity(checkpoint, edit(export(checkpoint, batch=batch).path, average_over_the_batch))
        for batch in ("1", "1:1:4")
    ]

    assert [report.passed for report in reports] == [True, False]


def test_the_users_pictures_are_the_ones_that_run(checkpoint, tmp_path):
    toy.write_picture(photo := tmp_path / "photos/a.png", toy.picture(9))

    with Detector(checkpoint) as detector:
        assert parity(checkpoint, data=photo.parent).stages[-1].boxes.matched == len(
            detector(photo)
        )


def test_a_wrong_kind_of_file_is_one_line(cli, checkpoint):
    toy.assert_one_line_error(cli("parity", checkpoint, checkpoint), ".onnx and .engine")
    toy.assert_one_line_error(cli("parity", checkpoint, "absent.onnx"), "absent.onnx")


def test_a_file_is_checked_at_the_size_asked_for(cli, tmp_path):
    source = write_checkpoint(tmp_path)

    code, out, _ = cli("parity", source, export(source).path, "--size", 96)

    assert (code, out.count("passed")) == (0, 2)


def test_an_onnx_file_alone_is_said_to_be_compared_with_itself(cli, tmp_path):
    assert "its own copy only" in cli("parity", export(write_checkpoint(tmp_path)).path)[2]


@pytest.mark.parametrize("command", ["export", "parity"])
def test_images_without_data_are_not_ignored(cli, tmp_path, command):
    code, _, err = cli(command, write_checkpoint(tmp_path), "--images", tmp_path)

    assert (code, "--images goes with --data" in err) == (1, True)
