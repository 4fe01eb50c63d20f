"""Read another tool's YAML as plain data, within limits that a small file cannot get round."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from yoloship.errors import YoloshipError
from yoloship.files import read_text

MAX_NESTING = 16
MAX_VALUES = 250_000  # an alias counts as everything that it stands for


def read_yaml_tree(
    path: Path, error_type: type[YoloshipError], max_bytes: int, *, text_only: bool = False
) -> tuple[Any, Any]:
    """The content, and its root node, which knows lines. `text_only` leaves scalars as written."""
    # YAML forbids the tabs that editors insert.
    text = read_text(path, error_type, max_bytes).expandtabs(4)
    loader_type = yaml.CBaseLoader if text_only else yaml.CSafeLoader
    try:
        _check_limits(yaml.parse(text, loader_type), path, error_type)
        loader = loader_type(text)
        root = loader.get_single_node()
        return loader.construct_document(root) if root else None, root
    except yaml.MarkedYAMLError as error:
        place = f"{path}:{error.problem_mark.line + 1}" if error.problem_mark else path
        escape = "quoted scalar" in (error.context or "") and "\\" in text
        advice = " Put a Windows path in single quotes." if escape else ""
        raise error_type(f"{place}: not valid YAML: {error.problem}.{advice}") from error
    # PyYAML lets the built-in errors through for a value that does not suit its tag.
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:
        cause = " ".join(str(error).split())[:200]
        raise error_type(f"{path}: not valid YAML: {cause}.") from error


def _check_limits(events: Iterable[Any], path: Path, error_type: type[YoloshipError]) -> None:
    values = 0
    opened: list[tuple[str | None, int]] = []  # each collection's anchor, and the values before it
    size_of: dict[str | None, int] = {}
    for event in events:
        if isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            size_of[anchor] = values - before
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
            values += 1
        else:
            values += size_of.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        line = event.start_mark.line + 1
        if len(opened) > MAX_NESTING:
            raise error_type(f"{path}:{line}: nested deeper than the limit of {MAX_NESTING}.")
        if values > MAX_VALUES:
            raise error_type(f"{path}:{line}: over the limit of {MAX_VALUES:,} values.")
