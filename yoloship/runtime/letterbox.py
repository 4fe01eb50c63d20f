"""Fit an image onto the canvas, and map boxes back with the very same numbers."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from yoloship.artefact.manifest import Manifest
from yoloship.runtime.images import Pixels

PIXEL_SCALE = np.float32(1 / 255)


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


def letterbox(pixels: Pixels, manifest: Manifest, out: NDArray[np.float32]) -> Placement:
    """Write a BGR image into `out`, (3, height, width) RGB in 0 to 1, resizing bilinearly."""
    at = place(pixels.shape[1], pixels.shape[0], manifest)
    resized = _resized(pixels, at)
    bottom, right = at.top + at.height, at.left + at.width
    pad = np.float32(manifest.pad_value) * PIXEL_SCALE
    out[:, : at.top] = out[:, bottom:] = out[:, :, : at.left] = out[:, :, right:] = pad
    for channel, plane in zip(out, reversed(cv2.split(resized)), strict=True):
        np.multiply(plane, PIXEL_SCALE, out=channel[at.top : bottom, at.left : right])
    return at


def _resized(pixels: Pixels, at: Placement) -> np.ndarray:
    size, factor = (at.width, at.height), at.source_width // at.width
    odd = factor % 2 and pixels.shape[:2] == (factor * at.height, factor * at.width)
    if not odd or at.source_width >= 1 << 15:  # OpenCV's exact nearest has 16-bit positions
        return cv2.resize(pixels, size, interpolation=cv2.INTER_LINEAR)
    if factor == 1:
        return pixels
    # By an odd factor, as from 1080p to 640, each sample falls on one pixel's centre.
    return cv2.resize(pixels[factor // 2 :: factor], size, interpolation=cv2.INTER_NEAREST_EXACT)


def letterbox_batch(
    images: list[Pixels], manifest: Manifest
) -> tuple[NDArray[np.float32], list[Placement]]:
    """The network input for some images, (N, 3, height, width), and where each one lies."""
    batch = np.empty((len(images), *manifest.input_shape), np.float32)
    return batch, [
        letterbox(image, manifest, out) for image, out in zip(images, batch, strict=True)
    ]
