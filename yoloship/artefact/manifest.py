"""The record that travels with every artefact, so that nobody types an anchor or a size twice.

Sizes are written WIDTHxHEIGHT. Arrays are indexed height first, as NCHW or HWC.
"""

import math
import re
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from yoloship.artefact.records import EngineRecord, Host, Quantisation, Target
from yoloship.artefact.stored import read_record
from yoloship.errors import ModelError, YoloshipError

FORMAT_VERSION = 1
METADATA_KEY = "yoloship.manifest"
MAX_CANVAS_SIDE = 8192
MAX_BATCH = 1024
BOX_FIELDS = 5  # x, y, width, height, objectness; the classes follow

FilePrecision = Literal["fp32", "fp16", "int8", "fp8"]
Precision = Literal[FilePrecision, "bf16"]  # bf16 is a way to run an FP32 file, never a file's own
QUANTISED: tuple[Precision, ...] = ("int8", "fp8")
Layout = Literal["heads", "decoded"]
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
    nms_free: bool = False  # trained to give one box an object, so overlapping boxes are all kept
    precision: Precision = "fp32"
    quantisation: Quantisation | None = None  # for int8 and fp8
    layout: Layout = "heads"  # of the tensors that yoloship reads
    host: Host | None = None  # what the file gives instead, from those tensors
    batch: BatchRange = BatchRange()
    source_sha256: str = ""  # of the weights that the artefact was exported from
    source_id: str = ""  # a hash of that source's path from the artefact's folder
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
    def objectness_only(self) -> bool:
        return self.score_rule == "objectness"

    def nms_iou(self, asked: float) -> float:
        """The IoU over which boxes of one class suppress each other; 1 keeps them all."""
        return 1.0 if self.nms_free else asked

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
        return read_record(text, cls, FORMAT_VERSION, f"{origin}: unusable manifest")
