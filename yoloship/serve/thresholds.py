"""A request's thresholds, from its query string or its v2 parameters."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from yoloship.artefact.manifest import Manifest
from yoloship.errors import YoloshipError
from yoloship.runtime.detections import Settings
from yoloship.serve.limits import MAX_BOXES, MAX_CLASS_ENTRIES, RefusalError

# Name: JSON schema type, and what the API reference says of it.
THRESHOLDS = {
    "conf": ("number", "Keep scores over this, 0 to 1."),
    "iou": ("number", "Suppress boxes of a class that overlap more, 0 to 1."),
    "classes": ("string", "Report only these names or ids: `person,car`."),
    "class_conf": ("string", "Some classes' own `conf`: `person:0.6,car:0.3`."),
    "agnostic": ("boolean", "Let boxes suppress each other whatever their classes."),
    "max_detections": ("integer", f"The most boxes in one image, 1 to {MAX_BOXES:,}."),
}
_FLAGS = {"true": True, "1": True, "false": False, "0": False}


def read_settings(given: Iterable[tuple[str, Any]], manifest: Manifest) -> Settings:
    """Values are text or JSON. A repeated list grows; any other repeated name is replaced."""
    fields: dict[str, Any] = {}
    for name, value in given:
        if name not in THRESHOLDS:
            raise RefusalError(400, f"Unknown parameter '{name}': use {', '.join(THRESHOLDS)}.")
        try:
            parsed = _PARSERS[name](value)
        except (ValueError, KeyError):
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


def _number(value: Any) -> float:
    return float(str(value))


def _entries(value: Any) -> list[Any]:
    return value if isinstance(value, list) else str(value).split(",")


def _classes(value: Any) -> list[str | int]:
    return [entry if isinstance(entry, int) else str(entry) for entry in _entries(value)]


def _class_conf(value: Any) -> list[tuple[str, float]]:
    if isinstance(value, dict):
        return [(key, _number(conf)) for key, conf in value.items()]
    # At the last separator, since a class's name may hold one too.
    pairs = [re.split(r"[:=](?=[^:=]*$)", str(entry)) for entry in _entries(value)]
    return [(key, _number(conf)) for key, conf in pairs]


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "conf": _number,
    "iou": _number,
    "classes": _classes,
    "class_conf": _class_conf,
    "agnostic": lambda value: _FLAGS[str(value).lower()],
    "max_detections": lambda value: int(str(value)),
}
