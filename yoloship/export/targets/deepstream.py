"""DeepStream, with DeepStream-Yolo's parser: corners, score and class for every box."""

from pathlib import Path

import numpy as np
from onnx import TensorProto

from yoloship.artefact.manifest import BOX_FIELDS, Manifest, Precision
from yoloship.artefact.records import Target
from yoloship.errors import YoloshipError
from yoloship.export.targets.deployment import (
    Deployment,
    Tail,
    Tensor,
    as_text,
    beside,
    check_file_name,
    label_lines,
)
from yoloship.runtime import formulas
from yoloship.runtime.decode import OBJECTNESS, Floats, class_scores
from yoloship.runtime.detections import Settings

PARSER = "nvdsinfer_custom_impl_Yolo/libnvdsinfer_custom_impl_Yolo.so"


class DeepStream(Deployment):
    layout = "deepstream"

    def tensors(self, manifest: Manifest) -> list[Tensor]:
        return [Tensor("input", manifest.input_shape), Tensor("output", (manifest.cells, 6))]

    def write_tail(self, tail: Tail) -> list[str]:
        score, class_id = tail.best_class()
        class_id = tail.step("Cast", class_id, to=TensorProto.FLOAT)
        return [tail.step("Concat", tail.corners(), score, class_id, axis=2)]

    def expected_outputs(self, table: Floats, manifest: Manifest) -> list[list[np.ndarray]]:
        best = class_scores(table, manifest).max(axis=1), table[:, BOX_FIELDS:].argmax(axis=1)
        return [[np.stack([*formulas.corners(*table[:, :OBJECTNESS].T), *best], axis=1)]]

    def side_files(self, model: Path, manifest: Manifest) -> dict[Path, str]:
        check_file_name(model)
        labels = beside(model, ".labels.txt")
        return {
            # Its label reader splits a line at each semicolon.
            labels: as_text([name.replace(";", ",") for name in label_lines(manifest)]),
            beside(model, ".nvinfer.txt"): _nvinfer(model, labels, manifest),
        }

    def target(self, precision: Precision, asked: Target | None) -> Target | None:
        if asked == "cpu":
            raise YoloshipError("DeepStream runs TensorRT, so --target cpu does not apply.")
        return "tensorrt"


def _nvinfer(model: Path, labels: Path, manifest: Manifest) -> str:
    """A GLib key file. Its paths are relative to itself."""
    mode, mode_name = (2, "fp16") if manifest.holds_fp16 else (0, "fp32")
    letterbox = int(manifest.resize == "letterbox")
    groups: dict[str, dict[str, object]] = {
        "property": {
            "gpu-id": 0,
            "gie-unique-id": 1,
            "process-mode": 1,
            "network-type": 0,
            "onnx-file": model.name,
            "model-engine-file": f"{model.name}_b{manifest.batch.max}_gpu0_{mode_name}.engine",
            "labelfile-path": labels.name,
            "num-detected-classes": len(manifest.names),
            "batch-size": manifest.batch.max,
            "network-mode": mode,
            "net-scale-factor": 1 / 255,
            "model-color-format": 0,
            "maintain-aspect-ratio": letterbox,
            "symmetric-padding": letterbox,
            "cluster-mode": 4 if manifest.nms_free else 2,  # none, or NMS
            "parse-bbox-func-name": "NvDsInferParseYolo",
            "engine-create-func-name": "NvDsInferYoloCudaEngineGet",
            "custom-lib-path": PARSER,
        },
        "class-attrs-all": {
            "pre-cluster-threshold": Settings.conf,
            "nms-iou-threshold": Settings.iou,
            "topk": Settings.max_detections,
        },
    }
    lines = [f"# Written by yoloship for a model of size {manifest.canvas}."]
    for group, keys in groups.items():
        lines += ["", f"[{group}]"]
        lines += [f"{key}={value}".replace("\\", "\\\\") for key, value in keys.items()]
    return as_text(lines)
