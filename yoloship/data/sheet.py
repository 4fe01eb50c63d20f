"""One picture that shows whether boxes lie on the objects of several images."""

import logging
import math
from collections.abc import Iterable, Iterator

import cv2
import numpy as np
from PIL import Image

from yoloship.data.records import Split, spread
from yoloship.errors import ImageError
from yoloship.media.draw import draw
from yoloship.runtime.detections import Detections
from yoloship.runtime.images import Pixels, load_image

MAX_TILES = 16
TILE = 480  # pixels a side
GAP = 4

logger = logging.getLogger(__name__)


def contact_sheet(pictures: Iterable[tuple[Pixels, Detections]], *, scores: bool) -> Image.Image:
    """Each picture is resized before it is drawn on, so that the text stays legible."""
    tiles = []
    for pixels, found in pictures:
        scale = (TILE - GAP) / max(found.width, found.height)
        size = max(1, round(found.width * scale)), max(1, round(found.height * scale))
        small = np.asarray(cv2.resize(pixels, size, interpolation=cv2.INTER_AREA), np.uint8)
        scaled = Detections(found.xyxy * scale, found.score, found.class_id, found.names, *size)
        tiles.append(draw(small, scaled, scores=scores))
    columns = math.ceil(math.sqrt(count := max(len(tiles), 1)))
    sheet = Image.new("RGB", (columns * TILE, math.ceil(count / columns) * TILE), "white")
    for place, tile in enumerate(tiles):
        row, column = divmod(place, columns)
        left, top = (TILE - tile.width) // 2, (TILE - tile.height) // 2
        sheet.paste(tile, (column * TILE + left, row * TILE + top))
    return sheet


def draw_sheet(split: Split) -> Image.Image:
    """Labelled images from evenly spaced places in a split that has some."""

    def pictures() -> Iterator[tuple[Pixels, Detections]]:
        for sample in spread([each for each in split.samples if len(each.xyxy)], MAX_TILES):
            columns = sample.xyxy.astype(np.float32), np.ones(len(sample.xyxy), np.float32)
            labels = Detections(*columns, sample.class_id, split.names, sample.width, sample.height)
            try:
                yield load_image(sample.path), labels
            except ImageError as error:  # damaged between an intact header and end
                logger.warning(str(error))

    return contact_sheet(pictures(), scores=False)
