"""Measure an image and see that it is whole, without decoding it.

Opening a JPEG with Pillow took half the time of loading a dataset, so the plain ones are measured
here. Whatever is unusual goes to the decoder that training uses, which has the last word.
"""

import os
import struct
import zlib
from io import BufferedReader
from pathlib import Path

from PIL import Image, TiffImagePlugin

from yoloship.errors import ImageError
from yoloship.runtime.images import MAX_PIXELS, image_size, load_image

_JPEG_START, _JPEG_END, _PNG_END = b"\xff\xd8", b"\xff\xd9", b"IEND\xaeB`\x82"
_FRAME_MARKERS = (0xFFC0, 0xFFC1, 0xFFC2)  # baseline, extended and progressive
_METADATA_MARKER = 0xFFE1  # EXIF or XMP, either of which may rotate the picture
_TIFF_STARTS = (b"II*\0", b"MM\0*")
_PLAIN_TIFF_MODES = ("L", "RGB", "RGBA", "I;16")
_PLAIN_TIFF_COMPRESSIONS = ("raw", "packbits", "tiff_lzw", "tiff_adobe_deflate", "tiff_deflate")
_TAIL_BYTES = 1024


def measure_image(image: Path) -> tuple[tuple[int, int], int]:
    """The upright width and height, and `Sample.signature`.

    A file that cannot be decoded is an error now, not hours into a training.
    """
    try:
        with image.open("rb") as file:
            start = file.read(8)
            size = _plain_jpeg_size(file) if start.startswith(_JPEG_START) else None
            after_header, length = file.tell(), file.seek(0, os.SEEK_END)
            file.seek(max(0, length - _TAIL_BYTES))
            tail = file.read()
            whole = _ends_properly(file, start, tail, after_header, length)
    except OSError as error:
        raise ImageError(f"{image}: {error.strerror}.") from error
    size = size or image_size(image)
    if not whole:
        load_image(image)
    return size, length << 32 | zlib.crc32(tail)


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


def _ends_properly(
    file: BufferedReader, start: bytes, tail: bytes, after_header: int, length: int
) -> bool:
    """False also where only decoding can tell."""
    if start.startswith(b"RIFF"):  # WebP
        return length >= 8 + int.from_bytes(start[4:8], "little")
    if start.startswith(b"BM"):
        return 0 < int.from_bytes(start[2:6], "little") <= length
    if start.startswith(_TIFF_STARTS):
        return _is_plain_whole_tiff(file, length)
    if not start.startswith((_JPEG_START, b"\x89PNG")):
        return False
    end = _JPEG_END if start.startswith(_JPEG_START) else _PNG_END
    if tail.endswith(end):
        return True
    file.seek(after_header)  # phones append data of their own after the end
    return end in file.read()


def _is_plain_whole_tiff(file: BufferedReader, length: int) -> bool:
    """TIFF has no end marker, but says where each strip of pixels lies."""
    try:
        with Image.open(file, formats=["TIFF"]) as image:
            assert isinstance(image, TiffImagePlugin.TiffImageFile)
            offsets = image.tag_v2[TiffImagePlugin.STRIPOFFSETS]
            counts = image.tag_v2[TiffImagePlugin.STRIPBYTECOUNTS]
            return (
                image.mode in _PLAIN_TIFF_MODES
                and image.info["compression"] in _PLAIN_TIFF_COMPRESSIONS
                and max(map(sum, zip(offsets, counts, strict=True))) <= length
            )
    except Exception:  # Pillow raises whatever the damage leads to
        return False
