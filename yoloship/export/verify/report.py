"""What a parity check found."""

import math
from typing import Any, Literal

import msgspec
from msgspec import Struct


class Errors(Struct, frozen=True):
    """Each is the largest |difference| / (|reference| + 1) in any image.

    For INT8 and FP8, whose single worst value says little, it is the worst image's RMS.
    """

    raw: float  # the network's outputs
    best_cells: float  # boxes and scores of the best-scoring cells, before NMS

    def within(self, limits: "Errors") -> bool:
        return self.raw <= limits.raw and self.best_cells <= limits.best_cells


class BoxCounts(Struct, frozen=True):
    """Final boxes at the default thresholds."""

    reference: int
    found: int
    matched: int  # pairs of one class that overlap almost wholly


class Stage(Struct, frozen=True):
    name: Literal["fused", "onnx", "engine"]
    status: Literal["passed", "failed", "built, not run"] = "failed"
    artefact: str | None = None
    errors: Errors | None = None
    limits: Errors | None = None
    boxes: BoxCounts | None = None
    first_divergent_layer: str | None = None
    reason: str | None = None
    size: str | None = None  # of the input, as it was checked
    backends: tuple[str, ...] = ()  # each that ran it; the figures are the worst one's

    def __str__(self) -> str:
        parts = []
        if self.errors and self.limits:
            parts.append(f"raw error {self.errors.raw:.1e} (limit {self.limits.raw:.1e})")
            parts.append(f"best cells {self.errors.best_cells:.1e} ({self.limits.best_cells:.1e})")
        if self.boxes:
            total = max(self.boxes.reference, self.boxes.found)
            parts.append(f"{self.boxes.matched} of {total} boxes agree")
        if self.first_divergent_layer:
            parts.append(f"first divergent layer: {self.first_divergent_layer}")
        if self.backends:
            parts.append(f"size {self.size} on {', '.join(self.backends)}")
        if self.reason:
            parts.append(self.reason)
        return f"{self.name:<7}{self.status}: {'; '.join(parts)}"


class ParityReport(Struct, frozen=True):
    reference: str
    stages: tuple[Stage, ...]

    @property
    def passed(self) -> bool:
        """Every check ran and held."""
        return all(stage.status == "passed" for stage in self.stages)

    @property
    def failed(self) -> bool:
        return any(stage.status == "failed" for stage in self.stages)

    def to_dict(self) -> dict[str, Any]:
        """Plain data in which an infinite error is None, as JSON needs."""
        plain = msgspec.json.decode(msgspec.json.encode(self))
        return {"passed": self.passed, **plain}

    def __str__(self) -> str:
        return "\n  ".join([f"Parity against {self.reference}:", *map(str, self.stages)])


UNBOUNDED = Errors(math.inf, math.inf)
