"""YOLOv7's layers as graph nodes, for built-in networks, YAML files and weight files alike.

Layer `i` is named `model.i`, and its parts as in published weight files, so that their tensors
load by key.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from yoloship.artefact.manifest import BOX_FIELDS, Level
from yoloship.artefact.options import numbered_names
from yoloship.errors import ModelError
from yoloship.model import ops
from yoloship.model.builder import GraphBuilder
from yoloship.model.graph import Model

Anchors = Sequence[Sequence[tuple[float, float]]]  # level, anchor, (width, height) in pixels
Act = ops.Activation | bool  # True: the network's usual one; False: none
SPP_KERNELS = (5, 9, 13)


class Stored:
    """What a weight file says of the parts of a network. This base stands for no file."""

    def holds(self, name: str, default: bool) -> bool:
        """Whether an optional part exists."""
        return default

    def revise(self, name: str, op: ops.Op) -> ops.Op | None:
        """A part as the file has it, or None if it is absent, such as a folded batch norm."""
        return op

    def anchors(self, head: str) -> Anchors | None:
        """A head's anchors, in the order of its inputs, if the file has them."""
        return None


class Layers:
    """Each public method appends one numbered layer and returns the node that holds its result."""

    def __init__(
        self,
        activation: ops.Activation = ops.SILU,
        width: float = 1.0,
        stored: Stored | None = None,
        unscaled_channels: int = 0,
    ) -> None:
        self.builder = GraphBuilder()
        self.stored = stored or Stored()
        self.count = 0  # of numbered layers
        self._activation = activation
        self._width = width
        self._unscaled_channels = unscaled_channels
        self._copy_name = ""

    def conv(
        self,
        x: str,
        channels: int,
        kernel: int = 1,
        stride: int = 1,
        padding: int | None = None,
        groups: int = 1,
        act: Act = True,
    ) -> str:
        padding = kernel // 2 if padding is None else padding
        op = ops.Conv(self._scaled(channels), kernel, stride, padding, groups)
        return self._unit(self._next(), x, op, act)

    def pool(self, x: str, kernel: int = 2, stride: int = 2, padding: int = 0) -> str:
        return self._add(f"{self._next()}.m", ops.MaxPool(kernel, stride, padding, padding), x)

    def samepool(self, x: str, kernel: int, stride: int = 1) -> str:
        return self.pool(x, kernel, stride, kernel // 2)

    def upsample(self, x: str, factor: int = 2) -> str:
        return self._add(self._next(), ops.Upsample(factor), x)

    def reorg(self, x: str) -> str:
        return self.builder.add(self._next(), ops.SpaceToDepth(), x)

    def concat(self, *inputs: str) -> str:
        return self.builder.add(self._next(), ops.Concat(), *inputs)

    def shortcut(self, first: str, second: str) -> str:
        return self.builder.add(self._next(), ops.Add(), first, second)

    def downc(self, x: str, channels: int, stride: int = 2) -> str:
        name, half = self._next(), self._scaled(channels) // 2
        entry = self._unit(f"{name}.cv1", x, ops.Conv(self.builder.channels(x)))
        strided = self._unit(f"{name}.cv2", entry, ops.Conv(half, 3, stride, 1))
        pooled = self._add(f"{name}.mp", ops.MaxPool(stride, stride), x)
        pooled = self._unit(f"{name}.cv3", pooled, ops.Conv(half))
        return self.builder.add(f"{name}.join", ops.Concat(), strided, pooled)

    def sppcspc(
        self, x: str, channels: int, expansion: float = 0.5, kernels: Sequence[int] = SPP_KERNELS
    ) -> str:
        name, channels, add = self._next(), self._scaled(channels), self.builder.add
        inner = max(1, int(2 * channels * expansion))

        def part(number: int, source: str, kernel: int = 1, out: int = inner) -> str:
            return self._unit(f"{name}.cv{number}", source, ops.Conv(out, kernel, 1, kernel // 2))

        deep = part(4, part(3, part(1, x), 3))
        pools = [
            self._add(f"{name}.m.{index}", ops.MaxPool(size, 1, size // 2, size // 2), deep)
            for index, size in enumerate(kernels)
        ]
        deep = part(6, part(5, add(f"{name}.pools", ops.Concat(), deep, *pools)), 3)
        return part(7, add(f"{name}.join", ops.Concat(), deep, part(2, x)), out=channels)

    def repconv(
        self,
        x: str,
        channels: int,
        stride: int = 1,
        groups: int = 1,
        act: Act = True,
        fused: bool = False,
    ) -> str:
        name, channels = self._next(), self._scaled(channels)
        if self.stored.holds(f"{name}.rbr_reparam", fused):
            merged = ops.Conv(channels, 3, stride, 1, groups, bias=True)
            return self._activate(name, self._add(f"{name}.rbr_reparam", merged, x), act)
        branches = []
        for branch, kernel in (("rbr_dense", 3), ("rbr_1x1", 1)):
            op = ops.Conv(channels, kernel, stride, kernel // 2, groups)
            conv = self._add(f"{name}.{branch}.0", op, x)
            branches.append(self._add(f"{name}.{branch}.1", ops.BatchNorm(), conv))
        keeps_shape = self.builder.channels(x) == channels and stride == 1
        if self.stored.holds(f"{name}.rbr_identity", keeps_shape):
            branches.append(self._add(f"{name}.rbr_identity", ops.BatchNorm(), x))
        return self._activate(name, self.builder.add(f"{name}.sum", ops.Add(), *branches), act)

    def series(self, x: str, copies: Sequence[Callable[[str], str]]) -> str:
        """Layers in a chain that share one number."""
        name = self._next()
        for index, layer in enumerate(copies):
            self._copy_name = f"{name}.{index}"
            x = layer(x)
        return x

    def detect(
        self,
        features: Sequence[str],
        anchors: Anchors,
        classes: int,
        *,
        implicit: bool = True,
        **manifest: Any,
    ) -> Model:
        """Finish with a head on each feature map, and return a model that has no weights yet.

        Features beyond the levels of `anchors` get auxiliary heads.
        """
        name = self._next()
        anchors = self.stored.anchors(name) or anchors
        levels = len(anchors)
        if len(features) not in (levels, 2 * levels):
            raise ModelError(f"the head reads {len(features)} maps but has {levels} anchor levels")
        op = ops.Conv(len(anchors[0]) * (BOX_FIELDS + classes), bias=True)
        implicit = self.stored.holds(f"{name}.ia.0", implicit)
        heads = []
        for index, (x, sizes) in enumerate(zip(features, anchors, strict=False)):
            x = self.builder.add(f"{name}.ia.{index}", ops.Shift(), x) if implicit else x
            x = self._add(f"{name}.m.{index}", op, x)
            x = self.builder.add(f"{name}.im.{index}", ops.Scale(), x) if implicit else x
            pairs = tuple((float(width), float(height)) for width, height in sizes)
            heads.append((x, Level(self.builder.stride(x), pairs)))
        aux = [self._add(f"{name}.m2.{i}", op, x) for i, x in enumerate(features[levels:])]
        # A weight file may have given the heads another width.
        classes = self.builder.channels(heads[0][0]) // len(anchors[0]) - BOX_FIELDS
        if classes < 1:
            raise ModelError(f"the head is too narrow for {len(anchors[0])} anchors a level")
        # YOLOv7's loss leaves a lone class output untrained.
        manifest.setdefault("score_rule", "objectness" if classes == 1 else "product")
        return self.builder.build(heads, aux, names=numbered_names(classes), **manifest)

    def _next(self) -> str:
        if name := self._copy_name:
            self._copy_name = ""
            return name
        self.count += 1
        return f"model.{self.count - 1}"

    def _scaled(self, channels: int) -> int:
        if channels == self._unscaled_channels:
            return channels
        return math.ceil(channels * self._width / 8) * 8

    def _add(self, name: str, op: ops.Op, x: str) -> str:
        revised = self.stored.revise(name, op)
        return x if revised is None else self.builder.add(name, revised, x)

    def _unit(self, name: str, x: str, op: ops.Conv, act: Act = True) -> str:
        x = self._add(f"{name}.bn", ops.BatchNorm(), self._add(f"{name}.conv", op, x))
        return self._activate(name, x, act)

    def _activate(self, name: str, x: str, act: Act) -> str:
        if act is False:
            return x
        return self._add(f"{name}.act", self._activation if act is True else act, x)
