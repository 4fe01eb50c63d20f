"""Recognise a dataset's format and open it."""

from pathlib import Path

from yoloship.data.dataset import Dataset
from yoloship.data.formats.voc import open_voc
from yoloship.errors import DataError
from yoloship.files import PathLike
from yoloship.runtime.images import find_images


def open_dataset(path: PathLike, images: PathLike | None = None, *, seed: int = 0) -> Dataset:
    source = open_voc(Path(path).absolute(), Path(images).absolute() if images else None)
    if not source:
        raise DataError(f"{path}: not a dataset.")
    return Dataset(Path(path), source, seed)


def image_paths(path: PathLike, images: PathLike | None = None) -> list[Path]:
    return [Path(path)] if Path(path).is_file() else list(find_images(Path(images or path)))


def looks_like_dataset(path: PathLike) -> bool:
    return Path(path).is_dir()
