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


def labelme_json(image, *shapes):
    """Each shape is a label, a type and points."""
    keys = ("label", "shape_type", "points")
    listed = [dict(zip(keys, shape, strict=True)) for shape in shapes]
    return json.dumps({"shapes": listed, "imagePath": image, "imageData": None})


def cvat_xml(images, names=("cat", "dog")):
    """`images` maps the attributes of each <image> to its content."""
    labels = "".join(f"<label><name>{name}</name></label>" for name in names)
    lines = [f"<image {attributes}>{shapes}</image>" for attributes, shapes in images.items()]
    meta = f"<meta><job><labels>{labels}</labels></job></meta>"
    return "\n".join(["<annotations>", meta, *lines, "</annotations>"])


FORMATS = ("YOLO", "VOC", "LabelMe", "COCO", "CVAT", "lines")


def write_labels(format, folder, objects, names=("cat", "dog"), prefix=""):
    """Label images, given as {file name: (class name, box)}. Returns the files written.

    `prefix` leads from the dataset's folder to the images, for the formats that write paths.
    """
    texts = {}
    for image, (name, box) in objects.items():
        stem, (left, top, right, bottom) = image.rpartition(".")[0], box
        if format == "YOLO":
            x, y = (left + right) / 2 / WIDTH, (top + bottom) / 2 / HEIGHT
            size = f"{(right - left) / WIDTH} {(bottom - top) / HEIGHT}"
            texts[f"{stem}.txt"] = f"{names.index(name)} {x} {y} {size}"
        elif format == "VOC":
            texts[f"{stem}.xml"] = voc_xml(voc_object(name, box))
        elif format == "LabelMe":
            texts[f"{stem}.json"] = labelme_json(image, (name, "rectangle", [box[:2], box[2:]]))
    listed = [(prefix + image, name, box) for image, (name, box) in objects.items()]
    if format == "COCO":
        annotations = [
            {"image_id": n, "category_id": names.index(name), "bbox": [a, b, c - a, d - b]}
            for n, (_, name, (a, b, c, d)) in enumerate(listed)
        ]
        files = [image for image, *_ in listed]
        texts["_annotations.json"] = coco_json(files, annotations, dict(enumerate(names)))
    elif format == "CVAT":
        shape = '<box label="{}" xtl="{}" ytl="{}" xbr="{}" ybr="{}"/>'
        shapes = {f'name="{image}"': shape.format(name, *box) for image, name, box in listed}
        texts["annotations.xml"] = cvat_xml(shapes, names)
    elif format == "lines":
        texts["_annotations.txt"] = "\n".join(
            "{} {},{},{},{},{}".format(image, *box, names.index(name))
            for image, name, box in listed
        )
    if format in ("YOLO", "lines"):
        write(folder / "classes.txt", "\n".join(names))
    return [write(folder / name, text) for name, text in texts.items()]


def labelled_folder(folder, format="YOLO", count=2, name="cat", names=("cat", "dog"), stem=""):
    """Pictures with BOX, and their labels beside them. Returns the pictures."""
    images = [picture(folder / f"{stem}{index}.jpg") for index in range(count)]
    write_labels(format, folder, {image.name: (name, BOX) for image in images}, names)
    return images


def used_in_training(path, images=None):
    """The boxes of each training and validation image, by path."""
    return {
        sample.path: [
            [split.names[class_id], *box]
            for class_id, box in zip(sample.class_id, sample.xyxy.round(6).tolist(), strict=True)
        ]
        for split in open_dataset(path, images).training_splits()
        for sample in split.samples
    }
