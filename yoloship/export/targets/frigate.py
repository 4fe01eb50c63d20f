"""Frigate's `yolo-generic` model type: centre, size and class scores for every box."""

import json
import logging
from pathlib import Path

import numpy as np

from yoloship.artefact.manifest import BOX_FIELDS, BatchRange, Manifest, Precision
from yoloship.artefact.records import Target
from yoloship.errors import ModelError, YoloshipError
from yoloship.export.source import SourceModel
from yoloship.export.targets.deployment import (
    Deployment,
    Tail,
    Tensor,
    as_text,
    beside,
    check_file_name,
    label_lines,
)
from yoloship.runtime.decode import OBJECTNESS, Floats, class_scores

FOLDER = "/config/model_cache"  # inside its container

log = logging.getLogger(__name__)


class Frigate(Deployment):
    layout = "frigate"

    def tensors(self, manifest: Manifest) -> list[Tensor]:
        table = 4 + len(manifest.names), manifest.cells
        return [Tensor("images", manifest.input_shape), Tensor("output", table)]

    def write_tail(self, tail: Tail) -> list[str]:
        scores = tail.scored(tail.fields(BOX_FIELDS, tail.manifest.fields))
        rows = tail.step("Concat", tail.fields(0, OBJECTNESS), scores, axis=2)
        return [tail.step("Transpose", rows, perm=[0, 2, 1])]

    def expected_outputs(self, table: Floats, manifest: Manifest) -> list[list[np.ndarray]]:
        return [[np.hstack([table[:, :OBJECTNESS], class_scores(table, manifest)]).T]]

    def side_files(self, model: Path, manifest: Manifest) -> dict[Path, str]:
        check_file_name(model)
        labels = beside(model, ".labels.txt")
        return {
            # Numbered, or a first name that starts with a number would be read as an index.
            labels: as_text([f"{n} {name}" for n, name in enumerate(label_lines(manifest))]),
            beside(model, ".frigate.yml"): _config(model, labels, manifest),
        }

    def target(self, precision: Precision, asked: Target | None) -> Target | None:
        if precision == "fp8" or asked == "tensorrt":
            raise YoloshipError(
                "Frigate runs ONNX Runtime, whose optimisations spoil files that are quantised "
                "for TensorRT. Use fp16 for a GPU, or int8 with --target cpu."
            )
        return "cpu"

    def batch(self, source: SourceModel, asked: BatchRange | None) -> BatchRange | None:
        manifest, origin = source.manifest, source.name
        if asked not in (None, BatchRange()):
            raise ModelError(f"{origin}: Frigate takes batch 1, not {asked}.")
        if manifest.cells <= 4 + len(manifest.names):
            raise ModelError(
                f"{origin}: Frigate reads the longer axis as the boxes, and size "
                f"{manifest.canvas} gives only {manifest.cells} for {len(manifest.names)} classes. "
                "Use a larger --size."
            )
        if manifest.resize == "letterbox" and manifest.canvas.width != manifest.canvas.height:
            log.warning(
                "Frigate stretches its square crops to %s, and this model was not trained on "
                "stretched pictures. Prefer a square --size.",
                manifest.canvas,
            )
        return BatchRange()


def _config(model: Path, labels: Path, manifest: Manifest) -> str:
    def quoted(text: str) -> str:
        return json.dumps(text, ensure_ascii=False)  # a JSON string is a YAML string

    return as_text(
        [
            "# Written by yoloship. Merge it into Frigate's config.yml.",
            "detectors:",
            "  onnx:",
            "    type: onnx",
            "model:",
            "  model_type: yolo-generic",
            f"  width: {manifest.canvas.width}",
            f"  height: {manifest.canvas.height}",
            "  input_tensor: nchw",
            "  input_dtype: float",
            f"  input_pixel_format: {manifest.color_order}",
            f"  path: {quoted(f'{FOLDER}/{model.name}')}",
            f"  labelmap_path: {quoted(f'{FOLDER}/{labels.name}')}",
            "objects:",
            "  track:  # without this list, Frigate reports only `person`",
            *(f"    - {quoted(name)}" for name in dict.fromkeys(label_lines(manifest))),
        ]
    )
