"""The operators of the graph. Tensors are NCHW; weights are keyed `<node name>.<tensor name>`."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from yoloship.artefact.manifest import Positive

Count = Annotated[int, Meta(ge=0)]
ActivationKind = Literal[
    "elu",
    "gelu_tanh",
    "hardswish",
    "hardtanh",
    "leaky_relu",
    "mish",
    "relu",
    "relu6",
    "selu",
    "sigmoid",
    "silu",
    "tanh",
]


class _Op(Struct, frozen=True, tag=True, tag_field="op", omit_defaults=True):
    """Stored in checkpoints by class and field name: renaming either needs a migration."""


class Conv(_Op, frozen=True):
    """Square convolution with zero padding. Tensors: `weight`, and `bias` if set."""

    channels: Positive
    kernel: Positive = 1
    stride: Positive = 1
    padding: Count = 0
    groups: Positive = 1
    dilation: Positive = 1
    bias: bool = False


class BatchNorm(_Op, frozen=True):
    """Tensors: `weight`, `bias`, `running_mean`, `running_var`."""

    eps: float = 1e-3


class Activation(_Op, frozen=True):
    kind: ActivationKind
    slope: float = 0.0  # of leaky_relu below zero


class Shift(_Op, frozen=True):
    """Adds the learned (1, C, 1, 1) tensor `implicit`: YOLOv7's ImplicitA."""


class Scale(_Op, frozen=True):
    """Multiplies by the learned (1, C, 1, 1) tensor `implicit`: YOLOv7's ImplicitM."""


class Add(_Op, frozen=True):
    """Sum of two or more inputs of one shape."""


class GlobalAveragePool(_Op, frozen=True):
    """Each channel's mean, as a map of one cell."""


class ScaleChannels(_Op, frozen=True):
    """The first input times the second, which has one cell: squeeze-and-excitation."""


class Concat(_Op, frozen=True):
    """Joins channels, in the order of the inputs."""


class Slice(_Op, frozen=True):
    """Channels `start` to `stop`, the latter excluded."""

    start: Count
    stop: Positive


class MaxPool(_Op, frozen=True):
    """Padded cells never win."""

    kernel: Positive
    stride: Positive
    pad_before: Count = 0  # left and top
    pad_after: Count = 0  # right and bottom


class Upsample(_Op, frozen=True):
    """Nearest neighbour."""

    factor: Positive = 2


class SpaceToDepth(_Op, frozen=True):
    """Four half-size copies, joined in the order of SPACE_TO_DEPTH_OFFSETS: YOLOv7's ReOrg."""


SPACE_TO_DEPTH_OFFSETS = ((0, 0), (1, 0), (0, 1), (1, 1))  # row, column
SILU = Activation("silu")
LEAKY = Activation("leaky_relu", 0.1)

Op = (
    Conv
    | BatchNorm
    | Activation
    | Shift
    | Scale
    | Add
    | GlobalAveragePool
    | ScaleChannels
    | Concat
    | Slice
    | MaxPool
    | Upsample
    | SpaceToDepth
)
