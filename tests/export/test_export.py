"""`export` to ONNX: what it writes, and that it writes nothing else."""

import errno
import os
import signal

import numpy as np
import onnx
import pytest

from tests.runtime import toy
from tests.runtime.toy import assert_one_line_error, files_in, picture, toy_model, write_checkpoint
from tests.support import assert_same_boxes, share_matched, small_model
from yoloship import Detector
from yoloship.artefact.manifest import Level
from yoloship.artefact.onnx_session import open_session
from yoloship.errors import ParityError, YoloshipError
from yoloship.export import export, graph_source
from yoloship.model.load import load_model

IMAGES = [picture(variant, 150, 100) for variant in range(3, 8)]


@pytest.fixture
def checkpoint(tmp_path):
    return write_checkpoint(tmp_path)


def detections(path, **options):
    with Detector(path, **options) as detector:
        return detector(IMAGES)


def test_the_command_writes_beside_the_model_and_prints_only_the_path(cli, tmp_path):
    source = write_checkpoint(tmp_path, small_model())

    code, out, err = cli("export", source)

    assert (code, out) == (0, f"{tmp_path / 'model.onnx'}\n")
    assert "onnx   passed" in err
    assert files_in(tmp_path).keys() == {"model.onnx", "model.safetensors"}
    for found, expected in zip(detections(out.strip()), detections(source), strict=True):
        assert_same_boxes(found, expected, 0.01, 1e-4)


@pytest.mark.parametrize("batch", ["1", "3", "1:2:4"])
@pytest.mark.parametrize("size", ["112x32", "32x112"])
@pytest.mark.parametrize("layout", ["heads", "decoded"])
def test_each_layout_canvas_and_batch_gives_the_sources_boxes(checkpoint, layout, size, batch):
    exported = export(checkpoint, layout=layout, size=size, batch=batch)

    manifest = exported.manifest
    assert (manifest.layout, str(manifest.canvas), str(manifest.batch)) == (layout, size, batch)
    pairs = zip(detections(exported.path), detections(checkpoint, size=size), strict=True)
    for found, expected in pairs:
        assert len(expected) > 0
        assert_same_boxes(found, expected)


def test_a_dynamic_file_takes_any_batch_without_yoloship(checkpoint):
    session = open_session(onnx.load(export(checkpoint, layout="decoded", batch="1:2:8").path), "")

    for count in (1, 5):
        (table,) = session.run(None, {"images": np.zeros((count, 3, 32, 64), np.float32)})
        assert table.shape == (count, 2 * (4 * 8 + 2 * 4), 8)


def test_custom_anchors_and_names_travel_with_no_flag(tmp_path):
    levels = Level(8, ((3.5, 41),)), Level(16, ((77, 5), (6, 6), (20, 21)))
    source = write_checkpoint(
        tmp_path, toy_model(names=("猫", 'a "b"'), levels=levels), "模型.safetensors"
    )

    with Detector(export(source).path) as detector:
        assert (detector.manifest.levels, detector.names) == (levels, ("猫", 'a "b"'))
        assert detector.manifest.source_sha256 == load_model(source).sha256()
        assert_same_boxes(detector(IMAGES[0]), detections(source)[0])


@pytest.mark.parametrize("layout", ["heads", "decoded"])
def test_fp16_lives_in_the_graph_between_fp32_edges_and_decoding(checkpoint, layout):
    path = export(checkpoint, precision="fp16", layout=layout).path

    graph = onnx.shape_inference.infer_shapes(onnx.load(path), strict_mode=True).graph
    values = [*graph.input, *graph.value_info, *graph.output]
    half = {v.name for v in values if v.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16}
    assert all(node.output[0] in half for node in graph.node if node.op_type == "Conv")
    decoding = [node.output[0] for node in graph.node if node.op_type in ("Reshape", "Add")]
    assert not half & {*decoding, *(value.name for value in [*graph.input, *graph.output])}
    assert np.mean(list(map(share_matched, detections(path), detections(checkpoint)))) > 0.95


def test_an_onnx_file_is_a_source_for_another_layout_batch_and_precision(checkpoint, tmp_path):
    plain = export(checkpoint).path

    exported = export(plain, precision="fp16", layout="decoded", batch=2, out=tmp_path / "new")

    assert exported.path == tmp_path / "new/model-fp16-decoded.onnx"
    assert share_matched(detections(exported.path)[0], detections(checkpoint)[0]) > 0.95


def test_exporting_an_fp16_file_again_adds_no_nodes(checkpoint, tmp_path):
    first = export(checkpoint, precision="fp16").path

    second = export(first, out=tmp_path / "second.onnx").path

    assert len(onnx.load(second).graph.node) == len(onnx.load(first).graph.node)


@pytest.mark.parametrize("earlier", [False, True], ids=["first_export", "over_a_good_file"])
def test_a_wrong_graph_fails_at_its_layer_and_changes_no_file(
    cli, checkpoint, monkeypatch, earlier
):
    def faulty_writer(model, write=graph_source.to_onnx):
        proto = write(model)
        next(node for node in proto.graph.node if node.op_type == "Sigmoid").op_type = "Tanh"
        return proto

    if earlier:
        export(checkpoint)
    before = files_in(checkpoint.parent)
    monkeypatch.setattr(graph_source, "to_onnx", faulty_writer)

    code, out, err = cli("export", checkpoint)

    assert (code, out) == (1, "")
    assert "first divergent layer: stem.act" in err
    assert files_in(checkpoint.parent) == before


def test_a_wrong_fusion_fails_the_export_at_its_layer(checkpoint, monkeypatch):
    def faulty_fuse(model, fuse=graph_source.fuse):
        return toy.with_weight(fuse(model), "stem.bn.bias", lambda bias: bias + 0.01)

    monkeypatch.setattr(graph_source, "fuse", faulty_fuse)

    with pytest.raises(ParityError, match=r"fused  failed.*layer: stem\.bn"):
        export(checkpoint)


@pytest.mark.parametrize("killed", [True, False], ids=["killed", "write_refused"])
def test_the_last_good_file_survives_a_write_that_stops_halfway(tmp_path, killed):
    source = toy.write_onnx(tmp_path, name="source.onnx")
    good = (target := export(source, out=tmp_path / "model.onnx").path).read_bytes()
    # Past this limit the kernel kills the writer or, if that signal is ignored, refuses the write.
    code = f"""
import resource, signal
sys.dont_write_bytecode = True
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, ({len(good) // 2},) * 2)
signal.signal(signal.SIGXFSZ, signal.{"SIG_DFL" if killed else "SIG_IGN"})
from yoloship.cli.main import main
main()
"""
    result = toy.run_python(code, "export", source, "--batch", 2, "--out", target)

    assert target.read_bytes() == good
    leftovers = [len(content) for name, content in files_in(tmp_path).items() if name[0] == "."]
    if killed:
        assert (result.returncode, leftovers) == (-signal.SIGXFSZ, [len(good) // 2])
        assert export(source, batch=2, out=target).parity.passed
    else:
        assert_one_line_error((result.returncode, result.stdout, result.stderr), target)
        assert leftovers == []


@pytest.mark.parametrize("kind", ["onnx", "checkpoint"])
def test_a_full_disk_is_one_line_and_the_last_good_file_survives(
    cli, checkpoint, monkeypatch, kind
):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    target = export(checkpoint, kind, out=checkpoint.parent / "out").path
    before = files_in(target.parent)
    monkeypatch.setattr(os, "fsync", full)

    result = cli("export", checkpoint, "--format", kind, "--size", 96, "--out", target)

    assert_one_line_error(result, "No space left")
    assert files_in(target.parent) == before


def test_by_default_only_an_earlier_export_is_replaced(checkpoint):
    export(checkpoint)
    path = export(checkpoint, batch=2).path
    path.write_bytes(b"somebody's own file")

    with pytest.raises(YoloshipError, match="exists already"):
        export(checkpoint)
    with pytest.raises(YoloshipError, match="the source itself"):
        export(checkpoint, "checkpoint", out=checkpoint)
    assert path.read_bytes() == b"somebody's own file"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--size", "100"], "such as 112x112"),
        (["--batch", "4:2:8"], "MIN <= OPT <= MAX"),
        (["--out", "model.engine"], "ends in .onnx"),
        (["--data", "absent"], "absent"),
        (["--format", "checkpoint", "--batch", "2", "--out", "new"], "do not apply"),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_a_mistake_is_one_line_and_writes_nothing(cli, checkpoint, monkeypatch, arguments, cause):
    monkeypatch.chdir(checkpoint.parent)

    assert_one_line_error(cli("export", checkpoint, *arguments), cause)
    assert files_in(checkpoint.parent).keys() == {checkpoint.name}
