"""Make one training picture: mosaic, a random warp, mixup, colour and flips."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from yoloship.artefact.manifest import Canvas
from yoloship.runtime.images import Pixels
from yoloship.train.recipe import Recipe

MIN_SIDE = 2.0  # pixels; a box that the warp leaves thinner is dropped, unless it is whole
MAX_ASPECT = 20.0
MIXUP_BETA = 8.0


class Picture(NamedTuple):
    pixels: Pixels
    xyxy: NDArray[np.float64]  # (N, 4) pixels
    class_id: NDArray[np.int32]  # (N,)


class Augmenter:
    """`fetch(i)` gives source image i of `count`, already resized to fit the canvas."""

    def __init__(
        self, fetch: Callable[[int], Picture], count: int, canvas: Canvas, fill: int, recipe: Recipe
    ) -> None:
        self._fetch, self._count, self._canvas = fetch, count, canvas
        self._fill, self._recipe = fill, recipe

    def __call__(
        self, index: int, out: Canvas, zoom: float, mosaic: bool, random: Generator
    ) -> Picture:
        """A picture of size `out` that shows source `index`, at about `zoom` times its size."""
        recipe = self._recipe
        if mosaic and random.random() < recipe.mosaic:
            picture = self._warp(self._mosaic(index, random), out, zoom, 1.0, random)
            if random.random() < recipe.mixup:
                other = self._mosaic(int(random.integers(self._count)), random)
                other = self._warp(other, out, zoom, 1.0, random)
                picture = blend(picture, other, random.beta(MIXUP_BETA, MIXUP_BETA))
        else:
            strength = 1.0 if mosaic else recipe.closing_strength
            picture = self._warp(self._fetch(index), out, zoom, strength, random)
        gains = 1 + random.uniform(-1, 1, 3) * (recipe.hue, recipe.saturation, recipe.brightness)
        picture = picture._replace(pixels=recolour(picture.pixels, gains))
        for axis, chance in enumerate((recipe.flip_horizontal, recipe.flip_vertical)):
            if random.random() < chance:
                picture = flip(picture, axis)
        return picture

    def _mosaic(self, index: int, random: Generator) -> Picture:
        """Four or nine images on a sheet of twice the canvas."""
        nine = random.random() < self._recipe.mosaic_nine
        indices = [index, *random.integers(self._count, size=8 if nine else 3).tolist()]
        tiles = [self._fetch(number) for number in indices]
        sizes = [tile.pixels.shape[1::-1] for tile in tiles]
        canvas = np.array([self._canvas.width, self._canvas.height])
        if nine:
            origin, offsets = random.uniform(0, canvas), _around_the_first(sizes)
        else:
            origin = random.uniform(canvas / 2, canvas * 3 / 2)
            offsets = np.array(sizes) * [(-1, -1), (0, -1), (-1, 0), (0, 0)]
        return paste(tiles, origin.astype(int) + offsets, 2 * canvas, self._fill)

    def _warp(
        self, picture: Picture, out: Canvas, zoom: float, strength: float, random: Generator
    ) -> Picture:
        recipe = self._recipe
        spread = (recipe.scale, recipe.rotate, recipe.shear, recipe.shear)
        scale, angle, shear_x, shear_y = random.uniform(-1, 1, 4) * spread * strength
        height, width = picture.pixels.shape[:2]
        centring, tilt, turn, shear, shift = (np.eye(3) for _ in range(5))
        centring[:2, 2] = -width / 2, -height / 2
        tilt[2, :2] = random.uniform(-1, 1, 2) * recipe.perspective * strength
        turn[:2] = cv2.getRotationMatrix2D((0, 0), angle, zoom * (1 + scale))
        shear[0, 1], shear[1, 0] = math.tan(math.radians(shear_x)), math.tan(math.radians(shear_y))
        moved = 0.5 + random.uniform(-1, 1, 2) * recipe.translate * strength
        shift[:2, 2] = moved * (out.width, out.height)
        matrix = shift @ shear @ turn @ tilt @ centring
        return warp(picture, matrix, out, self._fill, recipe.min_visible)


def _around_the_first(sizes: Sequence[tuple[int, ...]]) -> np.ndarray:
    """Top-left corners of nine tiles: one at the origin, and the others clockwise from above it."""
    w, h = np.array(sizes).T
    x = 0, 0, w[1], w[0], w[0], w[0] - w[5], w[0] - w[5] - w[6], -w[7], -w[8]
    y = 0, -h[1], -h[2], 0, h[3], h[0], h[0], h[0] - h[7], h[0] - h[7] - h[8]
    return np.stack([x, y], axis=1)


def paste(tiles: Sequence[Picture], corners: np.ndarray, size: np.ndarray, fill: int) -> Picture:
    """Lay tiles on a sheet of `size` (width, height). Boxes may overhang it; `warp` cuts them."""
    width, height = size.tolist()
    sheet = np.full((height, width, 3), fill, np.uint8)
    for tile, (x, y) in zip(tiles, corners.tolist(), strict=True):
        part = tile.pixels[max(0, -y) : max(0, height - y), max(0, -x) : max(0, width - x)]
        left, top = max(0, x), max(0, y)
        sheet[top : top + part.shape[0], left : left + part.shape[1]] = part
    boxes = [tile.xyxy + np.tile(corner, 2) for tile, corner in zip(tiles, corners, strict=True)]
    return Picture(sheet, np.concatenate(boxes), np.concatenate([tile.class_id for tile in tiles]))


def warp(
    picture: Picture, matrix: np.ndarray, out: Canvas, fill: int, min_visible: float
) -> Picture:
    """Apply a 3x3 map of continuous coordinates, and keep the boxes that still show enough."""
    # OpenCV puts pixel centres at whole numbers; boxes have them at halves.
    half = np.array([(1, 0, 0.5), (0, 1, 0.5), (0, 0, 1)])
    on_pixels, size = np.linalg.inv(half) @ matrix @ half, (out.width, out.height)
    if matrix[2, :2].any():
        pixels = cv2.warpPerspective(picture.pixels, on_pixels, size, borderValue=(fill,) * 3)
    else:
        pixels = cv2.warpAffine(picture.pixels, on_pixels[:2], size, borderValue=(fill,) * 3)

    whole = _hulls(picture.xyxy, matrix)
    on_source = picture.xyxy.clip(0, picture.pixels.shape[1::-1] * 2)
    xyxy = _hulls(on_source, matrix).clip(0, size * 2)
    sides = xyxy[:, 2:] - xyxy[:, :2]
    visible = sides.prod(1) / np.maximum((whole[:, 2:] - whole[:, :2]).prod(1), 1e-9)
    sliver = (sides.min(1) <= MIN_SIDE) | (sides.max(1) >= MAX_ASPECT * sides.min(1))
    # Objects that are tiny or thin by nature stay: only those that a cut made so are dropped.
    keep = (visible > min_visible) & (~sliver | (visible > 0.9))
    keep &= (on_source[:, 2:] > on_source[:, :2]).all(1)
    return Picture(np.asarray(pixels, np.uint8), xyxy[keep], picture.class_id[keep])


def _hulls(xyxy: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    points = xyxy[:, [(0, 1), (2, 1), (0, 3), (2, 3)]] @ matrix[:, :2].T + matrix[:, 2]
    points = points[..., :2] / points[..., 2:]
    return np.concatenate([points.min(1), points.max(1)], axis=1)


def blend(first: Picture, second: Picture, share: float) -> Picture:
    pixels = cv2.addWeighted(first.pixels, share, second.pixels, 1 - share, 0)
    return Picture(
        np.asarray(pixels, np.uint8),
        np.concatenate([first.xyxy, second.xyxy]),
        np.concatenate([first.class_id, second.class_id]),
    )


def recolour(pixels: Pixels, gains: np.ndarray) -> Pixels:
    """Multiply hue, saturation and value."""
    if (gains == 1).all():
        return pixels
    table = np.arange(256)[:, None] * gains
    table[:, 0] = table[:, 0].round() % 180
    table = table.round().clip(0, 255).astype(np.uint8)[None]
    hsv = cv2.LUT(cv2.cvtColor(pixels, cv2.COLOR_BGR2HSV), table)
    return np.asarray(cv2.cvtColor(hsv, cv2.COLOR_HSV2BGR), np.uint8)


def flip(picture: Picture, axis: int) -> Picture:
    """Mirror x (axis 0) or y (axis 1)."""
    xyxy = picture.xyxy.copy()
    xyxy[:, [axis, axis + 2]] = picture.pixels.shape[1 - axis] - xyxy[:, [axis + 2, axis]]
    return Picture(np.asarray(cv2.flip(picture.pixels, 1 - axis), np.uint8), xyxy, picture.class_id)
