"""The one image decoder: every entry point gets upright, 8-bit BGR pixels from here."""

import io
import os
import warnings
from collections.abc import Iterator, Set
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from yoloship.errors import ImageError
from yoloship.files import PathLike
from yoloship.runtime.deep_images import is_deep, to_shallow
from yoloship.runtime.depth import Depth

MAX_PIXELS = 150_000_000
IMAGE_SUFFIXES = frozenset({".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"})
# Read as well, but neither written nor looked for in datasets.
RARER_SUFFIXES = frozenset({".avif", ".gif", ".jfif", ".jpe", ".pbm", ".pgm", ".pnm", ".ppm"})
# Named, because some other Pillow plugins hand the file to an external program.
_FORMATS: tuple[str, ...] = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "PPM")
_FORMATS += ("AVIF",) if find_spec("PIL._avif") else ()  # Pillow's wheels have it from 11.3
_SIDEWAYS_ORIENTATIONS = (5, 6, 7, 8)
# Pillow's `exif_transpose` also rewrites the EXIF block, and fails on any odd tag in it.
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

Pixels = NDArray[np.uint8]  # (height, width, 3), BGR
CpuImage = PathLike | bytes | Image.Image | NDArray[np.uint8]


class GpuImage(Protocol):
    """A uint8 BGR array of PyTorch, CuPy, PyCUDA or anything with DLPack or this interface."""

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]: ...


# Pillow warns below MAX_PIXELS, which is enforced here.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning, module="PIL")


_DLPACK_CUDA_DEVICES = (2, 13)  # device and managed memory


def is_on_gpu(image: object) -> bool:
    if hasattr(image, "__dlpack_device__"):
        return image.__dlpack_device__()[0] in _DLPACK_CUDA_DEVICES
    return hasattr(image, "__cuda_array_interface__")


def load_image(source: CpuImage, depth: Depth = None) -> Pixels:
    """Return the BGR pixels of a path, encoded bytes, a PIL image, or a BGR, BGRA or grey array.

    Transparent pixels are blended onto white, but an array's fourth channel is ignored. `depth`,
    from `parse_depth`, scales 16-bit files in place of what they declare.
    """
    if isinstance(source, np.ndarray):
        return _array_pixels(source)
    if isinstance(source, Image.Image):
        with _explained("PIL image"):
            return _upright_pixels(_within_limit(source), depth)
    if is_on_gpu(source):
        raise ImageError("The image is on a GPU, but this detector runs on the CPU.")
    if isinstance(source, bytearray | memoryview):
        source = bytes(source)
    if not isinstance(source, str | os.PathLike | bytes):
        raise ImageError(
            f"Cannot read a {type(source).__name__} as an image. Give a path, encoded bytes, "
            "a PIL image, or a uint8 BGR array on the host or the GPU."
        )
    with _opened(source) as image:
        if image.format in ("JPEG", "MPO") and image.mode == "RGB" and _orientation(image) == 1:
            with suppress(ValueError):  # any flaw in the file is for Pillow to judge
                return _jpeg_pixels(image)
        return _upright_pixels(image, depth)


def image_size(source: PathLike | bytes) -> tuple[int, int]:
    """Width and height of the upright image, from its header alone."""
    with _opened(source) as image:
        width, height = image.size
        # Pillow's TIFF reader reports the upright size already.
        sideways = _orientation(image) in _SIDEWAYS_ORIENTATIONS and image.format != "TIFF"
    return (height, width) if sideways else (width, height)


def find_images(folder: Path, suffixes: Set[str] = IMAGE_SUFFIXES) -> Iterator[Path]:
    """Yield the images below a folder in name order, passing over hidden files and folders."""
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(files):
            if not name.startswith(".") and name[name.rfind(".") :].lower() in suffixes:
                yield Path(parent, name)


def check_image_shape(shape: tuple[int, ...], dtype: np.dtype) -> None:
    """Refuse arrays, on the host or the GPU, whose meaning would be a guess."""
    if dtype != np.uint8:
        raise ImageError(f"An image array must be uint8 (0 to 255), not {dtype}.")
    if not (len(shape) == 2 or (len(shape) == 3 and shape[2] in (1, 3, 4))) or 0 in shape:
        raise ImageError(
            f"An image array must be (height, width, 3) in BGR order, BGRA or grey, not {shape}. "
            "For a batch, pass a list."
        )


def _array_pixels(array: NDArray[np.uint8]) -> Pixels:
    check_image_shape(array.shape, array.dtype)
    array = np.atleast_3d(array)
    return np.ascontiguousarray(array.repeat(3, 2) if array.shape[2] == 1 else array[..., :3])


@contextmanager
def _opened(source: PathLike | bytes) -> Iterator[Image.Image]:
    file = io.BytesIO(source) if isinstance(source, bytes) else Path(source)
    name = "Image bytes" if isinstance(source, bytes) else source
    with _explained(name), Image.open(file, formats=_FORMATS) as image:
        yield _within_limit(image)


def _within_limit(image: Image.Image) -> Image.Image:
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if 0 in image.size:
        raise ValueError("it has no pixels")
    return image


def _orientation(image: Image.Image) -> int:
    """As in a photo viewer, an unreadable EXIF block means upright."""
    try:
        # The base method reads the block already found; PNG's own would decode the pixels.
        return int(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))
    except Exception:  # Pillow raises whatever the damage leads to
        return 1


@contextmanager
def _explained(name: object) -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError as error:
        raise ImageError(f"{name}: not an image in one of {', '.join(_FORMATS)}.") from error
    except Image.DecompressionBombError as error:
        raise ImageError(f"{name}: over the limit of {MAX_PIXELS:,} pixels.") from error
    except (OSError, ValueError) as error:
        raise ImageError(f"{name}: {getattr(error, 'strerror', None) or error}.") from error
    except Exception as error:  # Pillow raises whatever the damage leads to
        raise ImageError(f"{name}: cannot be decoded ({error!r}).") from error


def _jpeg_pixels(image: Any) -> Pixels:
    """Pillow's own pixels, with no copy, in one call that lets other threads run."""
    image.fp.seek(0)
    content = image.fp.read(4 * image.width * image.height + (1 << 20))  # a video may follow
    return np.asarray(simplejpeg.decode_jpeg(content, "BGR", strict=True), np.uint8)


def _upright_pixels(stored: Image.Image, depth: Depth) -> Pixels:
    image = to_shallow(stored, depth) if is_deep(stored) else stored
    image.load()
    if (turn := _TO_UPRIGHT.get(_orientation(stored))) is not None:
        image = image.transpose(turn)
    if image.mode in ("I", "F"):
        raise ValueError("32-bit pixels have no known range; convert the image to 8 or 16 bits")
    if image.has_transparency_data and not _has_unused_alpha(stored):
        image = _on_white(image)
    elif image.mode != "RGB":
        image = image.convert("RGB")
    pixels = np.frombuffer(image.tobytes("raw", "BGR"), np.uint8)
    return pixels.reshape(image.height, image.width, 3)


def _has_unused_alpha(image: Image.Image) -> bool:
    """Screenshots in BMP leave the fourth byte at zero, and viewers show them as opaque."""
    return image.format == "BMP" and image.mode == "RGBA" and not image.getbbox(alpha_only=True)


def _on_white(image: Image.Image) -> Image.Image:
    layer = image if image.mode == "RGBA" else image.convert("RGBA")
    blended = Image.new("RGB", image.size, "white")
    blended.paste(layer, mask=layer)
    return blended
