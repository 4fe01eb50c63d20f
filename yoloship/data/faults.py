"""What can be wrong with a dataset, and what is done about each kind."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any

from yoloship.errors import DataError

SHOWN_IN_ERROR = 10


class FaultKind(Enum):
    """The value is the outcome. A fault is repaired only where its meaning is not in doubt."""

    WRONG_LABEL = "stops the run"
    REPEATED_BOX = "repeated box dropped"
    EMPTY_BOX = "box without area dropped"
    OUTSIDE_BOX = "box outside its image dropped"
    OVERHANGING_BOX = "box clipped to its image"
    SWAPPED_CORNERS = "box corners put in order"
    NOT_A_BOX = "shape skipped"
    SIXTH_COLUMN = "sixth column ignored"
    COPIED_IMAGE = "image in two splits"
    NO_LABEL_FILE = "image without a label file taken as background"
    UNUSED_FILE = "file not used"
    REPEATED_IMAGE = "image listed again, used once"
    UNUSABLE_IMAGE = "image left out"


@dataclass(frozen=True, slots=True)
class Fault:
    kind: FaultKind
    file: Path
    line: int | None
    cause: str

    @property
    def fatal(self) -> bool:
        return self.kind is FaultKind.WRONG_LABEL

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.line else self.file
        return f"{place}: {self.cause}"

    def to_dict(self) -> dict[str, Any]:
        return {
            "kind": self.kind.name.lower(),
            "file": str(self.file),
            "line": self.line,
            "cause": self.cause,
            "outcome": self.kind.value,
            "fatal": self.fatal,
        }


def unreadable(kind: FaultKind, file: Path, error: Exception) -> Fault:
    """The fault for an error whose message starts with the file's name."""
    return Fault(kind, file, None, str(error).removeprefix(f"{file}: ").rstrip("."))


def stop_if_fatal(faults: Sequence[Fault], heading: str) -> None:
    if fatal := [fault for fault in faults if fault.fatal]:
        lines = [f"  {fault}" for fault in fatal[:SHOWN_IN_ERROR]]
        if len(fatal) > SHOWN_IN_ERROR:
            lines.append(
                f"  and {len(fatal) - SHOWN_IN_ERROR:,} more; `yoloship inspect` lists all"
            )
        raise DataError("\n".join([heading, *lines]))


def summarise(faults: Sequence[Fault]) -> list[str]:
    """A line for each kind, and each reason not to use a file, with its count and first case."""

    groups = defaultdict(list)
    for fault in faults:
        groups[fault.kind, fault.kind is FaultKind.UNUSED_FILE and fault.cause].append(fault)
    return [
        f"{len(alike):,} x {kind.value}"
        + (f" ({reason}); first {alike[0].file}" if reason else f"; first {alike[0]}")
        for (kind, reason), alike in groups.items()
    ]
