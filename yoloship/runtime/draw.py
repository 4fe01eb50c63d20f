"""Draw boxes on an image and save it."""

import colorsys
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from yoloship.files import staged
from yoloship.runtime.detections import Detections
from yoloship.runtime.images import Pixels

GOLDEN_RATIO = 0.618034  # hue step that keeps any number of classes apart


def draw(pixels: Pixels, found: Detections, *, scores: bool = True) -> Image.Image:
    """Return a copy of a BGR image with labelled boxes, the best on top."""
    picture = Image.fromarray(pixels[..., ::-1])
    pen = ImageDraw.Draw(picture)
    line = max(1, round(max(picture.size) / 400))
    font = ImageFont.load_default(max(10, 6 * line))
    rows = zip(found.xyxy.tolist(), found.score.tolist(), found.class_id.tolist(), strict=True)
    for box, score, class_id in reversed(list(rows)):
        shade = colorsys.hsv_to_rgb(class_id * GOLDEN_RATIO % 1, 0.65, 1.0)
        colour = tuple(round(255 * part) for part in shade)
        pen.rectangle(box, outline=colour, width=line)
        label = f"{found.names[class_id]} {score:.2f}" if scores else found.names[class_id]
        _, _, width, height = font.getbbox(label)
        left = max(0, min(box[0], picture.width - width - 2 * line))
        top = max(0, box[1] - height - line)
        pen.rectangle((left, top, left + width + 2 * line, top + height + line), fill=colour)
        pen.text((left + line, top), label, fill="black", font=font)
    return picture


def save_picture(picture: Image.Image, path: Path) -> None:
    with staged(path) as temporary:
        picture.save(temporary, quality=92)
