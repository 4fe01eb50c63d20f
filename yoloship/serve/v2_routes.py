"""The Open Inference Protocol v2 over HTTP, as KServe and Triton's clients speak it."""

from typing import Any

from fastapi import FastAPI, Request, Response

from yoloship import __version__
from yoloship.serve import openapi
from yoloship.serve.batcher import Batcher
from yoloship.serve.gate import json_response
from yoloship.serve.limits import RefusalError
from yoloship.serve.service import Service, detect_all
from yoloship.serve.thresholds import read_settings
from yoloship.serve.v2_reply import OUTPUTS, encode_reply
from yoloship.serve.v2_request import INPUTS, parse_inference

VERSION = "1"  # of every model
JSON_LENGTH = "Inference-Header-Content-Length"


def add_v2_routes(app: FastAPI, service: Service) -> None:
    def find(name: str, request: Request) -> Batcher:
        if (version := request.path_params.get("version", VERSION)) != VERSION:
            raise RefusalError(404, f"No version '{version}': every model is version {VERSION}.")
        return service.model(name)

    async def infer(name: str, request: Request) -> Response:
        """Detect in up to 64 images. Thresholds go in `parameters` or in the query string."""
        model = find(name, request)
        async with service.accepted(request, model) as body:
            asked = parse_inference(body, request.headers.get(JSON_LENGTH))
            given = [*request.query_params.multi_items(), *asked.thresholds.items()]
            settings = read_settings(given, model.detector.manifest)
            found = await detect_all(request, model, asked.images, settings)
        fields = {"model_name": name, "model_version": VERSION}
        echo = {} if asked.id is None else {"id": asked.id}
        reply, json_length = encode_reply(fields | echo, found, asked.outputs)
        if json_length is None:
            return Response(reply, media_type="application/json")
        return Response(reply, 200, {JSON_LENGTH: str(json_length)}, "application/octet-stream")

    async def model_metadata(name: str, request: Request) -> Response:
        """The model's tensors and class names. A request sends just one of the inputs."""
        names = find(name, request).detector.names
        tensors = {
            side: [{"name": key, "datatype": kind, "shape": shape} for key, (kind, shape) in table]
            for side, table in (("inputs", INPUTS.items()), ("outputs", OUTPUTS.items()))
        }
        about = {"name": name, "versions": [VERSION], "platform": "yoloship"}
        return json_response(about | tensors | {"class_names": names})

    async def model_config(name: str, request: Request) -> Response:
        """The same tensors in the form of Triton's model configuration."""
        find(name, request)
        inputs = [tensor | {"optional": True} for tensor in _configured(INPUTS)]
        about = {"name": name, "platform": "yoloship", "max_batch_size": 0}
        return json_response(about | {"input": inputs, "output": _configured(OUTPUTS)})

    async def model_ready(name: str, request: Request) -> Response:
        """200 if the server has this model."""
        return json_response({"name": find(name, request).name, "ready": True})

    for path, listed in (
        ("/v2/models/{name}", True),
        ("/v2/models/{name}/versions/{version}", False),
    ):
        app.post(f"{path}/infer", include_in_schema=listed, openapi_extra=openapi.INFER)(infer)
        for tail, route in (
            ("", model_metadata),
            ("/config", model_config),
            ("/ready", model_ready),
        ):
            app.get(path + tail, include_in_schema=listed)(route)

    @app.get("/v2")
    async def server_metadata() -> Response:
        """The server's name, version and protocol extensions."""
        extensions = ["binary_tensor_data", "model_configuration", "parameters"]
        return json_response({"name": "yoloship", "version": __version__, "extensions": extensions})

    @app.post("/v2/repository/index")
    async def repository_index() -> Response:
        """The models, as Triton lists them."""
        state = {"version": VERSION, "state": "READY"}
        return json_response([{"name": name} | state for name in service.models])

    @app.get("/v2/health/live")
    async def live() -> Response:
        """200 while the server runs. It needs no key."""
        return json_response({"live": True})

    @app.get("/v2/health/ready")
    async def ready() -> Response:
        """200 once every model is loaded and has run. It needs no key."""
        return json_response({"ready": True})


def _configured(tensors: dict[str, tuple[str, list[int]]]) -> list[dict[str, Any]]:
    return [
        {"name": name, "data_type": f"TYPE_{kind.replace('BYTES', 'STRING')}", "dims": shape}
        for name, (kind, shape) in tensors.items()
    ]
