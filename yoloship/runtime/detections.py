"""The result for one image, and the settings that select it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from yoloship.artefact.manifest import Manifest
from yoloship.errors import YoloshipError
from yoloship.extras import require

MAX_CANDIDATES = 30_000
MAX_DETECTIONS = 300
DETECTIONS_LIMIT = 100_000

ClassKey = str | int  # a class's name or id


@dataclass(frozen=True)
class Settings:
    """Which boxes to keep. The defaults are the *detect* preset."""

    conf: float = 0.25  # keep scores > conf
    iou: float = 0.45  # suppress, within a class, when IoU > iou
    multi_label: bool = False  # every class over conf, instead of each box's best
    max_candidates: int = MAX_CANDIDATES  # the best-scoring boxes that enter NMS
    max_detections: int = MAX_DETECTIONS
    classes: Iterable[ClassKey] | ClassKey | None = None  # report only these
    class_conf: Mapping[Any, float] | Iterable[tuple[ClassKey, float]] = ()  # overrides conf
    agnostic: bool = False  # boxes suppress each other whatever their classes

    def __post_init__(self) -> None:
        # Frozen into tuples, so that equal settings hash alike.
        if (classes := self.classes) is not None:
            several = isinstance(classes, Iterable) and not isinstance(classes, str)
            object.__setattr__(self, "classes", tuple(classes) if several else (classes,))  # type: ignore[arg-type]
        own = dict(self.class_conf or ())
        object.__setattr__(self, "class_conf", tuple(own.items()))
        limits = {f"conf of class '{key}'": value for key, value in own.items()}
        for name, value in {"conf": self.conf, "iou": self.iou, **limits}.items():
            if not (isinstance(value, Real) and 0 <= float(value) <= 1):
                raise YoloshipError(f"{name} must be between 0 and 1, not {value!r}.")
        for name, limit in (("max_candidates", 2**31 - 1), ("max_detections", DETECTIONS_LIMIT)):
            if not (isinstance(cap := getattr(self, name), Integral) and 0 < int(cap) <= limit):
                raise YoloshipError(f"{name} must be a whole number, 1 to {limit:,}, not {cap!r}.")

    def floors(self, manifest: Manifest) -> NDArray[np.float32]:
        """The score that each class must exceed; 1 for a class that is not wanted."""
        names = manifest.names
        floors = np.full(len(names), self.conf, np.float32)
        for key, conf in dict(self.class_conf).items():
            floors[_class_ids(key, names)] = conf
        if isinstance(self.classes, tuple):
            wanted = [index for key in self.classes for index in _class_ids(key, names)]
            floors[np.setdiff1d(np.arange(len(names)), wanted)] = 1
        if manifest.host:
            manifest.host.check_conf(floors.min())
        return floors

    def applied_to(self, manifest: Manifest) -> "Settings":
        """An NMS-free model's boxes suppress each other only where `agnostic` asks for that."""
        return self if self.agnostic else replace(self, iou=manifest.nms_iou(self.iou))

    @classmethod
    def for_evaluation(cls, manifest: Manifest) -> "Settings":
        """The *eval* preset: what published AP figures use."""
        return cls(conf=0.001, iou=manifest.eval_iou, multi_label=True)


def _class_ids(key: ClassKey, names: tuple[str, ...]) -> list[int]:
    """A name as it stands, else in any letter case, else a number."""
    if isinstance(key, str):
        for plain in (str, str.casefold):
            if ids := [i for i, name in enumerate(names) if plain(name) == plain(key.strip())]:
                return ids
    if (text := str(key).strip()).isdecimal() and len(text) < 10 and int(text) < len(names):
        return [int(text)]
    listed = ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")
    raise YoloshipError(f"The model has no class '{key}'. It has {len(names)}: {listed}.")


@dataclass(frozen=True, eq=False)
class Detections:
    """Objects found in one image, best score first. Index it with a mask or a slice."""

    xyxy: NDArray[np.float32]  # (N, 4) pixels of the upright source image, clipped to it
    score: NDArray[np.float32]  # (N,) in [0, 1]
    class_id: NDArray[np.int32]  # (N,) index into `names`
    names: tuple[str, ...]  # all the model's classes
    width: int  # of the source image
    height: int
    capped: bool = False  # a cap left lower-scoring candidates unexamined

    def __len__(self) -> int:
        return len(self.score)

    def __getitem__(self, index: Any) -> "Detections":
        rows = np.atleast_1d(np.arange(len(self))[index])
        return replace(
            self, xyxy=self.xyxy[rows], score=self.score[rows], class_id=self.class_id[rows]
        )

    def to_supervision(self) -> Any:
        """A copy as `supervision.Detections`, for that package's trackers, zones and slicers."""
        return require("supervision").Detections(
            xyxy=self.xyxy.copy(),
            confidence=self.score.copy(),
            class_id=self.class_id.astype(int),
            data={"class_name": np.array(self.names)[self.class_id]},
        )

    def to_dict(self) -> dict[str, Any]:
        """Plain data, as `yoloship detect --json` prints it."""
        rows = zip(self.xyxy.tolist(), self.score.tolist(), self.class_id.tolist(), strict=True)
        detections = [
            {
                "xyxy": [round(edge, 2) for edge in box],
                "score": round(score, 5),
                "class_id": class_id,
                "name": self.names[class_id],
            }
            for box, score, class_id in rows
        ]
        size = {"width": self.width, "height": self.height}
        return {**size, "detections": detections, "capped": self.capped}
