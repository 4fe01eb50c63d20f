"""A YOLOv7 model YAML as a graph. Its strings are matched against tables, never evaluated."""

import math
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import yaml
from msgspec import Meta, Struct

from yoloship.errors import ModelError
from yoloship.files import read_text
from yoloship.model import ops
from yoloship.model.builder import MAX_CHANNELS
from yoloship.model.graph import INPUT, Model
from yoloship.model.importers.side_files import MAX_TEXT_BYTES
from yoloship.model.layers import SPP_KERNELS, Act, Anchors, Layers, Stored
from yoloship.runtime.manifest import BOX_FIELDS

MAX_NESTING = 16
HEADS = ("Detect", "IDetect", "IAuxDetect")
# By class name in torch.nn. LeakyReLU's slope is its own default.
TORCH_ACTIVATIONS: dict[str, ops.Activation | None] = {
    "ELU": ops.Activation("elu"),
    "Hardswish": ops.Activation("hardswish"),
    "Hardtanh": ops.Activation("hardtanh"),
    "Identity": None,
    "LeakyReLU": ops.Activation("leaky_relu", 0.01),
    "Mish": ops.Activation("mish"),
    "ReLU": ops.Activation("relu"),
    "ReLU6": ops.Activation("relu6"),
    "SELU": ops.Activation("selu"),
    "SiLU": ops.SILU,
    "Sigmoid": ops.Activation("sigmoid"),
    "Tanh": ops.Activation("tanh"),
}
_CALL = re.compile(
    r"(?:torch\.)?nn\.(\w+)\((?:(?:negative_slope=)?(\d*\.?\d+(?:e-\d+)?),?)?"
    r"(?:(?:inplace=)?(?:True|False))?\)"
)
_CONSTANTS = {"None": None, "True": True, "False": False}

Channels = Annotated[int, Meta(gt=0, le=MAX_CHANNELS)]
Small = Annotated[int, Meta(gt=0, le=255)]
Multiple = Annotated[float, Meta(gt=0, le=16)]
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


class _Arguments(Struct, array_like=True, forbid_unknown_fields=True):
    """A module's arguments, in their order and with their defaults."""

    def append(self, net: Layers, *inputs: str) -> str:
        raise NotImplementedError


class _Conv(_Arguments):
    channels: Channels
    kernel: Small = 1
    stride: Small = 1
    padding: Annotated[int, Meta(ge=0, le=255)] | None = None
    groups: Channels = 1
    act: bool | str | None = True

    def append(self, net: Layers, *inputs: str) -> str:
        geometry = self.kernel, self.stride, self.padding, self.groups
        return net.conv(inputs[0], self.channels, *geometry, _activation(self.act))


class _RepConv(_Arguments):
    channels: Channels
    kernel: Literal[3] = 3
    stride: Small = 1
    padding: Literal[1] | None = None
    groups: Channels = 1
    act: bool | str | None = True
    deploy: bool = False

    def append(self, net: Layers, *inputs: str) -> str:
        act = _activation(self.act)
        return net.repconv(inputs[0], self.channels, self.stride, self.groups, act, self.deploy)


class _DownC(_Arguments):
    channels: Annotated[int, Meta(gt=1, le=MAX_CHANNELS)]
    stride: Small = 2

    def append(self, net: Layers, *inputs: str) -> str:
        return net.downc(inputs[0], self.channels, self.stride)


class _SppCspc(_Arguments):
    channels: Channels
    unused_shortcut: Any = None
    unused_groups: Any = None
    expansion: Multiple = 0.5
    kernels: tuple[Small, ...] = SPP_KERNELS

    def append(self, net: Layers, *inputs: str) -> str:
        return net.sppcspc(inputs[0], self.channels, self.expansion, self.kernels)


class _DownPool(_Arguments):
    kernel: Small = 2

    def append(self, net: Layers, *inputs: str) -> str:
        return net.pool(inputs[0], self.kernel, self.kernel)


class _SamePool(_Arguments):
    kernel: Small = 3
    stride: Small = 1

    def append(self, net: Layers, *inputs: str) -> str:
        return net.samepool(inputs[0], self.kernel, self.stride)


class _ReOrg(_Arguments):
    def append(self, net: Layers, *inputs: str) -> str:
        return net.reorg(inputs[0])


class _Upsample(_Arguments):
    size: None
    factor: Small
    mode: Literal["nearest"] = "nearest"

    def append(self, net: Layers, *inputs: str) -> str:
        return net.upsample(inputs[0], self.factor)


class _Concat(_Arguments):
    axis: Literal[1] = 1

    def append(self, net: Layers, *inputs: str) -> str:
        return net.concat(*inputs)


class _Shortcut(_Arguments):
    unused: Any = None

    def append(self, net: Layers, *inputs: str) -> str:
        if len(inputs) < 2:
            raise ModelError("it needs two inputs")
        return net.shortcut(inputs[0], inputs[1])


_MODULES: dict[str, type[_Arguments]] = {
    "Conv": _Conv,
    "RepConv": _RepConv,
    "DownC": _DownC,
    "SPPCSPC": _SppCspc,
    "MP": _DownPool,
    "SP": _SamePool,
    "ReOrg": _ReOrg,
    "nn.Upsample": _Upsample,
    "Concat": _Concat,
    "Shortcut": _Shortcut,
}


def layer(net: Layers, module: str, arguments: list[Any]) -> Callable[..., str]:
    """The function that appends a module, given the nodes that it reads."""
    if module not in _MODULES:
        known = ", ".join([*_MODULES, *HEADS])
        raise ModelError(f"this module is not supported. YOLOv7's are: {known}")
    parsed = msgspec.convert(arguments, _MODULES[module])

    def append(*inputs: str) -> str:
        if len(inputs) > 1 and module not in ("Concat", "Shortcut"):
            raise ModelError("it takes one input")
        return parsed.append(net, *inputs)

    return append


def resolve_sources(results: list[str], sources: int | list[int]) -> list[str]:
    """The nodes that a row's `from` means, given the earlier rows' results."""
    if not results and sources in (-1, [-1]):
        return [INPUT]
    indices = [sources] if isinstance(sources, int) else sources
    if not indices or not all(-len(results) <= index < len(results) for index in indices):
        raise ModelError(f"from={sources} is not an earlier layer")
    return [results[index] for index in indices]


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
    arguments = [_CONSTANTS.get(a, a) if isinstance(a, str) else a for a in row.arguments]
    append = layer(net, row.module, arguments)
    count = round(row.count * document.depth_multiple) if row.count > 1 else 1
    if count <= 1 or row.module in ("DownC", "SPPCSPC"):
        return append(*inputs)
    if len(inputs) > 1:
        raise ModelError("a row with several inputs cannot be repeated")
    return net.series(inputs[0], [append] * count)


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


def _activation(written: bool | str | None) -> Act:
    if not isinstance(written, str):
        return bool(written)
    call = _CALL.fullmatch("".join(written.split()))
    if not call or call[1] not in TORCH_ACTIVATIONS or (call[2] and call[1] != "LeakyReLU"):
        known = ", ".join(f"nn.{name}()" for name in TORCH_ACTIVATIONS)
        raise ModelError(f"activation '{written[:80]}' is not supported. Known: {known}")
    if call[2]:
        return ops.Activation("leaky_relu", float(call[2]))
    return TORCH_ACTIVATIONS[call[1]] or False


def _load(path: Path) -> tuple[_Document, list[int]]:
    """The document, and the line of each row."""
    text = read_text(path, ModelError, MAX_TEXT_BYTES)
    loader_type = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    try:
        _check_nesting(path, yaml.parse(text, loader_type))
        loader = loader_type(text)
        root: Any = loader.get_single_node()
        content = loader.construct_document(root) if root else None
    except (yaml.YAMLError, ValueError) as error:
        raise ModelError(f"{path}: not valid YAML: {' '.join(str(error).split())}") from error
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


def _check_nesting(path: Path, events: Iterable[Any]) -> None:
    """Refuse what would exhaust the stack or, through merge keys, the memory."""
    depth = 0
    for event in events:
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        place = f"{path}:{event.start_mark.line + 1}"
        if depth > MAX_NESTING:
            raise ModelError(f"{place}: nested deeper than the limit of {MAX_NESTING}.")
        if isinstance(event, yaml.ScalarEvent) and event.value == "<<":
            raise ModelError(f"{place}: merge keys (<<) are not supported.")
