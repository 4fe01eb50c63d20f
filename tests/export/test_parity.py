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
from yoloship.errors import ParityError
from yoloship.export import export, parity
from yoloship.runtime.backends import sparse_heads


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
    toy.assert_one_line_error(cli("parity", checkpoint, checkpoint), ".onnx and .engine", status=2)
    toy.assert_one_line_error(cli("parity", checkpoint, "absent.onnx"), "absent.onnx", status=2)


def test_a_file_is_checked_at_the_size_asked_for(cli, tmp_path):
    source = write_checkpoint(tmp_path)

    code, out, _ = cli("parity", source, export(source).path, "--size", 96)

    assert (code, out.count("passed")) == (0, 2)


def test_an_onnx_file_alone_is_said_to_be_compared_with_itself(cli, tmp_path):
    assert "its own copy only" in cli("parity", export(write_checkpoint(tmp_path)).path)[2]


@pytest.mark.parametrize("command", ["export", "parity"])
def test_images_without_data_are_not_ignored(cli, tmp_path, command):
    code, _, err = cli(command, write_checkpoint(tmp_path), "--images", tmp_path)

    assert (code, "--images goes with --data" in err) == (2 if command == "parity" else 1, True)


def wrong_objectness(graph):
    change_tensor(graph, "objectness/2", lambda bias: bias - 0.3)


def nothing_passes(graph):
    next(node for node in graph.node if node.op_type == "LessOrEqual").op_type = "GreaterOrEqual"


def wrong_cells(graph):
    change_tensor(graph, "keys/0", lambda keys: keys[::-1])


def change_tensor(graph, suffix, change):
    tensor = next(tensor for tensor in graph.initializer if tensor.name.endswith(suffix))
    tensor.CopyFrom(
        onnx.numpy_helper.from_array(change(onnx.numpy_helper.to_array(tensor)), tensor.name)
    )


@pytest.mark.parametrize("fault", [wrong_objectness, nothing_passes, wrong_cells])
@pytest.mark.parametrize("scores", [0, -12], ids=["boxes", "no_boxes"])
def test_a_fault_in_the_sparse_heads_fails_the_export(tmp_path, monkeypatch, fault, scores):
    def faulty(proto, manifest, make=sparse_heads.make_sparse):
        assert make(proto, manifest)
        fault(proto.graph)

    model = toy_model()
    for head in ("head0", "head1"):
        model = toy.with_weight(model, f"{head}.bias", lambda bias: bias + scores)
    source = write_checkpoint(tmp_path, model)
    monkeypatch.setattr(sparse_heads, "make_sparse", faulty)

    with pytest.raises(ParityError, match="onnx   failed"):
        export(source)
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(
    "fault",
    [
        lambda found: [each._replace(cell=each.cell[::-1]) for each in found],
        lambda found: [
            each._replace(rows=each.rows[:, [0, 1, 2, 3, 4, 7, 6, 5]]) for each in found
        ],
        lambda found: [found[0], found[1]._replace(cell=found[1].cell[:0])],
    ],
    ids=["cells", "classes", "second_image"],
)
def test_a_fault_in_reading_the_survivors_fails_the_export(checkpoint, monkeypatch, fault):
    read = sparse_heads.read_survivors
    monkeypatch.setattr(sparse_heads, "read_survivors", lambda *given: fault(read(*given)))

    with pytest.raises(ParityError, match="boxes that it detects do not follow"):
        export(checkpoint, batch=2)


def test_every_backend_is_checked_unless_one_is_named(cli, checkpoint):
    path = export(checkpoint).path

    def backends(*options):
        return json.loads(cli("parity", checkpoint, *options, "--json")[1])["stages"][-1][
            "backends"
        ]

    assert backends(path) == ["onnxruntime (cpu, fp32)", "openvino (cpu, fp32)"]
    assert backends(path, "--backend", "openvino") == ["openvino (cpu, fp32)"]
    assert backends("--backend", "pytorch") == ["pytorch (cpu, fp32)"]
    assert cli("parity", checkpoint, path, "--device", "cuda")[0] == 2


def test_two_files_of_different_sizes_are_said_to_differ(cli, checkpoint, tmp_path):
    small, large = (export(checkpoint, size=s, out=tmp_path / f"{s}.onnx").path for s in (32, 64))

    out = cli("parity", small, large)[1]

    assert "differ in size" in out
    assert "is 32x32, and ran at 64x64" in out
    assert "differ in size" not in cli("parity", small, large, "--size", 64)[1]
