"""Write small datasets in each format."""

import json
import os
import zlib

import numpy as np
from PIL import Image

from yoloship.data.load import open_dataset
from yoloship.data.records import Sample
from yoloship.runtime.detections import Detections

WIDTH, HEIGHT = 100, 50
LINE = "0 0.5 0.5 0.2 0.4"  # the YOLO line for BOX
BOX = [40, 15, 60, 35]


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    return path


def picture(path, size=(WIDTH, HEIGHT), **options):
    """Noise that follows from the last parts of the path, so that no picture is a copy."""
    path.parent.mkdir(parents=True, exist_ok=True)
    seed = zlib.crc32(os.fsencode("/".join(path.parts[-4:])))
    noise = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8)
    Image.fromarray(noise).save(path, **options)
    return path


def yolo_set(root, *labels, yaml="train: images\nnames: [cat, dog]\n"):
    """An image for each label text; None writes no label file."""
    for index, text in enumerate(labels):
        picture(root / f"images/{index}.jpg")
        if text is not None:
            write(root / f"labels/{index}.txt", text)
    return write(root / "data.yaml", yaml)


def voc_object(name="cat", box=BOX, extra=""):
    tags = ("xmin", "ymin", "xmax", "ymax")
    edges = "".join(f"<{tag}>{edge}</{tag}>" for tag, edge in zip(tags, box, strict=True))
    return f"<object>{extra}<name>{name}</name><bndbox>{edges}</bndbox></object>"


def voc_xml(*objects, size=(WIDTH, HEIGHT)):
    """The objects start on line 3, one a line."""
    stated = "<size><width>{}</width><height>{}</height></size>".format(*size)
    return "\n".join(["<annotation>", stated, *objects, "</annotation>"])


def voc_set(root, *xmls):
    for index, xml in enumerate(xmls):
        picture(root / f"JPEGImages/{index}.jpg")
        write(root / f"Annotations/{index}.xml", xml)
    return root


def coco_json(files, annotations=None, categories=None, **options):
    """By default each image has BOX, of the first category."""
    categories = categories or {7: "cat", 90: "dog"}
    plain = {"image_id": 0, "category_id": next(iter(categories)), "bbox": [40, 15, 20, 20]}
    if annotations is None:
        annotations = [{"image_id": index} for index in range(len(files))]
    content = {
        "images": [{"id": index, "file_name": name} for index, name in enumerate(files)],
        "categories": [{"id": key, "name": name} for key, name in categories.items()],
        "annotations": [{**plain, **each} for each in annotations],
    }
    return json.dumps(content, ensure_ascii=False, **options)


def labels_of(split):
    """Each image's name with its boxes, as [class name, left, top, right, bottom]."""
    return {
        sample.path.name: [
            [split.names[class_id], *box]
            for class_id, box in zip(sample.class_id, sample.xyxy.round(6).tolist(), strict=True)
        ]
        for sample in split.samples
    }


def whole(path, images=None):
    return open_dataset(path, images).evaluation_split(None)


def faults_of(path):
    """FaultKind, file name and line of each fault of a dataset's first split."""
    dataset = open_dataset(path)
    faults = [*dataset.faults, *dataset.read(dataset.split_names[0])[1]]
    return [(fault.kind, fault.file.name, fault.line) for fault in faults]


def sample(boxes, classes=None, crowd=None, size=(640, 480), **fields):
    xyxy = np.array(boxes, np.float64).reshape(-1, 4)
    class_id = np.array([0] * len(xyxy) if classes is None else classes, np.int32)
    crowd = np.array([False] * len(xyxy) if crowd is None else crowd, bool)
    return Sample(None, *size, xyxy, class_id, crowd, **fields)


def detections(boxes, scores, classes=None):
    xyxy = np.array(boxes, np.float32).reshape(-1, 4)
    class_id = np.array([0] * len(xyxy) if classes is None else classes, np.int32)
    return Detections(xyxy, np.array(scores, np.float32), class_id, (), 640, 480)
