"""Read the samples of a 16-bit file, and the depth that it declares."""

import struct
from typing import IO, Any

import cv2
import numpy as np
from PIL import ExifTags, Image

from yoloship.runtime.depth import FULL_SCALE, Depth, Samples, Window, choose_window, to_8_bits


def is_deep(image: Any) -> bool:
    """Ask before the pixels are loaded, when Pillow forgets how colour was stored."""
    # These formats hold at most 16 bits, though Pillow may widen them to 32.
    widened = image.mode == "I" and image.format in ("PNG", "PPM")
    return image.mode.startswith("I;16") or widened or _is_rescaled_by_pillow(image)


def to_shallow(image: Any, depth: Depth) -> Image.Image:
    """The picture in 8 bits, with its alpha. It is turned only as far as loading turns it."""
    declared_white = _declared_white(image)
    if _is_rescaled_by_pillow(image):
        samples = _stored_samples(image)
    else:
        samples = np.atleast_3d(np.asarray(image).astype(np.uint16, copy=False))
    colour, alpha = samples[..., :3], None
    if image.mode == "RGBA":
        alpha = samples[..., 3]
    elif (key := image.info.get("transparency")) is not None:
        alpha = (colour != key).any(axis=2) * np.uint16(FULL_SCALE)
    # What is hidden must not set the scale of what is shown.
    shown = colour[alpha > 0] if alpha is not None and alpha.any() and not alpha.all() else colour
    window = choose_window(shown, depth, declared_white)
    levels = to_8_bits(colour, window)
    shallow = Image.fromarray(levels[..., 0] if levels.shape[2] == 1 else levels)
    if alpha is not None:
        opaque = window.white if alpha.max() == window.white else FULL_SCALE
        shallow.putalpha(Image.fromarray(to_8_bits(alpha, Window(0, opaque))))
    return shallow


def _is_rescaled_by_pillow(image: Any) -> bool:
    """Pillow keeps only the high byte of colour, and scales PPM by its stated maximum."""
    if image.format not in ("PNG", "TIFF", "PPM") or not image.tile:
        return False
    if image.format == "PPM":
        return _ppm_maximum(image) > 255
    if image.mode not in ("RGB", "RGBA"):
        return False
    if image.format == "TIFF":
        return 16 in image.tag_v2.get(ExifTags.Base.BitsPerSample, ())
    return ";16" in str(image.tile[0][3])


def _stored_samples(image: Any) -> Samples:
    """(height, width, channels): grey, RGB or RGBA."""
    image.fp.seek(0)
    content = np.frombuffer(image.fp.read(), np.uint8)
    if image.format != "PPM":  # whose decoder in Pillow takes a Python loop over the samples
        image.load()  # names any damage, and finds EXIF that follows the pixels
    samples = cv2.imdecode(content, cv2.IMREAD_UNCHANGED)
    if samples is None or samples.dtype != np.uint16 or samples.shape[1::-1] != image.size:
        raise ValueError("its 16-bit pixels are truncated, or stored in a way that is not read")
    samples = np.atleast_3d(samples)
    if samples.shape[2] > 1:
        samples[..., [0, 2]] = samples[..., [2, 0]]
    return np.asarray(samples, np.uint16)


def _declared_white(image: Any) -> int | None:
    """A container of 16 bits declares nothing: most programs write it whatever the sensor gave."""
    if image.format == "TIFF":
        bits = max(image.tag_v2.get(ExifTags.Base.BitsPerSample, (16,)))
        stated = int(np.max(image.tag_v2.get(ExifTags.Base.MaxSampleValue, 0)))
        bits = min(bits, stated.bit_length()) if stated > 255 else bits
        return 2**bits - 1 if bits < 16 else None
    if image.format == "PPM" and image.tile:
        return maximum if (maximum := _ppm_maximum(image)) < FULL_SCALE else None
    if image.format == "PNG" and image.tile and (bits := _significant_bits(image.fp)):
        return 2 ** min(bits, 16) - 1
    return None


def _ppm_maximum(image: Any) -> int:
    """0 for the forms that Pillow reads as they are."""
    decoder, _, _, arguments = image.tile[0]
    return arguments[-1] if decoder != "raw" and image.mode != "1" else 0


def _significant_bits(png: IO[bytes]) -> int | None:
    """Of the first channel, from the sBIT chunk, which Pillow passes over."""
    png.seek(8)
    while len(head := png.read(9)) == 9:
        length, kind, first = struct.unpack(">I4sB", head)
        if kind in (b"sBIT", b"IDAT"):
            return first if kind == b"sBIT" else None
        png.seek(length + 3, 1)
    return None
