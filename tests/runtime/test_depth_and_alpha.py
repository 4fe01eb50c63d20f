"""16-bit files at their real depth, and transparent pixels as a viewer shows them."""

import json
import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image

from tests.runtime import toy
from tests.runtime.test_images import BGR, GREY, RGB, STORED, encoded, exif_of
from yoloship import Detector, YoloshipError
from yoloship.errors import ImageError
from yoloship.runtime.depth import parse_depth
from yoloship.runtime.images import load_image
from yoloship.workflows import detect, eval

RAMP = np.arange(256, dtype=np.uint16).reshape(16, 16)
XL = "data/darknet_yolo_fastest/yolo-fastest-1.1-xl.weights"


def by_opencv(samples, suffix=".png"):
    return cv2.imencode(suffix, samples.astype(np.uint16))[1].tobytes()


def with_chunk(png, kind, content):
    chunk = struct.pack(">I", len(content)) + kind + content
    return png[:33] + chunk + struct.pack(">I", zlib.crc32(kind + content)) + png[33:]


def grey(content, depth=None):
    return load_image(content, parse_depth(depth))[..., 0]


@pytest.fixture(scope="module")
def xl(shared):
    with Detector(shared / XL) as detector:
        yield detector


def test_a_real_12_bit_picture_gives_the_boxes_of_its_8_bit_twin(shared, xl):
    deep, plain = (xl(shared / f"cases/pixels/{name}.png") for name in ("12-bit-in-16", "8-bit"))

    assert len(plain) == 15
    assert deep.to_dict() == plain.to_dict()


def test_what_alpha_erased_is_neither_found_nor_drawn(shared, tmp_path):
    (result,) = detect(shared / XL, shared / "cases/pixels/erased-by-alpha.png", out=tmp_path)

    hidden = np.asarray(Image.open(result.source))[..., 3] == 0
    assert (len(result.found), hidden.mean() > 0.5) == (0, True)
    assert (load_image(tmp_path / "erased-by-alpha.png")[hidden] == 255).all()


@pytest.mark.parametrize("bits", [8, 10, 12, 16])
@pytest.mark.parametrize(
    ("suffix", "pixels"),
    [*[(s, BGR) for s in (".png", ".tif", ".ppm")], *[(s, GREY) for s in (".png", ".tif", ".pgm")]],
    ids=["png", "tif", "ppm", "grey_png", "grey_tif", "pgm"],
)
def test_a_file_that_declares_no_depth_is_read_at_the_one_that_it_fits(suffix, pixels, bits):
    samples = pixels.astype(int) * (2**bits - 1) // 255

    found = load_image(by_opencv(samples if pixels is BGR else samples[..., 0], suffix))

    assert np.array_equal(found, pixels)


@pytest.mark.parametrize("bits", [10, 12, 14, 16])
def test_a_declared_depth_is_used_even_if_the_values_fit_a_lower_one(bits):
    dim = RAMP // 4  # a quarter of the scale, so it fits two bits fewer
    samples = dim << bits - 8
    files = [with_chunk(by_opencv(samples), b"sBIT", bytes([bits]))]
    if bits < 16:
        white = 2**bits - 1
        files += [
            with_chunk(by_opencv(dim << 8), b"sBIT", bytes([bits])) if bits < 14 else files[0],
            with_chunk(by_opencv(np.dstack([samples] * 3)), b"sBIT", bytes([bits] * 3)),
            encoded(Image.fromarray(samples), "TIFF", tiffinfo={281: white}),
            b"P5 16 16 %d\n" % white + samples.astype(">u2").tobytes(),
            b"P6 16 16 %d\n" % white + samples.repeat(3).astype(">u2").tobytes(),
            b"P2 16 16 %d\n" % white + " ".join(map(str, samples.flat)).encode() + b"\n",
        ]

    for index, content in enumerate(files):
        assert np.array_equal(grey(content), dim), index


def test_a_tiff_of_packed_12_bit_samples_is_scaled_by_12_bits():
    dim = RAMP // 4
    packed = np.packbits(
        np.unpackbits((dim << 4).astype(">u2").view(np.uint8)).reshape(-1, 16)[:, 4:]
    )
    tags = {256: 16, 257: 16, 258: 12, 259: 1, 262: 1, 273: 110, 278: 16, 279: packed.size}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    header = b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4)

    assert np.array_equal(grey(header + packed.tobytes()), dim)


@pytest.mark.parametrize("orientation", STORED)
def test_deep_files_come_out_upright(orientation):
    stored = STORED[orientation](BGR).astype(np.uint16) << 4
    colour_png = with_chunk(by_opencv(stored), b"eXIf", exif_of(orientation)[6:])
    grey_tiff = encoded(Image.fromarray(stored[..., 0].copy()), "TIFF", exif=exif_of(orientation))
    height, width = stored.shape[:2]
    tags = {256: width, 257: height, 258: 16, 259: 1, 262: 2, 273: 134, 274: orientation, 277: 3}
    tags |= {278: height, 279: stored.nbytes}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    header = b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4)

    assert np.array_equal(load_image(colour_png), BGR)
    assert np.array_equal(load_image(grey_tiff), GREY)
    assert np.array_equal(load_image(header + stored[..., ::-1].astype("<u2").tobytes()), BGR)


@pytest.mark.parametrize("suffix", [".png", ".tif", ".ppm"])
def test_a_truncated_deep_colour_file_is_refused(suffix):
    with pytest.raises(ImageError, match="Image bytes: "):
        load_image(by_opencv(BGR.astype(int) << 4, suffix)[:-400])


@pytest.mark.parametrize(("black", "step"), [(3000, 1), (7000, 2), (29_000, 8)])
@pytest.mark.parametrize("faulty_pixels", [False, True])
def test_a_thermal_range_is_refused_until_it_is_given(tmp_path, black, step, faulty_pixels):
    scene = np.tile(RAMP, (8, 8))
    samples, white = black + step * scene, black + step * 256 - 1
    if faulty_pixels:
        samples[0, :2] = 0, 65_535
    (path := tmp_path / "thermal.png").write_bytes(by_opencv(samples))

    with pytest.raises(ImageError, match=rf"thermal\.png: .* between {black} and .* --depth"):
        load_image(path)
    for depth in f"{black}:{white}", (black, white), "stretch":
        assert np.array_equal(grey(path, depth)[1:], scene[1:])


def test_a_narrow_range_near_zero_is_refused_too():
    with pytest.raises(ImageError, match="between 20 and 35"):
        load_image(by_opencv(20 + RAMP // 16))


def test_blank_pictures_and_dull_ones_that_lose_nothing_are_read():
    assert (grey(by_opencv(RAMP * 0 + 30_000)) == 117).all()
    assert (grey(by_opencv(RAMP * 0), "stretch") == 0).all()
    assert np.array_equal(grey(by_opencv((100 + RAMP // 32) * 257)), 100 + RAMP // 32)


def test_the_option_overrides_the_file_and_leaves_8_bits_alone():
    declared = with_chunk(by_opencv(RAMP << 4), b"sBIT", b"\x0c")

    assert np.array_equal(grey(declared, 16), RAMP >> 4)
    assert np.array_equal(grey(declared, "11"), np.minimum(RAMP * 2, 255))
    assert np.array_equal(load_image(encoded(RGB), parse_depth("stretch")), BGR)


@pytest.mark.parametrize("depth", [0, 7, 17, 12.5, "9:3", "0:70000", "-5:5", "auto", True])
def test_a_depth_that_means_nothing_is_refused(depth):
    with pytest.raises(YoloshipError, match="depth takes bits"):
        parse_depth(depth)


def test_the_option_reaches_the_detector_and_the_commands(cli, tmp_path):
    model, pixels = toy.write_onnx(tmp_path), toy.picture()
    expected = Detector(model)(pixels)
    for name in "images", "labels":
        (tmp_path / "data" / name).mkdir(parents=True)
    (path := tmp_path / "data/images/a.png").write_bytes(by_opencv(pixels.astype(int) + 7000))
    near, far = expected.xyxy[0].reshape(2, 2) / (96, 64)
    row = [expected.class_id[0], *(near + far) / 2, *far - near]
    (tmp_path / "data/labels/a.txt").write_text(" ".join(map(str, row)))
    (tmp_path / "data/classes.txt").write_text("\n".join(toy.NAMES))

    printed = json.loads(cli("detect", model, path, "--depth", "7000:7255", "--json")[1])

    assert Detector(model, depth=(7000, 7255))(path).to_dict() == expected.to_dict()
    assert printed["detections"] == expected.to_dict()["detections"]
    assert cli("detect", model, path)[0] == 1
    deep = eval(model, tmp_path / "data", depth="7000:7255")
    toy.write_picture(path, pixels)
    assert deep.ap == eval(model, tmp_path / "data").ap > 0


def on_white(pixels, alpha):
    share = alpha[..., None] / 255
    return np.round(pixels * share + 255 * (1 - share))


ALPHA = np.resize(np.array([0, 64, 128, 255, 255], np.uint8), BGR.shape[:2])


@pytest.mark.parametrize(
    ("mode", "kind"), [("RGBA", "PNG"), ("LA", "PNG"), ("RGBA", "TIFF"), ("RGBA", "WEBP")]
)
def test_transparent_pixels_are_blended_onto_white(mode, kind):
    pixels = GREY if mode == "LA" else BGR
    image = Image.fromarray(np.dstack([pixels[..., ::-1], ALPHA])).convert(mode)

    for form in image, encoded(image, kind, lossless=True):
        assert np.array_equal(load_image(form), on_white(pixels, ALPHA))


@pytest.mark.parametrize("kind", ["PNG", "GIF"])
def test_a_transparent_palette_entry_is_white(kind):
    indexed = RGB.quantize(16)
    expected = on_white(load_image(indexed), 255 * (np.asarray(indexed) != 3))

    assert np.array_equal(load_image(encoded(indexed, kind, transparency=3)), expected)


def test_a_transparent_colour_is_white_at_any_depth():
    expected = np.where(RAMP == 9, 255, RAMP)
    deep_colour = by_opencv(np.dstack([RAMP << 4] * 3))

    for content in (
        encoded(Image.fromarray(RAMP.astype(np.uint8)), transparency=9),
        with_chunk(by_opencv(RAMP << 4), b"tRNS", struct.pack(">H", 9 << 4)),
        with_chunk(deep_colour, b"tRNS", struct.pack(">H", 9 << 4) * 3),
    ):
        assert np.array_equal(grey(content), expected)


@pytest.mark.parametrize("opaque", [4095, 65_535])
def test_the_alpha_of_a_deep_file_is_blended_and_does_not_set_its_depth(opaque):
    samples = np.dstack([BGR.astype(int) << 4, ALPHA.astype(int) * opaque // 255])
    samples[ALPHA == 0, :3] = 60_000

    assert np.array_equal(load_image(by_opencv(samples)), on_white(BGR, ALPHA))


def test_a_fourth_channel_that_is_not_opacity_is_ignored():
    unused = np.dstack([BGR, 0 * ALPHA])

    assert np.array_equal(load_image(np.dstack([BGR, ALPHA])), BGR)
    assert np.array_equal(load_image(cv2.imencode(".bmp", unused)[1].tobytes()), BGR)
