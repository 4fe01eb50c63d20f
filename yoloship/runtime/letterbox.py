"""Fit an image onto the canvas, and map boxes back with the very same numbers."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np
from numpy.typing import NDArray

from yoloship.artefact.manifest import Manifest
from yoloship.runtime.formulas import ZERO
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
        origin, scale, source = self._terms
        return np.minimum(np.maximum((xyxy - origin) * scale, ZERO), source)

    @cached_property
    def _terms(self) -> tuple[NDArray[np.float32], ...]:
        origin, placed, source = np.array(
            [
                (self.left, self.top) * 2,
                (self.width, self.height) * 2,
                (self.source_width, self.source_height) * 2,
            ],
            np.float32,
        )
        return origin, source / placed, source


def place(width: int, height: int, manifest: Manifest) -> Placement:
    """Apply the manifest's resize rule to an image size."""
    canvas = manifest.canvas
    if manifest.resize == "stretch":
        return Placement(width, height, 0, 0, canvas.width, canvas.height)
    scale = min(canvas.width / width, canvas.height / height)
    new_width, new_height = max(1, round(width * scale)), max(1, round(height * scale))
    left, top = (canvas.width - new_width) // 2, (canvas.height - new_height) // 2
    return Placement(width, height, left, top, new_width, new_height)


class Letterbox:
    """Canvases that are used again and again, so that a backend can read them where they lie."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._canvases: Canvases = np.empty((0, *manifest.input_shape[1:], 3), np.uint8)
        self._placed: dict[int, Placement] = {}

    def __call__(
        self, images: Sequence[Pixels], least: int = 0
    ) -> tuple[Canvases, list[Placement]]:
        """Resize images bilinearly onto at least `least` canvases, and say where each one lies."""
        if len(self._canvases) != (count := max(len(images), least)):
            self._canvases = np.zeros((count, *self._canvases.shape[1:]), np.uint8)
            self._placed = {}
        placements = []
        for index, pixels in enumerate(images):
            canvas, at = self._canvases[index], self._placed.get(index)
            if at is None or (at.source_height, at.source_width) != pixels.shape[:2]:
                at = self._placed[index] = place(pixels.shape[1], pixels.shape[0], self._manifest)
                canvas[:] = self._manifest.pad_value  # it then lasts while the size does
            _resize(pixels, canvas[at.top : at.top + at.height, at.left : at.left + at.width])
            placements.append(at)
        return self._canvases, placements


def letterbox(images: Sequence[Pixels], manifest: Manifest) -> tuple[Canvases, list[Placement]]:
    return Letterbox(manifest)(images)


def as_floats(canvases: Canvases) -> NDArray[np.float32]:
    """What a model's file takes: (N, 3, height, width), RGB in 0 to 1."""
    batch = np.empty((len(canvases), 3, *canvases.shape[1:3]), np.float32)
    for planes, canvas in zip(batch, canvases, strict=True):
        for plane, channel in zip(planes, reversed(cv2.split(canvas)), strict=True):
            np.multiply(channel, PIXEL_SCALE, out=plane)
    return batch


def _resize(pixels: Pixels, out: Pixels) -> None:
    height, width = out.shape[:2]
    factor = pixels.shape[1] // width
    odd = factor % 2 and pixels.shape[:2] == (factor * height, factor * width)
    if not odd or pixels.shape[1] >= 1 << 15:  # OpenCV's exact nearest has 16-bit positions
        cv2.resize(pixels, (width, height), out, interpolation=cv2.INTER_LINEAR)
    elif factor == 1:
        out[:] = pixels
    else:  # by an odd factor, as from 1080p to 640, each sample falls on one pixel's centre
        rows = pixels[factor // 2 :: factor]
        cv2.resize(rows, (width, height), out, interpolation=cv2.INTER_NEAREST_EXACT)
