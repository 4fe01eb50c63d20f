"""Pictures as people save them."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image

from tests.runtime.toy import picture, run_python
from yoloship.errors import ImageError
from yoloship.runtime.images import find_images, image_size, load_image

BGR = picture(0, 24, 16)
RGB = Image.fromarray(BGR[..., ::-1])
GREY = BGR[..., :1].repeat(3, 2)
FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "PPM", "AVIF")
# How a camera stores the upright picture under each orientation, from the EXIF standard.
STORED = {
    1: lambda upright: upright,
    2: lambda upright: upright[:, ::-1],
    3: lambda upright: upright[::-1, ::-1],
    4: lambda upright: upright[::-1],
    5: lambda upright: upright.swapaxes(0, 1),
    6: lambda upright: upright[:, ::-1].swapaxes(0, 1),
    7: lambda upright: upright[::-1, ::-1].swapaxes(0, 1),
    8: lambda upright: upright[::-1].swapaxes(0, 1),
}


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def exif_of(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation], exif[ExifTags.Base.Make] = orientation, "maker"
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = "2020:01:01 00:00:00"
    return exif.tobytes()


def png_declaring(width, height):
    content = bytearray(encoded(RGB))
    content[16:24] = struct.pack(">II", width, height)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    return bytes(content)


def test_every_form_of_one_picture_gives_the_same_bgr_pixels(tmp_path):
    (path := tmp_path / "a.png").write_bytes(content := encoded(RGB))
    opaque = np.dstack([BGR, np.full(BGR.shape[:2], 255, np.uint8)])
    strided = np.asfortranarray(BGR[::-1])[::-1]

    for form in (path, str(path), content, bytearray(content), memoryview(content), RGB, opaque):
        assert np.array_equal(load_image(form), BGR), type(form)
    assert np.array_equal(load_image(strided), BGR)
    assert load_image(strided).flags.c_contiguous


@pytest.mark.parametrize("shape", [(16, 24), (16, 24, 1)], ids=str)
def test_a_grey_array_becomes_three_equal_channels(shape):
    assert np.array_equal(load_image(BGR[..., 0].reshape(shape)), GREY)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("mode", "kind"),
    [
        *[(mode, "PNG") for mode in ("RGBA", "L", "LA")],
        *[("RGB", kind) for kind in ("BMP", "TIFF", "PPM")],
        ("CMYK", "TIFF"),
    ],
)
def test_lossless_files_of_each_mode_give_the_clean_pixels(mode, kind):
    expected = GREY if mode.startswith("L") else BGR

    found = load_image(encoded(Image.fromarray(expected[..., ::-1]).convert(mode), kind))

    assert np.array_equal(found, expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("kind", "options"),
    [("PNG", {}), ("PNG", {"transparency": b"\xff" * 16}), ("GIF", {}), ("BMP", {})],
    ids=["png", "png_with_opaque_alpha", "gif", "bmp"],
)
def test_a_palette_gives_its_colours(kind, options):
    indexed = RGB.quantize(16)
    colours = np.array(indexed.getpalette(), np.uint8).reshape(-1, 3)

    found = load_image(encoded(indexed, kind, **options))

    assert np.array_equal(found, colours[np.asarray(indexed)][..., ::-1])


def test_a_cmyk_jpeg_is_not_inverted():
    found = load_image(encoded(RGB.convert("CMYK"), "JPEG", quality=100))

    assert np.abs(found.astype(int) - BGR).max() <= 3


@pytest.mark.parametrize(
    ("kind", "dtype"), [("PNG", "<u2"), ("TIFF", "<u2"), ("TIFF", ">u2"), ("PPM", "<u2")]
)
def test_16_bit_grey_is_scaled_and_not_clipped(kind, dtype):
    deep = Image.fromarray((GREY[..., 0].astype(int) * 257).astype(dtype))

    assert np.array_equal(load_image(encoded(deep, kind)), GREY)


def test_16_bit_colour_is_scaled():
    import cv2

    assert np.array_equal(load_image(cv2.imencode(".png", BGR * np.uint16(257))[1].tobytes()), BGR)


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_each_exif_orientation_comes_out_upright(tmp_path, kind, orientation):
    stored = Image.fromarray(STORED[orientation](BGR)[..., ::-1].copy())
    options = {"JPEG": {"quality": 100, "subsampling": 0}, "WEBP": {"lossless": True}}.get(kind, {})
    content = encoded(stored, kind, exif=exif_of(orientation), **options)
    (path := tmp_path / "photo").write_bytes(content)

    with Image.open(path) as opened:
        for form in (path, content, opened, opened):  # twice: the caller's image stays as it was
            assert np.abs(load_image(form).astype(int) - BGR).max() <= (4 if kind == "JPEG" else 0)
    assert image_size(path) == (24, 16)


def test_real_photographs_of_each_orientation_agree(shared):
    upright, *others = sorted((shared / "data/exif_orientation").glob("*.jpg"))
    expected = load_image(upright)[::8, ::8].astype(int)

    errors = [np.abs(load_image(path)[::8, ::8] - expected).mean() for path in others]

    assert len(errors) == 7
    assert max(errors) < 5 < np.abs(expected[:, ::-1] - expected).mean() / 4


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_damage_to_any_byte_of_the_exif_block_never_costs_the_picture(kind):
    exif = exif_of(6)
    for position in range(6, len(exif)):
        for value in (0, 5, 255):
            damaged = exif[:position] + bytes([value]) + exif[position + 1 :]
            assert load_image(encoded(RGB, kind, exif=damaged)).size == BGR.size


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", FORMATS)
def test_a_truncated_file_is_refused_by_name(tmp_path, kind):
    content = encoded(Image.fromarray(picture(0, 200, 200)), kind)
    for length in (0, 10, len(content) // 2, len(content) * 9 // 10):
        (tmp_path / "cut.jpg").write_bytes(content[:length])
        with pytest.raises(ImageError, match=r"cut\.jpg: "):
            load_image(tmp_path / "cut.jpg")


def test_a_tiff_whose_strip_offset_is_text_is_refused():
    content = encoded(RGB, "TIFF").replace(struct.pack("<HH", 273, 4), struct.pack("<HH", 273, 2))

    with pytest.raises(ImageError, match="Image bytes: "):
        load_image(content)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [12_500, 100_000, 2**31 - 1])
def test_a_tiny_file_that_declares_a_huge_picture_is_refused_undecoded(tmp_path, side):
    (path := tmp_path / "bomb.png").write_bytes(png_declaring(side, side))

    for read in (load_image, image_size):
        with pytest.raises(ImageError, match=r"bomb\.png: over the limit of 150,000,000 pixels"):
            read(path)


def test_a_tiny_file_that_declares_a_picture_just_within_the_limit_takes_little_memory(tmp_path):
    (path := tmp_path / "bomb.png").write_bytes(png_declaring(12_000, 12_000))
    code = """
from yoloship.runtime.images import load_image, ImageError
try:
    load_image(sys.argv[1])
except ImageError:
    print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
"""
    result = run_python(code, path)

    assert int(result.stdout) < 200_000  # kB; the picture would take 576,000
    assert result.stderr == ""


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_the_limit_holds_for_a_pil_image_that_is_not_yet_decoded():
    with pytest.raises(ImageError, match="over the limit"):
        load_image(Image.open(io.BytesIO(png_declaring(12_500, 12_500))))


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        pytest.param(BGR / 255, "must be uint8", id="float"),
        pytest.param(BGR.transpose(2, 0, 1), r"\(height, width, 3\)", id="channels_first"),
        pytest.param(BGR[None], "pass a list", id="batch"),
        pytest.param(BGR[:0], r"not \(0, 24, 3\)", id="empty_array"),
        pytest.param(Image.new("RGB", (0, 5)), "no pixels", id="empty_pil"),
        pytest.param(encoded(Image.new("F", (2, 2)), "TIFF"), "32-bit", id="float_tiff"),
        pytest.param(encoded(RGB, "EPS"), "not an image in one of", id="postscript"),
        pytest.param(None, "Cannot read a NoneType", id="failed_imread"),
        pytest.param("absent.jpg", r"absent\.jpg: No such file", id="absent"),
        pytest.param(".", "Is a directory", id="folder"),
    ],
)
def test_input_whose_meaning_would_be_a_guess_is_refused(source, cause):
    with pytest.raises(ImageError, match=cause):
        load_image(source)


def test_a_folder_is_searched_in_order_whatever_the_case_or_alphabet(tmp_path):
    wanted = ["b.JPG", "写真 é.png", "sub/a.webp"]
    for name in [*wanted, "._b.JPG", ".cache/c.jpg", "notes.txt", "png"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(encoded(RGB))

    found = list(find_images(tmp_path))

    assert found == [tmp_path / name for name in wanted]
    assert np.array_equal(load_image(found[1]), BGR)


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("subsampling", ["4:4:4", "4:2:2", "4:2:0"])
@pytest.mark.parametrize("tail", [b"", b"a motion photo's video"], ids=["clean", "trailing"])
def test_a_jpeg_gives_pillows_pixels_whichever_decoder_reads_it(progressive, subsampling, tail):
    pixels = np.random.default_rng(0).integers(256, size=(37, 53, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(
        file := io.BytesIO(), "JPEG", progressive=progressive, subsampling=subsampling
    )
    whole = file.getvalue()
    padded = whole.replace(b"\xff\xda", b"\0\0\xff\xda", 1)  # libjpeg warns, and reads on

    for content in (whole + tail, padded):
        assert np.array_equal(load_image(content), np.asarray(Image.open(file))[..., ::-1])
    with pytest.raises(ImageError, match="truncated"):
        load_image(whole[:-200])
