"""A request's thresholds, from its query string or its v2 parameters."""

import re
from collections.abc import Iterable
from typing import Any

import msgspec

from yoloship.artefact.manifest import Manifest
from yoloship.errors import YoloshipError
from yoloship.runtime.detections import Settings
from yoloship.serve.limits import MAX_BOXES, MAX_CLASS_ENTRIES, RefusalError

# Name: its type, and what the API reference says of it.
THRESHOLDS: dict[str, tuple[type, str]] = {
    "conf": (float, "Keep scores over this, 0 to 1."),
    "iou": (float, "Suppress boxes of a class that overlap more, 0 to 1."),
    "classes": (str, "Report only these names or ids: `person,car`."),
    "class_conf": (str, "Some classes' own `conf`: `person:0.6,car:0.3`."),
    "agnostic": (bool, "Let boxes suppress each other whatever their classes."),
    "max_detections": (int, f"The most boxes in one image, 1 to {MAX_BOXES:,}."),
}


def read_settings(given: Iterable[tuple[str, Any]], manifest: Manifest) -> Settings:
    """Values are text or JSON. A repeated list grows; any other repeated name is replaced."""
    fields: dict[str, Any] = {}
    for name, value in given:
        if name not in THRESHOLDS:
            raise RefusalError(400, f"Unknown parameter '{name}': use {', '.join(THRESHOLDS)}.")
        try:
            parsed = _parse(name, value)
        except (ValueError, msgspec.ValidationError):
            raise RefusalError(400, f"Cannot read {name}. {THRESHOLDS[name][1]}") from None
        if isinstance(parsed, list):
            parsed = fields.get(name, []) + parsed
            if len(parsed) > MAX_CLASS_ENTRIES:
                raise RefusalError(400, f"{name} has over {MAX_CLASS_ENTRIES:,} entries.")
        fields[name] = parsed
    if not 0 < (most := fields.get("max_detections", 1)) <= MAX_BOXES:
        raise RefusalError(400, f"max_detections must be 1 to {MAX_BOXES:,}, not {most}.")
    try:
        settings = Settings(**fields)
        settings.floors(manifest)  # so that an unknown class fails here, not in a shared batch
    except YoloshipError as error:
        raise RefusalError(400, str(error)) from None
    return settings


def _parse(name: str, value: Any) -> Any:
    kind = THRESHOLDS[name][0]
    if kind is str:
        return _classes(value) if name == "classes" else _class_conf(value)
    # msgspec reads JSON's numbers only, and people type `.5`.
    return msgspec.convert(value, bool, strict=False) if kind is bool else kind(str(value))


def _entries(value: Any) -> list[Any]:
    return value if isinstance(value, list) else str(value).split(",")


def _classes(value: Any) -> list[str | int]:
    return [entry if isinstance(entry, int) else str(entry) for entry in _entries(value)]


def _class_conf(value: Any) -> list[tuple[str, float]]:
    if isinstance(value, dict):
        return [(key, float(str(conf))) for key, conf in value.items()]
    # At the last separator, since a class's name may hold one too.
    pairs = [re.split(r"[:=](?=[^:=]*$)", str(entry)) for entry in _entries(value)]
    return [(key, float(str(conf))) for key, conf in pairs]
