"""Each host's side of its contract, written plainly from the files that it is given."""

import configparser
from pathlib import Path

import cv2
import numpy as np
import yaml

from tests.support import slow_nms
from yoloship.runtime.backends.onnx_runtime import onnxruntime
from yoloship.runtime.detections import Settings


def run(path, batch, name):
    session = onnxruntime.InferenceSession(str(path))
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, {name: batch.astype(np.float32)}), strict=True))


def input_shape(path):
    return onnxruntime.InferenceSession(str(path)).get_inputs()[0].shape


def fitted(bgr, width, height, keep_aspect, pad):
    """RGB planes from 0 to 255, and the function that maps a box back."""
    source = np.array(bgr.shape[1::-1])
    size = np.array([width, height])
    placed = np.round(source * (size / source).min()).astype(int) if keep_aspect else size
    left, top = (size - placed) // 2
    canvas = np.full((height, width, 3), pad, np.float32)
    canvas[top : top + placed[1], left : left + placed[0]] = cv2.resize(bgr, placed)[..., ::-1]

    def back(box):
        return ((np.reshape(box, (2, 2)) - (left, top)) * source / placed).clip(0, source).ravel()

    return canvas.transpose(2, 0, 1), back


def nvinfer_config(path):
    config = configparser.ConfigParser(interpolation=None, delimiters="=")
    config.read(path, "utf-8")
    return config


def deepstream(config_path, images):
    """Black padding, the best class of each row, NMS within a class. Gives (box, score, name)."""
    config = nvinfer_config(config_path)
    keys, limits = config["property"], config["class-attrs-all"]
    model = config_path.parent / keys["onnx-file"]
    names = (config_path.parent / keys["labelfile-path"]).read_text("utf-8").splitlines()
    assert len(names) == keys.getint("num-detected-classes")
    assert len(images) <= keys.getint("batch-size")
    assert keys["model-color-format"] == "0"
    assert keys["symmetric-padding"] == keys["maintain-aspect-ratio"]
    *_, height, width = input_shape(model)
    keep_aspect = keys.getboolean("maintain-aspect-ratio")
    planes, backs = zip(*(fitted(i, width, height, keep_aspect, 0) for i in images), strict=True)
    tables = run(model, np.stack(planes) * keys.getfloat("net-scale-factor"), "input")["output"]
    assert (tables.dtype, tables.shape[2]) == (np.float32, 6)
    settings = Settings(iou=limits.getfloat("nms-iou-threshold"))
    results = []
    for table, back in zip(tables, backs, strict=True):
        rows = table[table[:, 4] >= limits.getfloat("pre-cluster-threshold")].tolist()
        kept = slow_nms([(row[:4], row[4], int(row[5])) for row in rows], settings)
        results.append([(back(box), score, names[index]) for box, score, index in kept])
    return results


def frigate(config_path, crop):
    """A plain resize, the longer axis as the boxes, and one NMS across the classes."""
    keys = yaml.safe_load(config_path.read_text("utf-8"))["model"]
    model, labels = (config_path.parent / Path(keys[k]).name for k in ("path", "labelmap_path"))
    names = dict(line.split(" ", 1) for line in labels.read_text("utf-8").splitlines())
    form = [keys[k] for k in ("model_type", "input_tensor", "input_dtype", "input_pixel_format")]
    assert form == ["yolo-generic", "nchw", "float", "rgb"]
    planes, back = fitted(crop, keys["width"], keys["height"], False, 0)
    ((table,),) = run(model, planes[None] / 255, "images").values()
    candidates = [
        ([x - w / 2, y - h / 2, x + w / 2, y + h / 2, int(np.argmax(scores))], max(scores), 0)
        for x, y, w, h, *scores in (table.T if len(table) < table.shape[1] else table).tolist()
        if max(scores) > 0.4
    ]
    kept = slow_nms(candidates, Settings(iou=0.4, max_detections=20))
    return [(back(box[:4]), score, names[str(box[4])]) for box, score, _ in kept]


def nms_client(path, images, manifest):
    """What clients of YOLOv7's end2end engines do."""
    size = manifest.canvas.width, manifest.canvas.height
    rule = manifest.resize == "letterbox", manifest.pad_value
    planes, backs = zip(*(fitted(image, *size, *rule) for image in images), strict=True)
    found = run(path, np.stack(planes) / 255, "images")
    assert list(found) == ["num_dets", "det_boxes", "det_scores", "det_classes"]
    assert [a.dtype for a in found.values()] == [np.int32, np.float32, np.float32, np.int32]
    return [
        [(back(boxes[i]), scores[i], manifest.names[classes[i]]) for i in range(count)]
        for back, (count,), boxes, scores, classes in zip(backs, *found.values(), strict=True)
    ]


def assert_detectors_boxes(found, expected):
    assert len(expected) > 0
    boxes, scores, names = zip(*found, strict=True)
    assert list(names) == [expected.names[index] for index in expected.class_id]
    np.testing.assert_allclose(scores, expected.score, atol=1e-4)
    np.testing.assert_allclose(boxes, expected.xyxy, atol=0.02)
