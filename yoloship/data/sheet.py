"""One picture that shows whether a split's boxes lie on its objects."""

import logging
import math

import cv2
import numpy as np
from PIL import Image

from yoloship.data.records import Sample, Split
from yoloship.errors import ImageError
from yoloship.media.draw import draw
from yoloship.runtime.detections import Detections
from yoloship.runtime.images import load_image

COLUMNS, ROWS = 4, 4
TILE = 480  # pixels a side
GAP = 4

logger = logging.getLogger(__name__)


def draw_sheet(split: Split) -> Image.Image:
    """Labelled images from evenly spaced places in a split that has some."""
    labelled = [sample for sample in split.samples if len(sample.xyxy)]
    count = min(len(labelled), COLUMNS * ROWS)
    sheet = Image.new(
        "RGB", (min(count, COLUMNS) * TILE, math.ceil(count / COLUMNS) * TILE), "white"
    )
    for place in range(count):
        try:
            tile = _tile(labelled[place * len(labelled) // count], split.names)
        except ImageError as error:  # damaged between an intact header and end
            logger.warning(str(error))
            continue
        row, column = divmod(place, COLUMNS)
        left, top = (TILE - tile.width) // 2, (TILE - tile.height) // 2
        sheet.paste(tile, (column * TILE + left, row * TILE + top))
    return sheet


def _tile(sample: Sample, names: tuple[str, ...]) -> Image.Image:
    """Resized before it is drawn on, so that the text stays legible."""
    scale = (TILE - GAP) / max(sample.width, sample.height)
    size = max(1, round(sample.width * scale)), max(1, round(sample.height * scale))
    pixels = cv2.resize(load_image(sample.path), size, interpolation=cv2.INTER_AREA)
    boxes, scores = (sample.xyxy * scale).astype(np.float32), np.ones(len(sample.xyxy), np.float32)
    labels = Detections(boxes, scores, sample.class_id, names, *size)
    return draw(np.asarray(pixels, np.uint8), labels, scores=False)
