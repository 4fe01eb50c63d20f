"""The repository, by Triton's own schema and through its own client."""

import json
import runpy
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from google.protobuf import json_format, text_format
from tritonclient.grpc import model_config_pb2 as schema

from tests.export.targets.readers import assert_detectors_boxes, onnxruntime, run
from tests.export.targets.test_files import ODD_NAMES
from tests.runtime.toy import picture, toy_model, write_checkpoint, write_picture
from yoloship import Detector
from yoloship.errors import ParityError, YoloshipError
from yoloship.export import export
from yoloship.export.verify import stages

TYPES = {"tensor(float)": schema.TYPE_FP32, "tensor(int32)": schema.TYPE_INT32}


def config_in(folder):
    return text_format.Parse((folder / "config.pbtxt").read_text("ascii"), schema.ModelConfig())


@contextmanager
def stand_in_for_triton(folder):
    """Two of its routes, on loopback, from the repository's files alone."""
    config = config_in(folder)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            assert self.path == f"/v2/models/{config.name}/config"
            self.reply(json_format.MessageToDict(config, preserving_proto_field_name=True))

        def do_POST(self):
            assert self.path == f"/v2/models/{config.name}/infer"
            body = self.rfile.read(int(self.headers["Content-Length"]))
            split = int(self.headers["Inference-Header-Content-Length"])
            (tensor,) = json.loads(body[:split])["inputs"]
            batch = np.frombuffer(body[split:], np.float32).reshape(tensor["shape"])
            found = run(folder / "1/model.onnx", batch, tensor["name"])
            outputs = [
                {
                    "name": output.name,
                    "datatype": schema.DataType.Name(output.data_type).removeprefix("TYPE_"),
                    "shape": found[output.name].shape,
                    "data": found[output.name].ravel().tolist(),
                }
                for output in config.output
            ]
            self.reply({"outputs": outputs})

        def reply(self, value):
            self.send_response(200)
            self.send_header("Content-Length", str(len(body := json.dumps(value).encode())))
            self.end_headers()
            self.wfile.write(body)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.mark.parametrize(("options", "max_batch"), [((), 8), (("--batch", 2), 0)])
def test_the_config_parses_with_tritons_schema_and_matches_the_model(
    cli, tmp_path, options, max_batch
):
    code, out, err = cli("export", write_checkpoint(tmp_path), "--format", "triton", *options)

    folder = tmp_path / "model_repository/model"
    config, session = config_in(folder), onnxruntime.InferenceSession(out.strip())
    assert (code, out) == (0, f"{folder / '1/model.onnx'}\n")
    assert f"tritonserver --model-repository={folder.parent}" in err
    assert (config.name, config.platform) == ("model", "onnxruntime_onnx")
    assert (config.max_batch_size, config.HasField("dynamic_batching")) == (
        max_batch,
        max_batch > 0,
    )
    batch = ["batch"] if max_batch else []
    assert [(t.name, t.data_type, [*batch, *t.dims]) for t in (*config.input, *config.output)] == [
        (t.name, TYPES[t.type], t.shape) for t in (*session.get_inputs(), *session.get_outputs())
    ]


@pytest.mark.parametrize(("resize", "batch"), [("letterbox", None), ("stretch", 2)])
def test_the_repositorys_client_gets_detectors_boxes_and_names_stay_text(
    tmp_path, capsys, resize, batch
):
    model = toy_model("64x48", ODD_NAMES, resize=resize)
    source = write_checkpoint(tmp_path, model, 'my "best" é.safetensors')
    folder = export(source, "triton", batch=batch, out=tmp_path / "models").path.parents[1]
    script = runpy.run_path(str(folder / "client.py"))

    with stand_in_for_triton(folder) as address, Detector(source) as detector:
        for image in (picture(3, 151, 70), picture(4, 45, 100)):
            found = script["Client"](folder.name, address)(image)
            expected = detector(image, max_detections=100)
            assert_detectors_boxes([(box, score, name) for name, score, box in found], expected)
        script["main"](str(write_picture(tmp_path / "photo.png", image)), address)

    assert folder.name == config_in(folder).name == "my_best"
    assert capsys.readouterr().out.count(" at [") == len(expected)
    assert len((folder / "labels.txt").read_text("utf-8").splitlines()) == len(ODD_NAMES)


@pytest.mark.parametrize(
    ("target", "platform", "kinds"),
    [("cpu", "onnxruntime_onnx", [2]), ("tensorrt", "tensorrt_plan", [])],
)
def test_int8_goes_to_the_backend_that_it_was_laid_out_for(
    cli, tmp_path, monkeypatch, target, platform, kinds
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for variant in range(30):
        write_picture(tmp_path / f"photos/{variant}.png", picture(variant))
    int8 = "--precision", "int8", "--data", tmp_path / "photos", "--max-loss", 0.95

    *_, err = cli(
        "export", write_checkpoint(tmp_path), "--format", "triton", *int8, "--target", target
    )

    config = config_in(tmp_path / "model_repository/model")
    assert (config.platform, [group.kind for group in config.instance_group]) == (platform, kinds)
    assert ("--maxShapes=images:8x3x32x64" in err) == (target == "tensorrt")


def test_a_failed_export_leaves_no_folder_that_would_stop_triton(tmp_path, monkeypatch):
    source = export(write_checkpoint(tmp_path)).path
    monkeypatch.setattr(stages, "FP32_LIMIT", -1)

    with pytest.raises(ParityError):
        export(source, "triton")
    assert not (tmp_path / "model_repository").exists()


@pytest.mark.parametrize("theirs", ["config.pbtxt", "client.py", "1/model.onnx", "1/model.plan"])
def test_a_users_own_model_in_the_repository_is_left_alone(tmp_path, theirs):
    (path := tmp_path / "model_repository/model" / theirs).parent.mkdir(parents=True)
    path.write_text("mine")

    with pytest.raises(YoloshipError, match=path.name):
        export(write_checkpoint(tmp_path), "triton")
    assert [p.read_text() for p in (tmp_path / "model_repository").rglob("*.*")] == ["mine"]
