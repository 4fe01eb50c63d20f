"""What an export adds to a manifest: its quantisation, its engine, and the host that it is for."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from yoloship.errors import ModelError

TOP_K_LIMIT = 3840  # TensorRT's; also how many boxes enter the NMS inside a graph
INTERVAL_LIMITS = 2  # the top of a loss's interval may reach this many times the gate's limit

Target = Literal["cpu", "tensorrt"]  # whose kernels the Q/DQ nodes are placed for
Norm = Literal["max", "rms"]
HostLayout = Literal["nms", "deepstream", "frigate"]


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
    interval: tuple[float, float] | None = None  # of the loss, paired, 90%; 0.1.0 stored none

    @property
    def loss(self) -> float:
        return self.reference - self.found

    @property
    def passed(self) -> bool:
        highest = self.interval[1] if self.interval else self.loss
        return self.loss <= self.limit and highest <= INTERVAL_LIMITS * self.limit

    @property
    def undecided(self) -> bool:
        """The loss is within the limit, but the images are too few to be sure of that."""
        return self.loss <= self.limit and not self.passed

    def __str__(self) -> str:
        name = "AP" if self.metric == "ap" else "agreement with FP32"
        interval = "no interval"
        if self.interval:
            interval = "90% interval {:.4f} to {:.4f}".format(*self.interval)
        if self.undecided:
            interval += f", which must end by {INTERVAL_LIMITS * self.limit:g}"
        return (
            f"{name} {self.reference:.4f} to {self.found:.4f} on {self.images} held-out images "
            f"(loss {self.loss:.4f}, {interval}, limit {self.limit:g}); "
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
