"""An upstream YOLOv7 checkpoint, which pickles whole modules, as a model.

The network is read from the modules, not from the YAML stored with them: that is stale once
anchors were refitted, channels pruned or an activation replaced.
"""

import logging
from pathlib import PurePath
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from yoloship.errors import ModelError
from yoloship.model import ops
from yoloship.model.builder import MAX_NODES
from yoloship.model.graph import Model
from yoloship.model.importers.stored_tensors import StoredTensors
from yoloship.model.importers.torch_file import Tensor, TorchFile
from yoloship.model.importers.unpickle import Record
from yoloship.model.importers.yolov7_rows import (
    HEADS,
    TORCH_ACTIVATIONS,
    Channels,
    layer,
    resolve_sources,
)
from yoloship.model.layers import Layers

MAX_DEPTH = 8
_ANY_WIDTH = 8  # stands for a layer's channels until its tensors say

log = logging.getLogger(__name__)


class _Module(NamedTuple):
    kind: str  # its class, without the package
    attributes: dict[str, Any]
    children: list[str]  # dotted names


class _Containers(Struct, rename=lambda name: f"_{name}"):
    parameters: dict[str, Any]
    buffers: dict[str, Any]
    modules: dict[str, Any]


class _Conv2d(Struct):
    kernel_size: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int]
    groups: Channels
    padding_mode: Literal["zeros"] = "zeros"


class _MaxPool2d(Struct):
    # msgspec misreads, and can crash on, a union of constrained types: `_square` checks these.
    kernel_size: int | tuple[int, int]
    stride: int | tuple[int, int]
    padding: int | tuple[int, int]
    dilation: Literal[1]
    ceil_mode: bool


class _Upsample(Struct):
    size: None
    scale_factor: Annotated[float, Meta(ge=1, le=255, multiple_of=1)]
    mode: Literal["nearest"]


class _Settings(Struct):
    """Those of batch norms and activations, with the values that the graph assumes."""

    eps: Annotated[float, Meta(gt=0, le=1)] = 1e-3
    negative_slope: Annotated[float, Meta(ge=-1, le=1)] = 0.01
    alpha: Annotated[float, Meta(ge=1, le=1)] = 1.0
    min_val: float = -1.0
    max_val: float = 1.0


class _StoredModules(StoredTensors):
    """Each part as its module describes it."""

    def __init__(self, file: TorchFile, root: Record) -> None:
        self.modules: dict[str, _Module] = {}
        tensors: dict[str, Tensor] = {}
        pending = [("", root)]
        while pending:
            name, record = pending.pop()
            if not isinstance(record, Record):
                raise ModelError(f"{name[:200]} is not a module")
            held, prefix = msgspec.convert(record.state, _Containers), f"{name}." if name else ""
            for key, value in (held.parameters | held.buffers).items():
                if tensor := file.tensor(value):
                    tensors[prefix + key] = tensor
            children = {prefix + key: v for key, v in held.modules.items() if v is not None}
            self.modules[name] = _Module(record.name.rpartition(".")[2], record.state, [*children])
            pending += children.items()
            if name.count(".") > MAX_DEPTH or len(pending) + len(self.modules) > MAX_NODES:
                raise ModelError(f"over the limit of {MAX_NODES:,} modules, {MAX_DEPTH} deep")
            if len(tensors) > 5 * MAX_NODES:
                raise ModelError(f"over the limit of {5 * MAX_NODES:,} tensors")
        super().__init__(tensors)

    def revise(self, name: str, op: ops.Op) -> ops.Op | None:
        kind, attributes, _ = self.modules.get(name, _Module("missing", {}, []))
        match op, kind:
            case ops.Conv(), "Conv2d":
                conv = msgspec.convert(attributes, _Conv2d)
                kernel, stride = _square(conv.kernel_size), _square(conv.stride)
                padding, dilation = _square(conv.padding, 0), _square(conv.dilation)
                op = ops.Conv(_ANY_WIDTH, kernel, stride, padding, conv.groups, dilation)
                return super().revise(name, op)
            case ops.BatchNorm(), "BatchNorm2d" | "SyncBatchNorm":
                return ops.BatchNorm(msgspec.convert(attributes, _Settings).eps)
            case ops.BatchNorm(), "missing" | "Identity":
                return None
            case ops.Activation(), _ if kind in TORCH_ACTIVATIONS:
                settings = msgspec.convert(attributes, _Settings)
                if kind == "LeakyReLU":
                    return ops.Activation("leaky_relu", settings.negative_slope)
                if kind != "Hardtanh" or (settings.min_val, settings.max_val) == (-1, 1):
                    return TORCH_ACTIVATIONS[kind]
            case ops.MaxPool(), "MaxPool2d":
                pool = msgspec.convert(attributes, _MaxPool2d)
                kernel, stride = _square(pool.kernel_size), _square(pool.stride)
                padding = _square(pool.padding, 0)
                if not pool.ceil_mode and 2 * padding <= kernel:
                    return ops.MaxPool(kernel, stride, padding, padding)
            case ops.Upsample(), "Upsample":
                return ops.Upsample(int(msgspec.convert(attributes, _Upsample).scale_factor))
        raise ModelError(f"{name} ({kind}) is not supported in this place or with these settings")


def read_modules(file: TorchFile, root: Record) -> Model:
    """`root` is upstream's `Model` object."""
    stored = _StoredModules(file, root)
    net, results = Layers(stored=stored), list[str]()
    names = stored.modules["model"].children if "model" in stored.modules else []
    for index, name in enumerate(names):
        module = stored.modules[name]
        try:
            sources: Any = msgspec.convert(module.attributes.get("f"), int | list[int])
            inputs = resolve_sources(results, sources)
            if module.kind in HEADS and index == len(names) - 1:
                model = _head(net, stored, name, inputs)
                break
            results.append(_append(net, stored, module, inputs))
        except (ModelError, msgspec.ValidationError) as error:
            raise ModelError(f"layer {index} ({module.kind}): {error}") from error
    else:
        raise ModelError(f"its last layer is not a YOLOv7 head: {', '.join(HEADS)}")
    return _named(stored.load(model), root.state.get("names"))


def _append(net: Layers, stored: _StoredModules, module: _Module, inputs: list[str]) -> str:
    if module.kind == "Sequential":
        copies = [stored.modules[name] for name in module.children]
        return net.series(inputs[0], [layer(net, *_as_row(stored, copy)) for copy in copies])
    return layer(net, *_as_row(stored, module))(*inputs)


def _as_row(stored: _StoredModules, module: _Module) -> tuple[str, list[Any]]:
    """A YAML row with a module's parts. `revise` then gives each part its real settings."""
    match module.kind:
        case "Conv" | "RepConv" | "DownC":
            return module.kind, [_ANY_WIDTH]
        case "SPPCSPC":
            pools = [stored.modules[name] for name in module.children if name.endswith(".m")]
            kernels = [1 for pool in pools for _ in pool.children]
            return module.kind, [_ANY_WIDTH, None, None, 0.5, kernels]
        case "Upsample":
            return "nn.Upsample", [None, 2]
        case "Concat":
            return module.kind, [module.attributes.get("d", 1)]
    return module.kind, []


def _head(net: Layers, stored: _StoredModules, name: str, inputs: list[str]) -> Model:
    if "forward" in stored.modules[name].attributes:  # upstream's mark of a fused head
        stored.drop_folded_implicit()
    if (anchors := stored.anchors(name)) is None:
        raise ModelError("it has no anchor_grid, as in YOLOv5, which is not supported")
    described = stored.modules[""].attributes.get("yaml_file")
    stem = PurePath(described).stem if isinstance(described, str) else "custom"
    return net.detect(inputs, anchors, 1, architecture=f"yolov7/{stem}")


def _named(model: Model, names: object) -> Model:
    listed = list(names.values()) if isinstance(names, dict) else names
    count = len(model.manifest.names)
    if not isinstance(listed, list | tuple) or not all(isinstance(n, str | int) for n in listed):
        log.info("The checkpoint has no class names: they are numbered. Give them with --names.")
    elif len(listed) != count:
        log.warning("The checkpoint has %d names for %d classes: use --names.", len(listed), count)
    else:
        return model.with_manifest(names=tuple(map(str, listed)))
    return model


def _square(size: int | tuple[int, int], minimum: int = 1) -> int:
    down, across = (size, size) if isinstance(size, int) else size
    if not minimum <= down == across <= 255:
        raise ModelError(f"a kernel, stride or padding is not a square of {minimum} to 255")
    return down
