"""The application: the plain routes, the metrics and the pages."""

from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from yoloship import __version__
from yoloship.serve import openapi
from yoloship.serve.gate import json_response, refusal_response
from yoloship.serve.limits import RefusalError
from yoloship.serve.service import Service, detect_all
from yoloship.serve.thresholds import read_settings
from yoloship.serve.v2_routes import add_v2_routes

STATIC = Path(__file__).with_name("static")
PAGES = {"index.html": "/", "docs.html": "/docs"}
MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}


def create_app(service: Service) -> FastAPI:
    app = FastAPI(
        title="yoloship",
        version=__version__,
        openapi_url=None,  # FastAPI's own reference pages load their scripts from another site
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.add_exception_handler(RefusalError, _refuse)
    app.add_exception_handler(HTTPException, _refuse_route)
    _add_plain_routes(app, service)
    add_v2_routes(app, service)

    @app.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        """Counts, latencies, batch sizes and the queue's depth, for Prometheus."""
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/openapi.json", include_in_schema=False)
    async def description() -> Response:
        return json_response(openapi.describe(app))

    for file in STATIC.iterdir():
        if file.suffix in MEDIA_TYPES:
            _add_file(app, file)
    return app


def _add_plain_routes(app: FastAPI, service: Service) -> None:
    @app.post("/detect", openapi_extra=openapi.DETECT)
    async def detect(request: Request) -> Response:
        """Find objects in one image with the first model."""
        return await detect_with_model(next(iter(service.models)), request)

    @app.post("/models/{name}/detect", openapi_extra=openapi.DETECT)
    async def detect_with_model(name: str, request: Request) -> Response:
        """Find objects in one image with the named model."""
        model = service.model(name)
        async with service.accepted(request, model) as body:
            if request.headers.get("content-type", "").startswith("multipart/"):
                raise RefusalError(
                    415, "Send the image as the body, not in a form: curl --data-binary @photo.jpg"
                )
            settings = read_settings(request.query_params.multi_items(), model.detector.manifest)
            (found,) = await detect_all(request, model, [body], settings)
        return json_response(found.to_dict())

    @app.get("/models")
    async def models() -> Response:
        """Each model's name and class names, and how it runs."""
        detectors = {name: model.detector for name, model in service.models.items()}
        return json_response(
            [
                {"name": name, "class_names": detector.names, "runs": str(detector)}
                for name, detector in detectors.items()
            ]
        )


def _add_file(app: FastAPI, file: Path) -> None:
    """Read now, so that no request ever names a path on the disk."""
    content = file.read_bytes()

    @app.get(PAGES.get(file.name, f"/static/{file.name}"), include_in_schema=False)
    async def send() -> Response:
        return Response(content, media_type=MEDIA_TYPES[file.suffix])


async def _refuse(_: Request, refusal: Any) -> Response:
    return refusal_response(refusal)


async def _refuse_route(request: Request, error: Any) -> Response:
    message = f"{error.detail}: {request.method} {request.scope['path']}. /docs lists the routes."
    reply = refusal_response(RefusalError(error.status_code, message))
    reply.headers.update(error.headers or {})
    return reply
