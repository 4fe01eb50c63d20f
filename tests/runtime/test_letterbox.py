import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import letterbox_batch, manifest_of
from yoloship.runtime.letterbox import place

CANVASES = st.sampled_from([(96, 96), (128, 48), (48, 128)])
RULES = st.sampled_from(["letterbox", "stretch"])


def slow_resize(pixels, width, height):
    """Bilinear, with pixel centres at halves and no antialiasing."""
    for axis, count in ((0, height), (1, width)):
        size = pixels.shape[axis]
        at = (np.arange(count) + 0.5) * size / count - 0.5
        pixels = np.apply_along_axis(
            lambda line, at=at: np.interp(at, np.arange(len(line)), line), axis, pixels
        )
    return pixels


@given(st.integers(1, 150), st.integers(1, 150), CANVASES, RULES)
def test_the_canvas_is_a_centred_rgb_resize_amid_padding(width, height, canvas, rule):
    manifest = manifest_of(*canvas, resize=rule, pad_value=99)
    pixels = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)

    (found,), (at,) = letterbox_batch([pixels], manifest)

    expected = np.full((canvas[1], canvas[0], 3), 99.0)
    resized = slow_resize(pixels[..., ::-1], at.width, at.height)
    expected[at.top : at.top + at.height, at.left : at.left + at.width] = resized
    np.testing.assert_allclose(found.transpose(1, 2, 0) * 255, expected, rtol=0, atol=1)
    assert at.width == canvas[0] or at.height == canvas[1]
    assert canvas[0] - at.width - 2 * at.left in (0, 1)
    assert canvas[1] - at.height - 2 * at.top in (0, 1)


@given(st.integers(40, 400), st.integers(40, 400), CANVASES, RULES)
def test_a_painted_rectangle_maps_back_to_its_place(width, height, canvas, rule):
    pixels = np.zeros((height, width, 3), np.uint8)
    left, top, right, bottom = box = width // 5, height // 3, width * 3 // 4, height * 7 // 8
    pixels[top:bottom, left:right] = 255

    (found,), (at,) = letterbox_batch([pixels], manifest_of(*canvas, resize=rule))

    rows, columns = np.nonzero(found[0] > 0.5)
    seen = np.array([[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]], np.float32)
    canvas_pixel = np.array([width / at.width, height / at.height] * 2)
    assert (np.abs(at.to_source(seen)[0] - box) <= canvas_pixel).all()


def test_the_inverse_uses_the_rounded_size_and_clips_to_the_image():
    at = place(1333, 751, manifest_of(640, 640))
    edges = np.array([[0, 139, 640, 500], [-9, 0, 700, 640]], np.float32)

    assert (at.left, at.top, at.width, at.height) == (0, 139, 640, 361)
    np.testing.assert_allclose(at.to_source(edges), [[0, 0, 1333, 751]] * 2, atol=1e-3)


@pytest.mark.parametrize("shape", [(1, 70_000), (70_000, 1), (1, 1)], ids=str)
def test_a_very_thin_image_keeps_at_least_one_line(shape):
    (found,), (at,) = letterbox_batch([np.full((*shape, 3), 255, np.uint8)], manifest_of())

    assert (found == 1).sum() == 3 * at.width * at.height > 0


@pytest.mark.parametrize("factor", [1, 2, 3, 7, 27])
@pytest.mark.parametrize("canvas", [(640, 16), (1280, 16), (96, 48)], ids=str)
def test_shrinking_by_a_whole_factor_gives_opencvs_bilinear_pixels_exactly(canvas, factor):
    shape = canvas[1] * factor, canvas[0] * factor, 3
    pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)

    (found,), _ = letterbox_batch([pixels], manifest_of(*canvas))

    expected = cv2.resize(pixels, canvas, interpolation=cv2.INTER_LINEAR)[..., ::-1]
    np.testing.assert_array_equal(np.rint(found.transpose(1, 2, 0) * 255), expected)
