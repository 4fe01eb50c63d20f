"""A Darknet .cfg's sections as graph nodes. Layer `i` is named `model.i`.

Every key that changes the result is honoured, or refused by name and line.
"""

from typing import NamedTuple

from yoloship.artefact.manifest import BOX_FIELDS, Level
from yoloship.model import ops
from yoloship.model.builder import GraphBuilder
from yoloship.model.graph import INPUT
from yoloship.model.importers.darknet_sections import Section

BATCH_NORM = ops.BatchNorm(eps=1e-5)
MAX_WINDOW = 255  # of a size or dilation, which cost memory and time but no weights

_ACTIVATIONS = {
    "linear": None,
    "elu": ops.Activation("elu"),
    "gelu": ops.Activation("gelu_tanh"),
    "hardtan": ops.Activation("hardtanh"),
    "leaky": ops.LEAKY,
    "logistic": ops.Activation("sigmoid"),
    "mish": ops.Activation("mish"),
    "relie": ops.Activation("leaky_relu", 0.01),
    "relu": ops.Activation("relu"),
    "relu6": ops.Activation("relu6"),
    "selu": ops.Activation("selu"),
    "swish": ops.SILU,
    "tanh": ops.Activation("tanh"),
}
# Keys that the graph cannot express, unless they have the value that turns them off.
_ANY_LAYER = {"dontload": 0, "dontloadscales": 0, "numload": 0}
_NEUTRAL = {
    "convolutional": {
        **dict.fromkeys(["antialiasing", "binary", "coordconv", "flipped", "xnor"], 0),
        **dict.fromkeys(["rotate", "stretch", "stretch_sway", "sway"], 0),
    },
    "maxpool": {"antialiasing": 0, "maxpool_depth": 0},
    "shortcut": {"alpha": 1, "beta": 1},
    "upsample": {"scale": 1},
    "avgpool": {},
    "scale_channels": {"scale_wh": 0},
    "route": {},
    "dropout": {},
    "yolo": {},
}


class Convolution(NamedTuple):
    """A [convolutional] section and its nodes."""

    section: Section
    name: str
    logits: str  # the node before the activation

    @property
    def keys(self) -> list[str]:
        """Its tensors, in the order of a .weights file."""
        if self.logits.endswith(".conv"):
            return [f"{self.name}.conv.bias", f"{self.name}.conv.weight"]
        norm = ("bias", "weight", "running_mean", "running_var")
        return [*(f"{self.name}.bn.{tensor}" for tensor in norm), f"{self.name}.conv.weight"]


class Head(NamedTuple):
    section: Section
    convolution: Convolution
    level: Level
    classes: int


class LayerReader:
    """Takes the sections after [net], in their order."""

    def __init__(self) -> None:
        self.builder = GraphBuilder()
        self.convolutions: list[Convolution] = []
        self.heads: list[Head] = []
        self._results: list[str | None] = []  # each layer's node; None for [yolo]

    def add(self, section: Section) -> None:
        if section.kind not in _NEUTRAL:
            if (lower := section.kind.lower()) in _NEUTRAL:
                raise section.error(f"Darknet's names are in lower case. Write [{lower}]")
            known = ", ".join(f"[{kind}]" for kind in _NEUTRAL)
            raise section.error(f"this section is not supported. Supported: {known}")
        for key, neutral in (_ANY_LAYER | _NEUTRAL[section.kind]).items():
            if section.real(key, neutral) != neutral:
                raise section.error("this changes the result and is not supported", key)
        layer = getattr(self, f"_{section.kind}")
        self._results.append(layer(section, f"model.{len(self._results)}"))

    def _convolutional(self, section: Section, name: str) -> str:
        if section.text("share_index", ""):
            raise section.error("shared weights are not supported", "share_index")
        kernel = section.integer("size", 1, maximum=MAX_WINDOW)
        dilation = 1 if kernel == 1 else section.integer("dilation", 1, maximum=MAX_WINDOW)
        padding = kernel // 2 if section.flag("pad") else section.integer("padding", 0, 0)
        if dilation > 1 and 2 * padding != kernel - 1:
            raise section.error("dilation is supported only with an odd size and pad=1", "dilation")
        normalised = section.flag("batch_normalize") or section.flag("cbn")
        filters, groups = section.integer("filters", 1), section.integer("groups", 1)
        op = ops.Conv(
            filters, kernel, _stride(section), padding * dilation, groups, dilation, not normalised
        )
        logits = self.builder.add(f"{name}.conv", op, self._source(section))
        if normalised:
            logits = self.builder.add(f"{name}.bn", BATCH_NORM, logits)
        self.convolutions.append(Convolution(section, name, logits))
        return self._activate(section, name, logits, "logistic")

    def _maxpool(self, section: Section, name: str) -> str:
        kernel = section.integer("size", section.integer("stride", 1), maximum=MAX_WINDOW)
        total = section.integer("padding", kernel - 1, 0)
        if total - total // 2 >= kernel:
            raise section.error("some windows would hold padding alone", "padding")
        op = ops.MaxPool(kernel, _stride(section), total // 2, total - total // 2)
        return self.builder.add(name, op, self._source(section))

    def _upsample(self, section: Section, name: str) -> str:
        op = ops.Upsample(section.integer("stride", 2))
        return self.builder.add(name, op, self._source(section))

    def _avgpool(self, section: Section, name: str) -> str:
        return self.builder.add(name, ops.GlobalAveragePool(), self._source(section))

    def _scale_channels(self, section: Section, name: str) -> str:
        source, *others = self._sources(section, "from")
        if others:
            raise section.error("it takes one layer", "from")
        scaled = self.builder.add(name, ops.ScaleChannels(), source, self._source(section))
        return self._activate(section, name, scaled, "linear")

    def _dropout(self, section: Section, name: str) -> str:
        return self._source(section)

    def _route(self, section: Section, name: str) -> str:
        groups, group = section.integer("groups", 1), section.integer("group_id", 0, 0)
        if group >= groups:
            raise section.error(f"it must be below groups={groups}", "group_id")
        parts = []
        for index, source in enumerate(self._sources(section, "layers")):
            size, rest = divmod(self.builder.channels(source), groups)
            if rest:
                raise section.error("it does not divide the channels of an input", "groups")
            parts.append(self._slice(f"{name}.part{index}", source, group * size, size))
        return parts[0] if len(parts) == 1 else self.builder.add(name, ops.Concat(), *parts)

    def _shortcut(self, section: Section, name: str) -> str:
        if section.text("weights_type", "none") != "none":
            raise section.error("weighted shortcuts are not supported", "weights_type")
        total = self._source(section)
        channels = self.builder.channels(total)
        for index, source in enumerate(self._sources(section, "from")):
            # Only the channels that both have are added; the result keeps the previous layer's.
            step, shared = f"{name}.add{index}", min(channels, self.builder.channels(source))
            own = self._slice(f"{step}.own", total, 0, shared)
            other = self._slice(f"{step}.other", source, 0, shared)
            added = self.builder.add(step, ops.Add(), own, other)
            if shared < channels:
                rest = self._slice(f"{step}.rest", total, shared, channels - shared)
                added = self.builder.add(f"{step}.join", ops.Concat(), added, rest)
            total = added
        return self._activate(section, name, total, "linear")

    def _yolo(self, section: Section, name: str) -> None:
        if not self.convolutions or self.convolutions[-1].name != f"model.{len(self._results) - 1}":
            raise section.error("it must follow a [convolutional] section")
        conv, anchors = self.convolutions[-1], _anchors(section)
        classes = section.integer("classes", 20)
        if self.heads and classes != (first := self.heads[0]).classes:
            reason = f"the [yolo] at line {first.section.line} has classes={first.classes}"
            raise section.error(reason, "classes")
        needed = len(anchors) * (BOX_FIELDS + classes)
        if self.builder.channels(conv.logits) != needed:
            raise conv.section.error(
                f"the [yolo] at line {section.line} has {len(anchors)} anchors in its mask and "
                f"classes={classes}. Set filters={needed}, or correct classes",
                "filters",
            )
        squared = section.flag("new_coords")
        expected = "logistic" if squared else "linear"
        if conv.section.text("activation", "logistic") != expected:
            reason = f"a [yolo] with new_coords={squared:d} needs activation={expected} before it"
            raise conv.section.error(reason, "activation")
        if (scale_xy := section.real("scale_x_y", 1)) <= 0:
            raise section.error("it must be positive", "scale_x_y")
        stride = self.builder.stride(conv.logits)
        level = Level(stride, anchors, scale_xy, "squared" if squared else "exp")
        self.heads.append(Head(section, conv, level, classes))

    def _source(self, section: Section, reference: int = -1, key: str = "") -> str:
        """The node of the layer that `reference` means: by default, the one before."""
        if not self._results and not key:
            return INPUT
        index = reference + len(self._results) if reference < 0 else reference
        if not 0 <= index < len(self._results):
            raise section.error(f"{reference} is not an earlier layer", key)
        if (result := self._results[index]) is None:
            raise section.error("reading the output of a [yolo] section is not supported", key)
        return result

    def _sources(self, section: Section, key: str) -> list[str]:
        return [self._source(section, reference, key) for reference in section.integers(key)]

    def _slice(self, name: str, source: str, start: int, count: int) -> str:
        if count == self.builder.channels(source):
            return source
        return self.builder.add(name, ops.Slice(start, start + count), source)

    def _activate(self, section: Section, name: str, source: str, default: str) -> str:
        kind = section.text("activation", default)
        if kind == "silu":
            reason = "Darknet runs this name as relu, other tools as swish. Write the one meant"
            raise section.error(reason, "activation")
        if (meant := kind.partition("#")[0].lower()) != kind and meant in _ACTIVATIONS:
            reason = f"Darknet runs this as relu. Write '{meant}', in lower case, with no comment"
            raise section.error(reason, "activation")
        if kind not in _ACTIVATIONS:
            raise section.error(f"not supported. Known: {', '.join(_ACTIVATIONS)}", "activation")
        op = _ACTIVATIONS[kind]
        return self.builder.add(f"{name}.act", op, source) if op else source


def _stride(section: Section) -> int:
    stride = section.integer("stride", 1)
    across, down = section.integer("stride_x", stride), section.integer("stride_y", stride)
    if across != down:
        key = "stride_x" if "stride_x" in section.entries else "stride_y"
        raise section.error("different strides across and down are not supported", key)
    return across


def _anchors(section: Section) -> tuple[tuple[float, float], ...]:
    """This head's anchors, in the order of its channels."""
    total, sides = section.integer("num", 1), section.reals("anchors")
    pairs = list(zip(sides[::2], sides[1::2], strict=False))[:total]
    mask = section.integers("mask") if section.text("mask", "") else range(total)
    if not all(0 <= index < len(pairs) for index in mask):
        reason = f"there are only {len(pairs)} anchors (num={total}, {len(sides)} numbers)"
        raise section.error(reason, "mask")
    if any(min(pairs[index]) <= 0 for index in mask):
        raise section.error("anchors must be positive", "anchors")
    return tuple(pairs[index] for index in mask)
