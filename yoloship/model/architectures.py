"""The built-in networks of "YOLOv7: Trainable bag-of-freebies sets new state-of-the-art for
real-time object detectors" (Wang, Bochkovskiy and Liao, 2022), as functions over blocks.

The order of the calls fixes the layer numbers, which published weight files rely on.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from yoloship.errors import ModelError
from yoloship.model import ops
from yoloship.model.graph import INPUT, Model
from yoloship.model.initialise import initial_weights
from yoloship.model.layers import Layers
from yoloship.runtime.manifest import BOX_FIELDS, Canvas, Level, Manifest

Anchors = tuple[tuple[tuple[float, float], ...], ...]  # level, anchor, (width, height) in pixels


def elan(net: Layers, x: str, entry: int, inner: int, depth: int, step: int, out: int) -> str:
    """Two 1x1 entries and a chain of `depth` 3x3s; every `step`-th of the chain is joined."""
    bypass, chain = net.conv(x, entry), [net.conv(x, entry)]
    for _ in range(depth):
        chain.append(net.conv(chain[-1], inner, 3))
    return net.conv(net.concat(*chain[::-step], bypass), out)


def transition(net: Layers, x: str, channels: int, *lateral: str) -> str:
    """Halve the size by pooling and by a strided convolution, and join both."""
    pooled = net.conv(net.downpool(x), channels)
    strided = net.conv(net.conv(x, channels), channels, 3, 2)
    return net.concat(strided, pooled, *lateral)


def top_down(net: Layers, x: str, channels: int, lateral: str) -> str:
    """Double the size and join the backbone's map of that size."""
    upsampled = net.upsample(net.conv(x, channels))
    return net.concat(net.conv(lateral, channels), upsampled)


def tiny_spp(net: Layers, x: str, channels: int) -> str:
    bypass, entry = net.conv(x, channels), net.conv(x, channels)
    pools = [net.samepool(entry, kernel) for kernel in (5, 9, 13)]
    pooled = net.conv(net.concat(*reversed(pools), entry), channels)
    return net.conv(net.concat(pooled, bypass), channels)


def _tiny(net: Layers) -> list[str]:
    def stage(x: str, channels: int) -> str:
        return elan(net, x, channels, channels, 2, 1, 2 * channels)

    b2 = stage(net.conv(net.conv(INPUT, 32, 3, 2), 64, 3, 2), 32)
    b3 = stage(net.downpool(b2), 64)
    b4 = stage(net.downpool(b3), 128)
    top = tiny_spp(net, stage(net.downpool(b4), 256), 256)
    u4 = stage(top_down(net, top, 128, b4), 64)
    n3 = stage(top_down(net, u4, 64, b3), 32)
    n4 = stage(net.concat(net.conv(n3, 128, 3, 2), u4), 64)
    n5 = stage(net.concat(net.conv(n4, 256, 3, 2), top), 128)
    return [net.conv(n3, 128, 3), net.conv(n4, 256, 3), net.conv(n5, 512, 3)]


def _three_levels(net: Layers, *, extra_large: bool) -> list[str]:
    unit, depth = (40, 6) if extra_large else (32, 4)

    def backbone(x: str, entry: int, out: int) -> str:
        return elan(net, x, entry, entry, depth, 2, out)

    def neck(x: str, entry: int, out: int) -> str:
        if extra_large:
            return backbone(x, entry, out)
        return elan(net, x, entry, entry // 2, depth, 1, out)

    x = INPUT
    for units, stride in ((1, 1), (2, 2), (2, 1), (4, 2)):
        x = net.conv(x, units * unit, 3, stride)
    b2 = backbone(x, 64, 8 * unit)
    b3 = backbone(transition(net, b2, 4 * unit), 128, 16 * unit)
    b4 = backbone(transition(net, b3, 8 * unit), 256, 32 * unit)
    b5 = backbone(transition(net, b4, 16 * unit), 256, 32 * unit)
    top = net.sppcspc(b5, 16 * unit)
    u4 = neck(top_down(net, top, 8 * unit, b4), 256, 8 * unit)
    n3 = neck(top_down(net, u4, 4 * unit, b3), 128, 4 * unit)
    n4 = neck(transition(net, n3, 4 * unit, u4), 256, 8 * unit)
    n5 = neck(transition(net, n4, 8 * unit, top), 512, 16 * unit)
    widen = partial(net.conv, kernel=3) if extra_large else net.repconv
    return [widen(n3, 8 * unit), widen(n4, 16 * unit), widen(n5, 32 * unit)]


TINY_ANCHORS: Anchors = (
    ((10, 13), (16, 30), (33, 23)),
    ((30, 61), (62, 45), (59, 119)),
    ((116, 90), (156, 198), (373, 326)),
)
P5_ANCHORS: Anchors = (
    ((12, 16), (19, 36), (40, 28)),
    ((36, 75), (76, 55), (72, 146)),
    ((142, 110), (192, 243), (459, 401)),
)


@dataclass(frozen=True)
class Architecture:
    features: Callable[[Layers], list[str]]  # the maps that the head reads, finest first
    anchors: Anchors
    activation: ops.Activation = ops.SILU


ARCHITECTURES = {
    "yolov7-tiny": Architecture(_tiny, TINY_ANCHORS, ops.LEAKY),
    "yolov7": Architecture(partial(_three_levels, extra_large=False), P5_ANCHORS),
    "yolov7x": Architecture(partial(_three_levels, extra_large=True), P5_ANCHORS),
}


def default_canvas(level_count: int) -> Canvas:
    return Canvas.parse(1280 if level_count >= 4 else 640)


def numbered_names(count: int) -> tuple[str, ...]:
    return tuple(str(index) for index in range(count))


def build_model(
    architecture: str,
    names: Sequence[str] = numbered_names(80),
    *,
    canvas: Canvas | None = None,
    width: float = 1.0,
    seed: int = 0,
) -> Model:
    """A built-in network in training form, with fresh weights."""
    if not 0 < width <= 4:
        raise ModelError(f"The width multiplier must be over 0 and at most 4, not {width}.")
    design = ARCHITECTURES[architecture]
    net = Layers(design.activation, width)
    graph = net.detect(design.features(net), len(design.anchors[0]) * (BOX_FIELDS + len(names)))
    levels = tuple(
        Level(net.builder.stride(output), anchors)
        for output, anchors in zip(graph.outputs, design.anchors, strict=True)
    )
    manifest = Manifest(
        architecture=architecture,
        names=tuple(names),
        levels=levels,
        canvas=canvas or default_canvas(len(levels)),
        score_rule="objectness" if len(names) == 1 else "product",
    )
    return Model(graph, initial_weights(graph, manifest, seed), manifest)
