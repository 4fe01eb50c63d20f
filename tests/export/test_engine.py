"""Real engines, from TensorRT-RTX, which builds with no GPU. Nothing here runs one."""

import errno
import os

import onnx
import pytest

from tests.runtime import toy
from tests.runtime.toy import assert_one_line_error, files_in, write_checkpoint, write_onnx
from tests.support import small_model
from yoloship.artefact.reader import manifest_beside, onnx_beside, read_manifest
from yoloship.errors import ModelError
from yoloship.export import export, parity
from yoloship.files import sha256_of
from yoloship.runtime.backends.tensorrt_library import installed_flavours, load_tensorrt

pytestmark = pytest.mark.skipif(
    "tensorrt_rtx" not in installed_flavours() and not os.environ.get("CI"),
    reason="needs the trt-rtx extra",
)


@pytest.fixture
def checkpoint(tmp_path):
    return write_checkpoint(tmp_path)


def plan_made_by_tensorrt_alone():
    library = load_tensorrt("tensorrt_rtx")
    trt, builder = library.module, library.module.Builder(library.logger)
    network = builder.create_network(0)
    layer = network.add_activation(
        network.add_input("x", trt.float32, (1, 4)), trt.ActivationType.RELU
    )
    network.mark_output(layer.get_output(0))
    return bytes(builder.build_serialized_network(network, builder.create_builder_config()))


def test_a_built_in_model_becomes_a_plain_fp16_plan_with_its_records_beside_it(cli, tmp_path):
    source = write_checkpoint(tmp_path, small_model("64x32"))

    code, out, err = cli("export", source, "--format", "trt")

    plan = tmp_path / "model.engine"
    manifest = read_manifest(plan)
    assert (code, out) == (0, f"{plan}\n")
    assert "built, not run" in err
    assert plan.read_bytes()[:8] == plan_made_by_tensorrt_alone()[:8]  # its magic tag
    assert b"yoloship" not in plan.read_bytes()
    assert (manifest.precision, manifest.engine.ran) == ("fp16", False)
    assert manifest.engine.version == load_tensorrt("tensorrt_rtx").version
    assert manifest.engine.onnx_sha256 == sha256_of(onnx_beside(plan))
    assert set(tmp_path.iterdir()) == {source, plan, manifest_beside(plan), onnx_beside(plan)}


@pytest.mark.parametrize(
    ("precision", "layout", "batch"), [("fp32", "heads", "2"), ("fp16", "decoded", "1:2:4")]
)
def test_each_form_builds_and_parity_checks_its_onnx_file(checkpoint, precision, layout, batch):
    plan = export(checkpoint, "trt", precision=precision, layout=layout, batch=batch).path

    manifest, report = read_manifest(plan), parity(checkpoint, plan)

    assert (manifest.precision, manifest.layout, str(manifest.batch)) == (precision, layout, batch)
    assert [stage.status for stage in report.stages] == ["passed", "passed", "built, not run"]
    onnx_beside(plan).unlink()
    with pytest.raises(ModelError, match="nothing here can run it"):
        parity(checkpoint, plan)


def test_an_engine_builds_from_our_onnx_file_in_a_fresh_process_without_torch(tmp_path):
    arguments = "export", write_onnx(tmp_path), "--format", "trt"

    result = toy.run_cli(*arguments, without=["torch", "onnxsim", "safetensors", "yaml"])

    assert result.returncode == 0, result.stderr
    assert read_manifest(result.stdout.strip()).engine.builder == "tensorrt_rtx"


def test_the_rebuild_command_keeps_the_engines_form(cli, checkpoint):
    first = export(checkpoint, "trt", precision="fp32", layout="decoded", batch="1:2:4")
    plan = first.path
    plan.write_bytes(b"from another version")

    result = cli(
        "export", onnx_beside(plan), "--format", "trt", "--precision", "fp32", "--out", plan
    )

    assert result[0] == 0
    assert toy.changed(read_manifest(plan), engine=None) == toy.changed(first.manifest, engine=None)


def test_a_network_that_tensorrt_rejects_is_one_line_and_leaves_no_file(cli, tmp_path):
    proto = onnx.load(path := write_onnx(tmp_path))
    proto.graph.node.append(onnx.helper.make_node("Det", ["square"], ["unused"]))
    square = onnx.helper.make_tensor("square", onnx.TensorProto.FLOAT, [1, 1], [1])
    proto.graph.initializer.append(square)
    onnx.save(proto, path)

    result = cli("export", path, "--format", "trt", "--precision", "fp32")

    assert_one_line_error(result, "cannot parse", "Det")
    assert list(tmp_path.iterdir()) == [path]


def test_a_disk_that_fills_at_the_last_of_the_three_files_leaves_the_last_engine_whole(
    cli, checkpoint, monkeypatch
):
    def fill_up(descriptor):
        if next(flushes) >= 2:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    export(checkpoint, "trt")
    before, flushes = files_in(checkpoint.parent), iter(range(99))
    monkeypatch.setattr(os, "fsync", fill_up)

    result = cli("export", checkpoint, "--format", "trt", "--batch", 2)

    assert_one_line_error(result, "No space left")
    assert files_in(checkpoint.parent) == before


def test_what_an_engine_lacks_here_is_said_in_one_line(cli, checkpoint, monkeypatch):
    plan = export(checkpoint, "trt").path
    assert_one_line_error(cli("bench", plan), "only on an NVIDIA GPU", onnx_beside(plan))

    monkeypatch.setattr("yoloship.export.tensorrt.installed_flavours", list)
    assert_one_line_error(cli("export", checkpoint, "--format", "trt"), "pip install", "[trt]")


def test_ctrl_c_during_the_build_stops_it_and_writes_nothing(tmp_path):
    code = """
import os, signal
from yoloship.cli.main import main
from yoloship.export import tensorrt

def build(*arguments, build=tensorrt.build_plan):
    logger = type(tensorrt.choose_builder().logger)
    def interrupt(*_):  # at the builder's first word
        logger.log = lambda *_: None
        os.kill(os.getpid(), signal.SIGINT)
    original = tensorrt._interruptible
    def watched(work, *rest):
        logger.log = interrupt
        return original(lambda: print("built:", work() is not None), *rest)
    tensorrt._interruptible = watched
    return build(*arguments)

tensorrt.build_plan = build
signal.signal(signal.SIGINT, signal.default_int_handler)
main()
"""
    source = toy.write_onnx(tmp_path, small_model())

    result = toy.run_python(code, "export", source, "--format", "trt")

    assert (result.returncode, result.stdout) == (130, "built: False\n"), result.stderr
    assert list(tmp_path.iterdir()) == [source]
