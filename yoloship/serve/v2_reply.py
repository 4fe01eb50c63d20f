"""Write detections as Open Inference Protocol v2 tensors."""

from typing import Any

import msgspec
import numpy as np

from yoloship.runtime.detections import Detections

# The names that YOLOv7's existing clients read, but boxes are in the source image's pixels.
OUTPUTS = {
    "num_dets": ("INT32", [-1, 1]),
    "det_boxes": ("FP32", [-1, -1, 4]),
    "det_scores": ("FP32", [-1, -1]),
    "det_classes": ("INT32", [-1, -1]),
    "capped": ("BOOL", [-1, 1]),
}


def encode_reply(
    fields: dict[str, Any], found: list[Detections], wanted: dict[str, bool]
) -> tuple[bytes, int | None]:
    """The body, and the length of its JSON if binary tensors follow that."""
    tensors, outputs, binaries = _tensors(found), [], []
    for name, binary in wanted.items():
        tensor = tensors[name]
        output = {"name": name, "datatype": OUTPUTS[name][0], "shape": tensor.shape}
        if binary:
            binaries.append(tensor.tobytes())
            outputs.append(output | {"parameters": {"binary_data_size": tensor.nbytes}})
        else:
            outputs.append(output | {"data": tensor.ravel().tolist()})
    text = msgspec.json.encode(fields | {"outputs": outputs})
    return b"".join([text, *binaries]), len(text) if binaries else None


def _tensors(found: list[Detections]) -> dict[str, np.ndarray]:
    """Each image's rows are padded to the longest's, with zeros and class -1."""
    shape = len(found), max(map(len, found))
    boxes, scores = np.zeros((*shape, 4), "<f4"), np.zeros(shape, "<f4")
    classes = np.full(shape, -1, "<i4")
    for index, each in enumerate(found):
        rows = index, slice(len(each))
        boxes[rows], scores[rows], classes[rows] = each.xyxy, each.score, each.class_id
    return {
        "num_dets": np.array([[len(each)] for each in found], "<i4"),
        "det_boxes": boxes,
        "det_scores": scores,
        "det_classes": classes,
        "capped": np.array([[each.capped] for each in found], bool),
    }
