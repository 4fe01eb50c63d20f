"""The built-in networks of "YOLOv7: Trainable bag-of-freebies sets new state-of-the-art for
real-time object detectors" (Wang, Bochkovskiy and Liao, 2022), as functions over blocks.

The order of the calls fixes the layer numbers, which published weight files rely on.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from yoloship.artefact.manifest import Canvas
from yoloship.artefact.options import default_canvas, numbered_names
from yoloship.errors import ModelError
from yoloship.model import ops
from yoloship.model.graph import INPUT, Model
from yoloship.model.initialise import fill_missing_weights
from yoloship.model.layers import SPP_KERNELS, Anchors, Layers, Stored

COCO_CLASSES = 80


def elan(net: Layers, x: str, entry: int, inner: int, depth: int, step: int, out: int) -> str:
    """Two 1x1 entries and a chain of `depth` 3x3s; every `step`-th of the chain is joined."""
    bypass, chain = net.conv(x, entry), [net.conv(x, entry)]
    for _ in range(depth):
        chain.append(net.conv(chain[-1], inner, 3))
    return net.conv(net.concat(*chain[::-step], bypass), out)


def transition(net: Layers, x: str, channels: int, *lateral: str) -> str:
    """Halve the size by pooling and by a strided convolution, and join both."""
    pooled = net.conv(net.pool(x), channels)
    strided = net.conv(net.conv(x, channels), channels, 3, 2)
    return net.concat(strided, pooled, *lateral)


def top_down(net: Layers, x: str, channels: int, lateral: str) -> str:
    """Double the size and join the backbone's map of that size."""
    upsampled = net.upsample(net.conv(x, channels))
    return net.concat(net.conv(lateral, channels), upsampled)


def tiny_spp(net: Layers, x: str, channels: int) -> str:
    bypass, entry = net.conv(x, channels), net.conv(x, channels)
    pools = [net.samepool(entry, kernel) for kernel in SPP_KERNELS]
    pooled = net.conv(net.concat(*reversed(pools), entry), channels)
    return net.conv(net.concat(pooled, bypass), channels)


def _tiny(net: Layers) -> list[str]:
    def stage(x: str, channels: int) -> str:
        return elan(net, x, channels, channels, 2, 1, 2 * channels)

    b2 = stage(net.conv(net.conv(INPUT, 32, 3, 2), 64, 3, 2), 32)
    b3 = stage(net.pool(b2), 64)
    b4 = stage(net.pool(b3), 128)
    top = tiny_spp(net, stage(net.pool(b4), 256), 256)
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


def _four_levels(net: Layers, *, unit: int, depth: int, doubled: bool = False) -> list[str]:
    """Widths are multiples of `unit`. `doubled` gives the paper's E-ELAN."""
    plain = unit == 64  # w6 halves its maps with a convolution alone
    before_sum: dict[str, str] = {}

    def stage(x: str, entry: int, inner: int, step: int, out: int) -> str:
        result = elan(net, x, entry, inner, depth, step, out)
        if doubled:
            second = elan(net, x, entry, inner, depth, step, out)
            result = net.shortcut(second, result)
            before_sum[result] = second
        return result

    def down(x: str, channels: int) -> str:
        return net.conv(x, channels, 3, 2) if plain else net.downc(x, channels)

    def neck(x: str, units: int) -> str:
        return stage(x, 64 * units, 32 * units, 1, units * unit)

    x, backbone = net.conv(net.reorg(INPUT), unit, 3), {}
    for units in (1, 2, 4, 6, 8):
        out = 2 * units * unit
        x = backbone[units] = stage(down(x, out), 64 * units, 64 * units, 2, out)
    falling = {8: (x := net.sppcspc(x, 8 * unit))}
    for units in (6, 4, 2):
        x = falling[units] = neck(top_down(net, x, units * unit, backbone[units]), units)
    rising = {2: x}
    for units in (4, 6, 8):
        x = rising[units] = neck(net.concat(down(x, units * unit), falling[units]), units)
    features = [net.conv(x, 2 * units * unit, 3) for units, x in rising.items()]
    if net.stored.holds(f"model.{net.count}.conv", True):  # deploy files lack the auxiliary branch
        for units in rising:
            source = before_sum.get(falling[units], falling[units])
            features.append(net.conv(source, 2 * units * max(unit, 80), 3))
    return features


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
P6_ANCHORS: Anchors = (
    ((19, 27), (44, 40), (38, 94)),
    ((96, 68), (86, 152), (180, 137)),
    ((140, 301), (303, 264), (238, 542)),
    ((436, 615), (739, 380), (925, 792)),
)


@dataclass(frozen=True)
class Architecture:
    features: Callable[[Layers], list[str]]  # what the heads read, finest first; then auxiliary
    anchors: Anchors
    activation: ops.Activation = ops.SILU
    implicit: bool = True
    rules: Mapping[str, object] = field(default_factory=dict)  # manifest fields


_LARGE, _EXTRA_LARGE = (partial(_three_levels, extra_large=flag) for flag in (False, True))
_BUBBLIIIING = {"pad_value": 128, "eval_iou": 0.5, "score_rule": "product"}

ARCHITECTURES = {
    "yolov7-tiny": Architecture(_tiny, TINY_ANCHORS, ops.LEAKY),
    "yolov7-tiny-silu": Architecture(_tiny, TINY_ANCHORS),
    "yolov7": Architecture(_LARGE, P5_ANCHORS),
    "yolov7x": Architecture(_EXTRA_LARGE, P5_ANCHORS),
    "yolov7-w6": Architecture(partial(_four_levels, unit=64, depth=4), P6_ANCHORS),
    "yolov7-e6": Architecture(partial(_four_levels, unit=80, depth=6), P6_ANCHORS),
    "yolov7-d6": Architecture(partial(_four_levels, unit=96, depth=8), P6_ANCHORS),
    "yolov7-e6e": Architecture(partial(_four_levels, unit=80, depth=6, doubled=True), P6_ANCHORS),
    "bubbliiiing-l": Architecture(_LARGE, P5_ANCHORS, implicit=False, rules=_BUBBLIIIING),
    "bubbliiiing-x": Architecture(_EXTRA_LARGE, P5_ANCHORS, implicit=False, rules=_BUBBLIIIING),
}


def check_width(width: float) -> None:
    if not 0 < width <= 4:
        raise ModelError(f"The width multiplier must be over 0 and at most 4, not {width}.")


def describe(
    architecture: str, classes: int = COCO_CLASSES, width: float = 1.0, stored: Stored | None = None
) -> Model:
    """A built-in network without weights: in training form, or in the form of `stored`."""
    check_width(width)
    design = ARCHITECTURES[architecture]
    net = Layers(design.activation, width, stored)
    return net.detect(
        design.features(net),
        design.anchors,
        classes,
        implicit=design.implicit,
        architecture=architecture,
        **design.rules,
    )


def build_model(
    architecture: str,
    names: Sequence[str] = numbered_names(COCO_CLASSES),
    *,
    canvas: Canvas | None = None,
    width: float = 1.0,
    seed: int = 0,
) -> Model:
    """A built-in network in training form, with fresh weights."""
    model = describe(architecture, len(names), width)
    canvas = canvas or default_canvas(len(model.manifest.levels))
    return fill_missing_weights(model.with_manifest(names=tuple(names), canvas=canvas), seed)
