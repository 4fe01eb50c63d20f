"""Draw boxes on an image and save it."""

import colorsys
import logging
from functools import cache, lru_cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from yoloship.files import staged
from yoloship.runtime.detections import Detections
from yoloship.runtime.images import Pixels

GOLDEN_RATIO = 0.618034  # hue step that keeps any number of classes apart
LONGEST_NAME = 60  # characters that are drawn
# Pillow's own font has ASCII alone. It finds these by name, if Linux, macOS or Windows has them.
SYSTEM_FONTS = (
    *("DejaVuSans.ttf", "NotoSans-Regular.ttf", "NotoSansCJK-Regular.ttc", "wqy-microhei.ttc"),
    *("Arial Unicode.ttf", "arial.ttf", "msyh.ttc", "malgun.ttf", "Nirmala.ttf"),
)

Colour = tuple[int, ...]  # BGR
Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

log = logging.getLogger(__name__)


def annotate(pixels: Pixels, found: Detections, *, scores: bool = True) -> Pixels:
    """Return a copy of a BGR image with labelled boxes, the best on top."""
    canvas = pixels.copy()
    height, width = canvas.shape[:2]
    line = max(1, round(max(height, width) / 400))
    size = max(11, 6 * line)
    boxes = np.clip(found.xyxy.round(), 0, (width, height) * 2).astype(int).tolist()
    rows = zip(boxes, found.score.tolist(), found.class_id.tolist(), strict=True)
    for (left, top, right, bottom), score, class_id in reversed(list(rows)):
        colour = _colour(class_id)
        box = canvas[top : max(bottom, top + 1), left : max(right, left + 1)]
        box[:line] = box[-line:] = box[:, :line] = box[:, -line:] = colour
        words = [_drawable(found.names[class_id], class_id), *[f"{score:.2f}"] * scores]
        ink = np.hstack([_ink(word, size) for word in words])[:height, :width]
        x, y = min(left, width - ink.shape[1]), max(0, top - ink.shape[0])
        canvas[y : y + ink.shape[0], x : x + ink.shape[1]] = _shades(colour).take(ink, axis=0)
    return canvas


def draw(pixels: Pixels, found: Detections, *, scores: bool = True) -> Image.Image:
    """`annotate`, as a PIL image."""
    canvas = annotate(pixels, found, scores=scores)
    return Image.frombytes("RGB", canvas.shape[1::-1], canvas.tobytes(), "raw", "BGR")


def save_picture(picture: Image.Image, path: Path) -> None:
    with staged(path) as temporary:
        picture.save(temporary, quality=92)


def _colour(class_id: int) -> Colour:
    shade = colorsys.hsv_to_rgb(class_id * GOLDEN_RATIO % 1, 0.65, 1.0)
    return tuple(round(255 * part) for part in reversed(shade))


@lru_cache(maxsize=1024)
def _shades(colour: Colour) -> Pixels:
    """(256, 3): the colour under each amount of black ink."""
    return np.outer(np.linspace(1, 0, 256), colour).round().astype(np.uint8)


@lru_cache(maxsize=1024)
def _ink(text: str, size: int) -> np.ndarray:
    """(height, width) coverage of a word with its margins. Rendering costs more than all else."""
    font, margin = _font(_face(text), size), size // 5
    mask = Image.new("L", (round(font.getlength(text)) + 2 * margin, round(1.3 * size)))
    ImageDraw.Draw(mask).text((margin, size), text, 255, font, anchor="ls")
    return np.asarray(mask)


@cache
def _drawable(name: str, class_id: int) -> str:
    """The name on one line, or the class's number rather than a row of empty squares."""
    text = " ".join(name.split())[:LONGEST_NAME]
    if text.isascii() or _face(text):
        return text
    log.warning("No font here has the letters of '%s', so it is drawn as #%d.", text, class_id)
    return f"#{class_id}"


def _face(text: str) -> str | None:
    """The first system font that has every character; None for Pillow's own."""
    if text.isascii():
        return None
    for face in filter(_is_installed, SYSTEM_FONTS):
        font = _font(face, 16)
        missing = bytes(font.getmask("\U0010ffff"))
        if all(bytes(font.getmask(character)) != missing for character in text.replace(" ", "")):
            return face
    return None


@cache
def _is_installed(face: str) -> bool:
    try:
        ImageFont.truetype(face)
    except OSError:
        return False
    return True


@lru_cache(maxsize=32)
def _font(face: str | None, size: int) -> Font:
    return ImageFont.truetype(face, size) if face else ImageFont.load_default(size)
