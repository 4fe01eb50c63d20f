"""OpenAPI descriptions of the two routes that read their own bodies and query strings."""

from typing import Any

import msgspec
from fastapi import FastAPI
from msgspec.json import schema as schema_of

from yoloship.runtime.detections import Settings
from yoloship.serve.thresholds import THRESHOLDS


def _object(**properties: Any) -> dict[str, Any]:
    """Each property is a Python type, or its schema."""
    schemas = {n: of if isinstance(of, dict) else schema_of(of) for n, of in properties.items()}
    return {"type": "object", "properties": schemas}


def _json(description: str, schema: dict[str, Any], example: str) -> dict[str, Any]:
    content = {"schema": schema, "example": msgspec.json.decode(example)}
    return {"description": description, "content": {"application/json": content}}


def _parameter(name: str, kind: type, description: str) -> dict[str, Any]:
    default = {} if kind is str else {"default": getattr(Settings(), name)}
    schema = schema_of(kind) | default
    return {"name": name, "in": "query", "description": description, "schema": schema}


_PARAMETERS = [_parameter(name, *about) for name, about in THRESHOLDS.items()]
_FILE = {"schema": {"type": "string", "format": "binary"}}
_REFUSAL = _json(
    "400 bad input, 401 no key, 403 another site's page, 404 no such model, 408 slow body, "
    "413 over a limit, 415 not an accepted image, 429 queue full.",
    _object(error=str),
    '{"error": "conf must be between 0 and 1, not 25.0."}',
)
_BOX = _object(xyxy=list[float], score=float, class_id=int, name=str)
_TENSOR = _object(name=str, datatype=str, shape=list[int], parameters=dict, data=list)
_BOXES, _TENSORS = ({"type": "array", "items": each} for each in (_BOX, _TENSOR))

DETECT = {
    "parameters": _PARAMETERS,
    "requestBody": {
        "description": "The image file itself, not a form.",
        "required": True,
        "content": {f"image/{kind}": _FILE for kind in ("jpeg", "png", "webp", "bmp")},
    },
    "responses": {
        "200": _json(
            "Boxes in pixels of the upright image, best first.",
            _object(width=int, height=int, detections=_BOXES, capped=bool),
            '{"width": 640, "height": 480, "capped": false, "detections": [{"xyxy": '
            '[48.2, 60.5, 310.0, 402.7], "score": 0.91, "class_id": 16, "name": "dog"}]}',
        ),
        "4XX": _REFUSAL,
    },
}
INFER = {
    "parameters": _PARAMETERS,
    "requestBody": {
        "required": True,
        **_json(
            "One input: `images` (BYTES; base64 in JSON), or `bgr` or `rgb` (UINT8). Binary "
            "tensors follow the JSON, whose length goes in `Inference-Header-Content-Length`.",
            _object(id=str, parameters=dict, inputs=_TENSORS, outputs=list[dict]),
            '{"parameters": {"conf": 0.4}, "inputs": [{"name": "images", "datatype": "BYTES", '
            '"shape": [1], "data": ["/9j/4AAQ..."]}], "outputs": [{"name": "num_dets"}]}',
        ),
    },
    "responses": {
        "200": _json(
            "`num_dets`, `det_boxes`, `det_scores`, `det_classes` and `capped`, or those named.",
            _object(model_name=str, model_version=str, id=str, outputs=_TENSORS),
            '{"model_name": "best", "model_version": "1", "outputs": [{"name": "num_dets", '
            '"datatype": "INT32", "shape": [1, 1], "data": [3]}]}',
        ),
        "4XX": _REFUSAL,
    },
}


def describe(app: FastAPI) -> dict[str, Any]:
    """The app's document, with the key that `Gate` checks and without FastAPI's unused 422."""
    document = app.openapi()
    for operations in document["paths"].values():
        for operation in operations.values():
            operation["responses"].pop("422", None)
    schemes = {"securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}}
    return document | {"components": schemes, "security": [{"key": []}, {}]}
