"""Detect objects through Triton: python client.py photo.jpg [HOST:PORT]

It stands alone, to be copied into your own program, and needs only
`pip install "tritonclient[http]" opencv-python-headless`.
"""

import json
import sys
from pathlib import Path

import cv2
import numpy as np
from tritonclient.http import InferenceServerClient, InferInput


class Client:
    """Reads the size, the resize rule and the class names from the server."""

    def __init__(self, model: str, address: str = "localhost:8000") -> None:
        self._server, self._model = InferenceServerClient(address), model
        config = self._server.get_model_config(model)
        self._rules = json.loads(config["parameters"]["yoloship"]["string_value"])
        dims = [int(size) for size in config["input"][0]["dims"]]
        self._shape = [1, *dims][-4:]  # a model with a fixed batch lists that axis too

    def __call__(self, bgr: np.ndarray) -> list[tuple[str, float, list[float]]]:
        """Name, score and [x1, y1, x2, y2] in the image's pixels, best first."""
        source, canvas = np.array(bgr.shape[1::-1]), np.array(self._shape[:1:-1])  # width, height
        placed = canvas
        if self._rules["resize"] == "letterbox":
            placed = np.maximum(np.round(source * (canvas / source).min()), 1).astype(int)
        (left, top), (width, height) = (canvas - placed) // 2, placed.tolist()
        batch = np.full(self._shape, self._rules["pad_value"], np.float32)
        rgb = cv2.resize(bgr, (width, height), interpolation=cv2.INTER_LINEAR)[..., ::-1]
        batch[0, :, top : top + height, left : left + width] = rgb.transpose(2, 0, 1)

        images = InferInput("images", self._shape, "FP32")
        images.set_data_from_numpy(batch * np.float32(1 / 255))
        reply = self._server.infer(self._model, [images])

        count = reply.as_numpy("num_dets")[0, 0]
        boxes, scores, classes = (
            reply.as_numpy(name)[0, :count] for name in ("det_boxes", "det_scores", "det_classes")
        )
        corners = (boxes.reshape(-1, 2, 2) - (left, top)) * source / placed
        boxes = corners.clip(0, source).reshape(-1, 4)
        names = [self._rules["names"][class_id] for class_id in classes]
        return list(zip(names, scores.tolist(), boxes.tolist(), strict=True))


def main(image: str, address: str = "localhost:8000") -> None:
    if (bgr := cv2.imread(image)) is None:
        sys.exit(f"{image}: not a readable image.")
    model = Path(__file__).resolve().parent.name  # this file lies in the model's folder
    for name, score, box in Client(model, address)(bgr):
        print(f"{name} {score:.2f} at {[round(value) for value in box]}")


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    main(*sys.argv[1:])
