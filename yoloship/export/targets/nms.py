"""Layout `nms`: final boxes under the names that YOLOv7's clients read."""

from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import asdict, replace
from onnx import TensorProto

from yoloship.artefact.manifest import Manifest
from yoloship.artefact.records import TOP_K_LIMIT, FrozenNms
from yoloship.errors import YoloshipError
from yoloship.export.targets.deployment import (
    Deployment,
    Tail,
    Tensor,
    as_text,
    beside,
    label_lines,
)
from yoloship.export.tensorrt import choose_builder
from yoloship.extras import install_command
from yoloship.runtime.decode import Floats, decode
from yoloship.runtime.detections import Settings
from yoloship.runtime.nms import nms

DEFAULT = FrozenNms(Settings.conf, Settings.iou, 100)  # 100 rows, as those clients expect
IOU_ROUNDING = 1e-6  # relative: a few steps of float32


def freeze(earlier: FrozenNms | None, cells: int, **asked: Any) -> FrozenNms:
    """What is not asked for comes from `earlier`, the source's record."""
    given = {name: value for name, value in asked.items() if value is not None}
    settings = Settings(**asdict(earlier or DEFAULT) | given)
    if settings.max_detections > TOP_K_LIMIT:
        raise YoloshipError(f"--max-detections is at most {TOP_K_LIMIT}, TensorRT's limit.")
    count = min(int(settings.max_detections), cells)
    return FrozenNms(float(settings.conf), float(settings.iou), count)


class Nms(Deployment):
    layout = "nms"

    def tensors(self, manifest: Manifest) -> list[Tensor]:
        rows = _frozen(manifest).max_detections
        return [
            Tensor("images", manifest.input_shape),
            Tensor("num_dets", (1,), TensorProto.INT32),
            Tensor("det_boxes", (rows, 4)),
            Tensor("det_scores", (rows,)),
            Tensor("det_classes", (rows,), TensorProto.INT32),
        ]

    def write_tail(self, tail: Tail) -> list[str]:
        frozen, step, zero = _frozen(tail.manifest), tail.step, tail.floats(0)
        flat = tail.integers(0, -1)  # in a Reshape, 0 keeps the batch axis as it comes
        score, class_id = (step("Reshape", column, flat) for column in tail.best_class())
        count = min(TOP_K_LIMIT, tail.manifest.cells)
        score, order = _top(tail, score, count)  # (batch, count)
        boxes = _rows(tail, tail.corners(), order)
        class_id = step(
            "GatherElements", step("Cast", class_id, to=TensorProto.INT32), order, axis=1
        )

        # (batch, classes, count): a box scores in its best class alone, so no other suppresses it.
        ids = tail.tensor("ids", np.arange(len(tail.manifest.names), dtype=np.int32)[None, :, None])
        row = tail.integers(0, 1, -1)
        own = step("Equal", step("Reshape", class_id, row), ids)
        by_class = step("Where", own, step("Reshape", score, row), zero)
        limits = tail.integers(frozen.max_detections), tail.floats([frozen.iou])
        chosen = step("NonMaxSuppression", boxes, by_class, *limits, tail.floats([frozen.conf]))

        # `chosen` lists (batch, class, box) in any number. Scattering makes the size fixed again.
        at = step("Gather", chosen, tail.integers(0, 2), axis=1)
        kept = step("ScatterND", step("Mul", score, zero), at, step("GatherND", score, at))
        det_scores, order = _top(tail, kept, frozen.max_detections)
        valid = step("Greater", det_scores, zero)
        ones = tail.floats(np.ones((frozen.max_detections, 1)))
        total = step("MatMul", step("Cast", valid, to=TensorProto.FLOAT), ones)
        valid_rows = step("Reshape", valid, tail.integers(0, -1, 1))
        classes = step("GatherElements", class_id, order, axis=1)
        return [
            step("Cast", total, to=TensorProto.INT32),
            step("Where", valid_rows, _rows(tail, boxes, order), zero),
            det_scores,
            step("Mul", classes, step("Cast", valid, to=TensorProto.INT32)),
        ]

    def expected_outputs(self, table: Floats, manifest: Manifest) -> list[list[np.ndarray]]:
        frozen, ways = _frozen(manifest), []
        for side in (0, -1, 1):  # an IoU that rounds to the threshold may fall on either side of it
            iou, rows = min(frozen.iou * (1 + side * IOU_ROUNDING), 1), frozen.max_detections
            settings = Settings(frozen.conf, iou, max_candidates=TOP_K_LIMIT, max_detections=rows)
            kept = nms(decode([table], manifest, settings), settings)
            padding = 0, rows - len(kept.score)
            columns = np.pad(kept.score, padding), np.pad(kept.class_id, padding)
            ways.append(
                [np.array([len(kept.score)]), np.pad(kept.xyxy, (padding, (0, 0))), *columns]
            )
        return ways

    def side_files(self, model: Path, manifest: Manifest) -> dict[Path, str]:
        return {beside(model, ".labels.txt"): as_text(label_lines(manifest))}

    def check_engine(self) -> None:
        if choose_builder().flavour == "tensorrt_rtx":
            raise YoloshipError(
                "TensorRT-RTX cannot build --layout nms: it has no NonMaxSuppression. On the GPU "
                f"that will run it, use classic TensorRT ({install_command('trt')}); or use "
                "--format onnx; or --layout heads, for which Detector runs NMS on the GPU."
            )


def _frozen(manifest: Manifest) -> FrozenNms:
    assert manifest.host
    assert manifest.host.nms
    return replace(manifest.host.nms, iou=manifest.nms_iou(manifest.host.nms.iou))


def _top(tail: Tail, scores: str, count: int) -> tuple[str, str]:
    values = tail.step("TopK", scores, tail.integers(count), axis=1)
    tail.graph.node[-1].output.append(indices := f"{values}.indices")
    return values, indices


def _rows(tail: Tail, boxes: str, order: str) -> str:
    column = tail.step("Reshape", order, tail.integers(0, -1, 1))
    spread = tail.step("Tile", column, tail.integers(1, 1, 4))
    return tail.step("GatherElements", boxes, spread, axis=1)
