"""Fit an image onto the canvas, and map boxes back with the very same numbers."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from yoloship.artefact.manifest import Manifest
from yoloship.runtime.images import Pixels

PIXEL_SCALE = np.float32(1 / 255)
Canvases = NDArray[np.uint8]  # (N, height, width, 3), BGR


@dataclass(frozen=True)
class Placement:
    """Where a source image lies on the canvas, in whole pixels."""

    source_width: int
    source_height: int
    left: int
    top: int
    width: int
    height: int

    def to_source(self, xyxy: NDArray[np.float32]) -> NDArray[np.float32]:
        """Map (N, 4) canvas boxes to the source image and clip them to it."""
        origin, placed, source = np.array(
            [
                (self.left, self.top) * 2,
                (self.width, self.height) * 2,
                (self.source_width, self.source_height) * 2,
            ],
            np.float32,
        )
        return np.minimum(np.maximum((xyxy - origin) * (source / placed), 0), source)


def place(width: int, height: int, manifest: Manifest) -> Placement:
    """Apply the manifest's resize rule to an image size."""
    canvas = manifest.canvas
    if manifest.resize == "stretch":
        return Placement(width, height, 0, 0, canvas.width, canvas.height)
    scale = min(canvas.width / width, canvas.height / height)
    new_width, new_height = max(1, round(width * scale)), max(1, round(height * scale))
    left, top = (canvas.width - new_width) // 2, (canvas.height - new_height) // 2
    return Placement(width, height, left, top, new_width, new_height)


def letterbox(images: Sequence[Pixels], manifest: Manifest) -> tuple[Canvases, list[Placement]]:
    """Resize images bilinearly onto their canvases, and say where each one lies."""
    canvases = np.full((len(images), *manifest.input_shape[1:], 3), manifest.pad_value, np.uint8)
    placements = [place(pixels.shape[1], pixels.shape[0], manifest) for pixels in images]
    for pixels, at, canvas in zip(images, placements, canvases, strict=True):
        canvas[at.top : at.top + at.height, at.left : at.left + at.width] = _resized(pixels, at)
    return canvases, placements


def as_floats(canvases: Canvases) -> NDArray[np.float32]:
    """What a model's file takes: (N, 3, height, width), RGB in 0 to 1."""
    batch = np.empty((len(canvases), 3, *canvases.shape[1:3]), np.float32)
    for planes, canvas in zip(batch, canvases, strict=True):
        for plane, channel in zip(planes, reversed(cv2.split(canvas)), strict=True):
            np.multiply(channel, PIXEL_SCALE, out=plane)
    return batch


def _resized(pixels: Pixels, at: Placement) -> np.ndarray:
    size, factor = (at.width, at.height), at.source_width // at.width
    odd = factor % 2 and pixels.shape[:2] == (factor * at.height, factor * at.width)
    if not odd or at.source_width >= 1 << 15:  # OpenCV's exact nearest has 16-bit positions
        return cv2.resize(pixels, size, interpolation=cv2.INTER_LINEAR)
    if factor == 1:
        return pixels
    # By an odd factor, as from 1080p to 640, each sample falls on one pixel's centre.
    return cv2.resize(pixels[factor // 2 :: factor], size, interpolation=cv2.INTER_NEAREST_EXACT)
