"""Measure an image and see that it is whole, without decoding it.

Opening a JPEG with Pillow took half the time of loading a dataset, so the plain ones are measured
here. Whatever is unusual goes to the decoder that training uses, which has the last word.
"""

import os
import struct
from io import BufferedReader
from pathlib import Path

from yoloship.errors import ImageError
from yoloship.runtime.images import MAX_PIXELS, image_size, load_image

_JPEG_START, _JPEG_END, _PNG_END = b"\xff\xd8", b"\xff\xd9", b"IEND\xaeB`\x82"
_FRAME_MARKERS = (0xFFC0, 0xFFC1, 0xFFC2)  # baseline, extended and progressive
_METADATA_MARKER = 0xFFE1  # EXIF or XMP, either of which may rotate the picture


def size_if_whole(image: Path) -> tuple[int, int]:
    """The upright width and height. A cut-off file is an error now, not hours into a training."""
    try:
        with image.open("rb") as file:
            start = file.read(8)
            size = _plain_jpeg_size(file) if start.startswith(_JPEG_START) else None
            whole = _ends_properly(file, start)
    except OSError as error:
        raise ImageError(f"{image}: {error.strerror}.") from error
    size = size or image_size(image)
    if not whole:
        load_image(image)
    return size


def _plain_jpeg_size(file: BufferedReader) -> tuple[int, int] | None:
    """None if it may be rotated or is odd. Leaves the file past any thumbnail."""
    file.seek(2)
    size, may_rotate = None, False
    while len(segment := file.read(9)) == 9:
        marker, length, bits, height, width = struct.unpack(">HHBHH", segment)
        if not 0xFFC0 <= marker < 0xFFFF or marker == 0xFFDA or length < 2:  # DA: pixels follow
            return size if marker == 0xFFDA and not may_rotate else None
        if marker in _FRAME_MARKERS and bits == 8 and 0 < width * height <= MAX_PIXELS:
            size = width, height
        may_rotate |= marker == _METADATA_MARKER
        file.seek(length - 7, os.SEEK_CUR)
    return None


def _ends_properly(file: BufferedReader, start: bytes) -> bool:
    """TIFF has no end marker and states no length, so it is taken on trust."""
    after_header, length = file.tell(), file.seek(0, os.SEEK_END)
    if start.startswith(b"RIFF"):  # WebP
        return length >= 8 + int.from_bytes(start[4:8], "little")
    if start.startswith(b"BM"):
        return length >= int.from_bytes(start[2:6], "little")
    if not start.startswith((_JPEG_START, b"\x89PNG")):
        return True
    end = _JPEG_END if start.startswith(_JPEG_START) else _PNG_END
    file.seek(max(0, length - len(end)))
    if file.read() == end:
        return True
    file.seek(after_header)  # phones append data of their own after the end
    return end in file.read()
