"""A YOLOv7 model YAML as a graph."""

import math
import re
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from yoloship.artefact.foreign_yaml import read_yaml_tree
from yoloship.artefact.manifest import BOX_FIELDS
from yoloship.errors import ModelError
from yoloship.model import ops
from yoloship.model.graph import Model
from yoloship.model.importers.side_files import MAX_TEXT_BYTES
from yoloship.model.importers.yolov7_rows import (
    HEADS,
    Channels,
    Multiple,
    Small,
    layer,
    resolve_sources,
)
from yoloship.model.layers import Anchors, Layers, Stored

_CONSTANTS = {"None": None, "True": True, "False": False}
_NUMBER_LIST = re.compile(r"[(\[]( *[0-9]{1,9} *,)+( *[0-9]{1,9})? *[)\]]")

Side = Annotated[float, Meta(gt=0, le=1e6)]


class _Document(Struct):
    nc: Channels
    anchors: list[list[Side]] | int  # a list a level, or the number on each
    backbone: list[Any]
    head: list[Any]
    depth_multiple: Multiple = 1.0
    width_multiple: Multiple = 1.0
    ch: Literal[3] = 3

    @property
    def anchors_a_level(self) -> int:
        anchors = self.anchors
        return anchors if isinstance(anchors, int) else min(map(len, anchors), default=0) // 2

    def __post_init__(self) -> None:
        if not 1 <= self.anchors_a_level <= 255:
            raise ValueError("'anchors' must give each level 1 to 255 anchors")


class _Row(Struct, array_like=True, forbid_unknown_fields=True):
    sources: int | list[int]
    count: Small
    module: str
    arguments: list[Any]


def read_yaml(
    path: Path, classes: int | None = None, width: float = 1.0, stored: Stored | None = None
) -> Model:
    """The network, without weights. `classes` replaces the file's; `width` multiplies its own."""
    document, lines = _load(path)
    classes = classes or document.nc
    # The format leaves a width that equals the head's unscaled.
    head_channels = document.anchors_a_level * (BOX_FIELDS + classes)
    net = Layers(ops.SILU, document.width_multiple * width, stored, head_channels)
    rows, results = document.backbone + document.head, list[str]()
    for index, (written, line) in enumerate(zip(rows, lines, strict=True)):
        module = "row"
        try:
            row = msgspec.convert(written, _Row)
            module = row.module[:80]
            inputs = resolve_sources(results, row.sources)
            if module in HEADS:
                if index + 1 < len(rows):
                    raise ModelError("the head must be the last row")
                return _head(net, row, inputs, document, classes, f"yolov7/{path.stem}")
            results.append(_append(net, row, inputs, document))
        except (ModelError, msgspec.ValidationError) as error:
            raise ModelError(f"{path}:{line}: {module}: {str(error).rstrip('.')}.") from error
    raise ModelError(f"{path}: the last row must be a head: {', '.join(HEADS)}.")


def _append(net: Layers, row: _Row, inputs: list[str], document: _Document) -> str:
    append = layer(net, row.module, [_literal(argument) for argument in row.arguments])
    count = round(row.count * document.depth_multiple) if row.count > 1 else 1
    if count <= 1 or row.module in ("DownC", "SPPCSPC"):
        return append(*inputs)
    if len(inputs) > 1:
        raise ModelError("a row with several inputs cannot be repeated")
    return net.series(inputs[0], [append] * count)


def _literal(argument: object) -> object:
    """The value of a string such as `None` or `(5, 9, 13)`, which the format means as Python."""
    if not isinstance(argument, str):
        return argument
    if _NUMBER_LIST.fullmatch(argument):
        return [int(number) for number in re.findall("[0-9]+", argument)]
    return _CONSTANTS.get(argument, argument)


def _head(
    net: Layers, row: _Row, inputs: list[str], document: _Document, classes: int, name: str
) -> Model:
    if len(row.arguments) != 2 or row.arguments[0] not in ("nc", document.nc):
        raise ModelError("its arguments must be [nc, anchors]")
    if row.arguments[1] not in ("anchors", document.anchors):
        raise ModelError("write the anchors under the key 'anchors'")
    levels = max(1, len(inputs) // 2) if row.module == "IAuxDetect" else len(inputs)
    strides = [net.builder.stride(x) for x in inputs[:levels]]
    anchors = _anchors(document.anchors, strides)
    implicit = row.module != "Detect"
    return net.detect(inputs, anchors, classes, implicit=implicit, architecture=name)


def _anchors(written: list[list[float]] | int, strides: list[int]) -> Anchors:
    if isinstance(written, int):
        # Only a count: squares of 2 to 8 cells, which training refits if they suit the labels ill.
        cells = [2 * 4 ** ((index + 0.5) / written) for index in range(written)]
        return [[(round(side * stride),) * 2 for side in cells] for stride in strides]
    if len(written) != len(strides) or any(
        len(s) != len(written[0]) or len(s) % 2 for s in written
    ):
        raise ModelError(
            f"'anchors' needs {len(strides)} lists of width,height pairs, all of one length"
        )
    levels = [list(zip(sides[::2], sides[1::2], strict=True)) for sides in written]
    growth = math.prod(levels[-1][-1]) - math.prod(levels[0][0])
    return levels[::-1] if growth * (strides[-1] - strides[0]) < 0 else levels


def _load(path: Path) -> tuple[_Document, list[int]]:
    """The document, and the line of each row."""
    content, root = read_yaml_tree(path, ModelError, MAX_TEXT_BYTES)
    if isinstance(content, dict) and "backbone" in content and "anchors" not in content:
        raise ModelError(f"{path}: it has no 'anchors'. Anchor-free YOLOv8 is not supported.")
    if isinstance(content, dict) and "activation" in content:
        raise ModelError(f"{path}: the key 'activation' is YOLOv5's, and is not supported.")
    try:
        document = msgspec.convert(content, _Document)
    except msgspec.ValidationError as error:
        raise ModelError(f"{path}: not a YOLOv7 model YAML: {error}.") from error
    parts = {key.value: value.value for key, value in root.value}
    return document, [row.start_mark.line + 1 for row in parts["backbone"] + parts["head"]]
