"""The record that travels with every artefact, so that nobody types an anchor or a size twice.

Sizes are written WIDTHxHEIGHT. Arrays are indexed height first, as NCHW or HWC.
"""

import math
import re
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from yoloship.errors import ModelError, YoloshipError

FORMAT_VERSION = 1
METADATA_KEY = "yoloship.manifest"
MAX_CANVAS_SIDE = 8192
MAX_BATCH = 1024
TOP_K_LIMIT = 3840  # TensorRT's; also how many boxes enter the NMS inside a graph
BOX_FIELDS = 5  # x, y, width, height, objectness; the classes follow

Precision = Literal["fp32", "fp16", "int8", "fp8"]
QUANTISED: tuple[Precision, ...] = ("int8", "fp8")
Target = Literal["cpu", "tensorrt"]  # whose kernels the Q/DQ nodes are placed for
Norm = Literal["max", "rms"]
Layout = Literal["heads", "decoded"]
HostLayout = Literal["nms", "deepstream", "frigate"]
Positive = Annotated[int, Meta(gt=0)]


class Canvas(Struct, frozen=True):
    """The network's input size in pixels."""

    width: int
    height: int

    def __post_init__(self) -> None:
        if not (0 < self.width <= MAX_CANVAS_SIDE and 0 < self.height <= MAX_CANVAS_SIDE):
            raise ModelError(f"Size {self}: each side must be 1 to {MAX_CANVAS_SIDE} pixels.")

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"

    @classmethod
    def parse(cls, size: "Size") -> "Canvas":
        """Read `640` or `WIDTHxHEIGHT`."""
        if isinstance(size, Canvas):
            return size
        match = re.fullmatch(r"\s*(\d+)\s*(?:[xX]\s*(\d+)\s*)?", str(size))
        if not match:
            raise YoloshipError(f"Size '{size}': write one number or WIDTHxHEIGHT, as in 640x384.")
        return cls(int(match[1]), int(match[2] or match[1]))


Size = int | str | Canvas


class BatchRange(Struct, frozen=True):
    """The batch sizes that an artefact accepts; an engine is tuned for `opt`."""

    min: int = 1
    opt: int = 1
    max: int = 1

    def __post_init__(self) -> None:
        if not 1 <= self.min <= self.opt <= self.max <= MAX_BATCH:
            raise ModelError(f"Batch {self}: needs 1 <= MIN <= OPT <= MAX <= {MAX_BATCH}.")

    def __str__(self) -> str:
        same = self.min == self.opt == self.max
        return str(self.min) if same else f"{self.min}:{self.opt}:{self.max}"

    @property
    def dynamic(self) -> bool:
        return self.min != self.max

    def check(self, count: int) -> None:
        """Fewer than `min` images are fine: the batch is padded."""
        if not 0 < count <= self.max:
            raise ModelError(f"A batch of {count} does not fit this model's batch {self}.")

    @classmethod
    def parse(cls, batch: int | str) -> "BatchRange":
        """Read `N` or `MIN:OPT:MAX`."""
        match = re.fullmatch(r"(\d+)(?::(\d+):(\d+))?", str(batch).strip())
        if not match:
            raise YoloshipError(f"Batch '{batch}': write one number or MIN:OPT:MAX, as in 1:4:8.")
        return cls(*(int(part or match[1]) for part in match.groups()))


class Level(Struct, frozen=True):
    """One head map and the rule that turns its logits `t` into boxes.

    centre = (scale_xy * sigmoid(t) - (scale_xy - 1) / 2 + cell) * stride
    size = (2 * sigmoid(t))**2 * anchor if `squared`, else exp(t) * anchor
    """

    stride: Positive
    anchors: tuple[tuple[float, float], ...]  # width, height in canvas pixels
    scale_xy: float = 2.0
    size_rule: Literal["squared", "exp"] = "squared"


class Probe(Struct, frozen=True):
    """Outputs of the verified source on the standard picture, at fixed flat positions."""

    positions: tuple[int, ...]
    values: tuple[float, ...]
    limit: float  # on |difference| / (|value| + 1)
    norm: Norm = "max"


class GateResult(Struct, frozen=True):
    """What quantisation cost, on images that calibration did not use."""

    target: Target
    float_layers: tuple[str, ...]
    metric: Literal["ap", "agreement"]  # against labels, or against the float model's boxes
    images: int
    reference: float  # the float model's figure
    found: float
    limit: float

    @property
    def loss(self) -> float:
        return self.reference - self.found

    @property
    def passed(self) -> bool:
        return self.loss <= self.limit

    def __str__(self) -> str:
        name = "AP" if self.metric == "ap" else "agreement with FP32"
        return (
            f"{name} {self.reference:.4f} to {self.found:.4f} on {self.images} held-out images "
            f"(loss {self.loss:.4f}, limit {self.limit:g}); "
            f"sensitive layers in float: {len(self.float_layers)}"
        )


class Quantisation(Struct, frozen=True):
    """How an INT8 or FP8 network was made."""

    target: Target
    float_layers: tuple[str, ...] = ()  # convolutions kept in float, besides those that always are
    share: float = 0.0  # of the multiply-adds, quantised
    gates: tuple[GateResult, ...] = ()  # one for each target that was measured

    def __str__(self) -> str:
        kept = ", ".join(self.float_layers) or "none"
        return (
            f"for {self.target}: {self.share:.1%} of the multiply-adds are quantised. "
            f"Sensitive layers kept in float: {kept}."
        )


class EngineRecord(Struct, frozen=True):
    """How a TensorRT plan was made."""

    plan_sha256: str
    onnx_sha256: str
    builder: Literal["tensorrt", "tensorrt_rtx"]
    version: str
    targets: str  # the GPUs that it runs on, in words
    ran: bool  # False: built where no GPU could run it
    probe: Probe


class FrozenNms(Struct, frozen=True):
    """The thresholds of an NMS inside the graph."""

    conf: Annotated[float, Meta(ge=0, le=1)]
    iou: Annotated[float, Meta(ge=0, le=1)]
    max_detections: Annotated[int, Meta(gt=0, le=TOP_K_LIMIT)]


class Host(Struct, frozen=True):
    """The last step of a file for another host, which starts from the `decoded` table."""

    layout: HostLayout
    nms: FrozenNms | None = None

    def __post_init__(self) -> None:
        if (self.layout == "nms") != (self.nms is not None):
            raise ModelError("Layout nms, and no other, has frozen thresholds.")

    def __str__(self) -> str:
        if nms := self.nms:
            return f"nms (conf {nms.conf:g}, IoU {nms.iou:g}, at most {nms.max_detections} boxes)"
        return self.layout

    def check_conf(self, conf: float) -> None:
        """Boxes that the file's host can never see must not be reported, or scored, as its own."""
        if self.nms and conf < self.nms.conf * (1 - 1e-6):  # `conf` may be rounded to float32
            raise ModelError(
                f"This model has conf {self.nms.conf:g} frozen in its graph, above the {conf:g} "
                f"asked for. Use conf {self.nms.conf:g} or more, or the model that it was exported "
                "from, or export it again with a lower --conf."
            )


class Manifest(Struct, frozen=True, kw_only=True):
    """Everything needed to feed a network and read its outputs."""

    format_version: int = FORMAT_VERSION
    architecture: str
    names: Annotated[tuple[str, ...], Meta(min_length=1)]
    levels: tuple[Level, ...]  # finest first; empty if a foreign file hides its anchors
    canvas: Canvas
    foreign_rows: int = 0  # boxes in the output of such a file
    # `objectness` is for one-class models whose class output was never trained.
    score_rule: Literal["product", "objectness"] = "product"
    resize: Literal["letterbox", "stretch"] = "letterbox"
    pad_value: Annotated[int, Meta(ge=0, le=255)] = 114
    color_order: Literal["rgb"] = "rgb"  # the input is RGB / 255, NCHW
    eval_iou: float = 0.65  # the NMS threshold that this family's published AP uses
    precision: Precision = "fp32"
    quantisation: Quantisation | None = None  # for int8 and fp8
    layout: Layout = "heads"  # of the tensors that yoloship reads
    host: Host | None = None  # what the file gives instead, from those tensors
    batch: BatchRange = BatchRange()
    source_sha256: str = ""  # of the weights that the artefact was exported from
    engine: EngineRecord | None = None

    def __post_init__(self) -> None:
        stride = max((level.stride for level in self.levels), default=1)
        width, height = self.canvas.width, self.canvas.height
        if width % stride or height % stride:
            raise ModelError(
                f"Size {self.canvas}: {self.architecture} needs multiples of {stride}, "
                f"such as {width + -width % stride}x{height + -height % stride}."
            )

    @property
    def target(self) -> Target | None:
        return self.quantisation.target if self.quantisation else None

    @property
    def holds_fp16(self) -> bool:
        """What TensorRT does not quantise, it computes in FP16."""
        return self.precision == "fp16" or self.target == "tensorrt"

    @property
    def fields(self) -> int:
        """Values for each anchor of each cell."""
        return BOX_FIELDS + len(self.names)

    def grid(self, level: Level) -> tuple[int, int]:
        """Rows and columns of a level's map."""
        return self.canvas.height // level.stride, self.canvas.width // level.stride

    @property
    def cells(self) -> int:
        """Boxes that the network proposes: one for each anchor of each cell."""
        counts = (len(level.anchors) * math.prod(self.grid(level)) for level in self.levels)
        return sum(counts) or self.foreign_rows

    @property
    def input_shape(self) -> tuple[int, int, int]:
        """For one image, as are `output_shapes`."""
        return 3, self.canvas.height, self.canvas.width

    @property
    def output_shapes(self) -> list[tuple[int, ...]]:
        if self.layout == "decoded":
            return [(self.cells, self.fields)]
        return [(len(level.anchors) * self.fields, *self.grid(level)) for level in self.levels]

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()

    @classmethod
    def from_json(cls, text: str | bytes, origin: object) -> "Manifest":
        """Parse and validate; `origin` names the file in errors."""
        try:
            version = msgspec.json.decode(text, type=_Versioned).format_version
            if version > FORMAT_VERSION:
                raise ModelError(
                    f"format version {version} is newer than this yoloship reads "
                    f"({FORMAT_VERSION}). Upgrade yoloship."
                )
            return msgspec.json.decode(text, type=cls)
        except RecursionError as error:
            raise ModelError(f"{origin}: unusable manifest: it is nested too deeply.") from error
        except (msgspec.DecodeError, ModelError) as error:
            raise ModelError(f"{origin}: unusable manifest: {error}") from error


class _Versioned(Struct):
    format_version: int
