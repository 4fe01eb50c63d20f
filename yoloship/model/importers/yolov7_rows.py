"""The modules that a YOLOv7 row may name. Strings are matched against tables, never evaluated."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from yoloship.errors import ModelError
from yoloship.model import ops
from yoloship.model.builder import MAX_CHANNELS
from yoloship.model.graph import INPUT
from yoloship.model.layers import SPP_KERNELS, Act, Layers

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

Channels = Annotated[int, Meta(gt=0, le=MAX_CHANNELS)]
Small = Annotated[int, Meta(gt=0, le=255)]
Multiple = Annotated[float, Meta(gt=0, le=16)]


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
