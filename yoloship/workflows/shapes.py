"""Generate a small labelled set of shapes on cluttered backgrounds, in VOC's layout."""

from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, tostring

import cv2
import numpy as np
from PIL import Image

from yoloship.files import write_atomically
from yoloship.media.draw import save_picture

WIDTH, HEIGHT = 320, 240
CORNERS = {"circle": 32, "square": 4, "triangle": 3}
Box = tuple[int, int, int, int]


def write_shapes(folder: Path, train: int, val: int, seed: int = 0) -> None:
    random = np.random.default_rng(seed)
    for split, count in (("train", train), ("val", val)):
        ids = [f"{split}_{index:04}" for index in range(count)]
        for image_id in ids:
            pixels, objects = _scene(random)
            save_picture(Image.fromarray(pixels), folder / "JPEGImages" / f"{image_id}.jpg")
            write_atomically(folder / "Annotations" / f"{image_id}.xml", _annotation(objects))
        write_atomically(folder / "ImageSets" / "Main" / f"{split}.txt", "\n".join(ids).encode())


def _scene(random: np.random.Generator) -> tuple[np.ndarray, list[tuple[str, Box]]]:
    blotches = random.integers(0, 120, (4, 5, 3), np.uint8)
    pixels = cv2.resize(blotches, (WIDTH, HEIGHT), interpolation=cv2.INTER_CUBIC)
    objects: list[tuple[str, Box]] = []
    for _ in range(random.integers(3, 9)):
        name = str(random.choice(list(CORNERS)))
        radius = random.uniform(24, 56)
        centre = random.uniform(radius, (WIDTH - radius, HEIGHT - radius))
        angles = (np.arange(CORNERS[name]) + 0.5) * 2 * np.pi / CORNERS[name]
        outline = (centre + radius * np.stack([np.sin(angles), np.cos(angles)], 1)).astype(np.int32)
        (left, top), (right, bottom) = outline.min(0).tolist(), (outline.max(0) + 1).tolist()
        if all(
            left > x2 or right < x1 or top > y2 or bottom < y1 for _, (x1, y1, x2, y2) in objects
        ):
            cv2.fillPoly(pixels, [outline], random.integers(110, 256, 3).tolist(), cv2.LINE_AA)
            objects.append((name, (left, top, right, bottom)))
    return pixels, objects


def _annotation(objects: list[tuple[str, Box]]) -> bytes:
    def fill(parent: Element, **values: object) -> Element:
        for tag, value in values.items():
            SubElement(parent, tag).text = str(value)
        return parent

    root = Element("annotation")
    fill(SubElement(root, "size"), width=WIDTH, height=HEIGHT)
    for name, (left, top, right, bottom) in objects:
        entry = fill(SubElement(root, "object"), name=name)
        fill(SubElement(entry, "bndbox"), xmin=left, ymin=top, xmax=right, ymax=bottom)
    return bytes(tostring(root))
