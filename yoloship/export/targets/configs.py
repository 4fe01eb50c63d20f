"""The config and label files that lie beside a model for DeepStream, Frigate or an NMS client."""

import json
from pathlib import Path

from yoloship.artefact.manifest import Manifest
from yoloship.errors import YoloshipError
from yoloship.export.targets.labels import as_text, label_lines, one_line
from yoloship.runtime.detections import Settings

DEEPSTREAM_PARSER = "nvdsinfer_custom_impl_Yolo/libnvdsinfer_custom_impl_Yolo.so"
FRIGATE_FOLDER = "/config/model_cache"  # inside its container


def files_beside(model: Path, manifest: Manifest) -> dict[Path, str]:
    if manifest.host is None:
        return {}
    layout, names = manifest.host.layout, label_lines(manifest)
    labels = model.with_name(f"{model.name}.labels.txt")
    if layout == "nms":
        return {labels: as_text(names)}
    if one_line(model.name) != model.name:
        raise YoloshipError(f"{model.name!r}: a config cannot hold that file name. Use --out.")
    if layout == "deepstream":
        return {
            # Its label reader splits a line at each semicolon.
            labels: as_text([name.replace(";", ",") for name in names]),
            model.with_name(f"{model.name}.nvinfer.txt"): _nvinfer(model, labels, manifest),
        }
    return {
        # Numbered, or a first name that starts with a number would be read as an index.
        labels: as_text([f"{index} {name}" for index, name in enumerate(names)]),
        model.with_name(f"{model.name}.frigate.yml"): _frigate(model, labels, manifest),
    }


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
            "cluster-mode": 2,
            "parse-bbox-func-name": "NvDsInferParseYolo",
            "engine-create-func-name": "NvDsInferYoloCudaEngineGet",
            "custom-lib-path": DEEPSTREAM_PARSER,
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


def _frigate(model: Path, labels: Path, manifest: Manifest) -> str:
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
            f"  path: {quoted(f'{FRIGATE_FOLDER}/{model.name}')}",
            f"  labelmap_path: {quoted(f'{FRIGATE_FOLDER}/{labels.name}')}",
            "objects:",
            "  track:  # without this list, Frigate reports only `person`",
            *(f"    - {quoted(name)}" for name in dict.fromkeys(label_lines(manifest))),
        ]
    )
