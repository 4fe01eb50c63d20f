"""YOLOv7's layers as graph nodes.

Layer `i` is named `model.i`, and its parts as in published weight files, so that their tensors
load by key.
"""

import math
from collections.abc import Sequence

from yoloship.model import ops
from yoloship.model.builder import GraphBuilder
from yoloship.model.graph import Graph


class Layers:
    """Each public method appends one numbered layer and returns the node that holds its result."""

    def __init__(self, activation: ops.Activation = ops.SILU, width: float = 1.0) -> None:
        self.builder = GraphBuilder()
        self._activation = activation
        self._width = width
        self._count = 0

    def conv(self, x: str, channels: int, kernel: int = 1, stride: int = 1) -> str:
        return self._conv(self._next(), x, self._scaled(channels), kernel, stride)

    def downpool(self, x: str) -> str:
        return self.builder.add(self._next(), ops.MaxPool(2, 2), x)

    def samepool(self, x: str, kernel: int) -> str:
        return self._samepool(self._next(), x, kernel)

    def upsample(self, x: str) -> str:
        return self.builder.add(self._next(), ops.Upsample(2), x)

    def concat(self, *inputs: str) -> str:
        return self.builder.add(self._next(), ops.Concat(), *inputs)

    def sppcspc(self, x: str, channels: int) -> str:
        name, channels = self._next(), self._scaled(channels)

        def part(number: int, source: str, kernel: int = 1) -> str:
            return self._conv(f"{name}.cv{number}", source, channels, kernel)

        deep = part(4, part(3, part(1, x), 3))
        pools = [self._samepool(f"{name}.pool{size}", deep, size) for size in (5, 9, 13)]
        deep = part(6, part(5, self.builder.add(f"{name}.pools", ops.Concat(), deep, *pools)), 3)
        return part(7, self.builder.add(f"{name}.join", ops.Concat(), deep, part(2, x)))

    def repconv(self, x: str, channels: int) -> str:
        name, channels, add = self._next(), self._scaled(channels), self.builder.add
        branches = []
        for branch, kernel in (("rbr_dense", 3), ("rbr_1x1", 1)):
            conv = add(f"{name}.{branch}.0", ops.Conv(channels, kernel, padding=kernel // 2), x)
            branches.append(add(f"{name}.{branch}.1", ops.BatchNorm(), conv))
        if self.builder.channels(x) == channels:
            branches.append(add(f"{name}.rbr_identity", ops.BatchNorm(), x))
        return add(f"{name}.act", self._activation, add(f"{name}.sum", ops.Add(), *branches))

    def detect(self, features: Sequence[str], channels: int) -> Graph:
        """Finish with a head, between implicit layers, on each feature map."""
        name, add = self._next(), self.builder.add
        outputs = []
        for level, x in enumerate(features):
            x = add(f"{name}.ia.{level}", ops.Shift(), x)
            x = add(f"{name}.m.{level}", ops.Conv(channels, bias=True), x)
            outputs.append(add(f"{name}.im.{level}", ops.Scale(), x))
        return self.builder.build(outputs)

    def _next(self) -> str:
        self._count += 1
        return f"model.{self._count - 1}"

    def _scaled(self, channels: int) -> int:
        return math.ceil(channels * self._width / 8) * 8

    def _conv(self, name: str, x: str, channels: int, kernel: int, stride: int = 1) -> str:
        conv = ops.Conv(channels, kernel, stride, kernel // 2)
        return self.builder.conv_block(name, x, conv, ops.BatchNorm(), self._activation)

    def _samepool(self, name: str, x: str, kernel: int) -> str:
        return self.builder.add(name, ops.MaxPool(kernel, 1, kernel // 2, kernel // 2), x)
