"""Turn what a user names into files and live sources, and read image files in batches."""

import os
from collections import Counter
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from yoloship.errors import ImageError
from yoloship.files import PathLike
from yoloship.media.addresses import Live, parse_live, without_secrets
from yoloship.media.frames import Frame
from yoloship.runtime.images import IMAGE_SUFFIXES, find_images, load_image
from yoloship.threads import helper_threads, in_order

VIDEO_SUFFIXES = frozenset(
    {".3gp", ".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts"}
    | {".ogv", ".ts", ".webm", ".wmv", ".264", ".265", ".h264", ".h265", ".hevc", ".mjpeg"}
)
_SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES

Named = PathLike | int  # a file, a folder, a URL or a camera
Sources = Named | Iterable[Named]


@dataclass(frozen=True, slots=True)
class File:
    path: Path
    folder: Path  # the one that the user named, else the file's own

    def __str__(self) -> str:
        return str(self.path)

    @property
    def is_video(self) -> bool:
        return self.path.suffix.lower() in VIDEO_SUFFIXES


Source = File | Live


def find_sources(sources: Sources) -> list[Source]:
    """Expand folders, and check that each file exists. No two results print alike."""
    found: dict[str, Source] = {}
    names: Counter[str] = Counter()
    for named in [sources] if isinstance(sources, str | int | os.PathLike) else sources:
        if not isinstance(named, str | int | os.PathLike):
            raise ImageError(
                f"A source is a path, a URL or a camera's number, not a {type(named).__name__}. "
                "Give pictures that are in memory to the Detector itself."
            )
        text = str(named) if isinstance(named, int) else os.fspath(named)
        on_disk = os.path.isfile(text) or os.path.isdir(text)  # noqa: PTH112, PTH113 - never raise
        if on_disk and not isinstance(named, int):
            for file in _files(Path(text)):
                found.setdefault(str(file), file)
        elif (live := parse_live(text)) is None:
            raise ImageError(f"{without_secrets(text)}: no such file or folder.")
        elif live.address not in found:
            names[live.name] += 1
            copy = f"#{names[live.name]}" if names[live.name] > 1 else ""
            found[live.address] = replace(live, name=live.name + copy)
    return list(found.values())


def read_batches(
    paths: Iterable[Path], size: int, threads: int | None = None
) -> Generator[list[Frame], None, None]:
    """Yield images in order. At most three batches, and one image a decoder, are in memory."""
    decoders = helper_threads(threads)
    with closing(in_order(_read, paths, decoders, size + decoders)) as frames:
        while batch := list(islice(frames, size)):
            yield batch


def _read(path: Path) -> Frame:
    try:
        return Frame(str(path), load_image(path))
    except ImageError as error:
        # A fresh error, since the traceback of this one holds the half-decoded image.
        return Frame(str(path), error=ImageError(str(error)))


def _files(named: Path) -> list[File]:
    if not named.is_dir():
        return [File(named, named.parent)]
    if files := [File(path, named) for path in find_images(named, _SUFFIXES)]:
        return files
    raise ImageError(f"{named}: holds no images or videos ({' '.join(sorted(_SUFFIXES))}).")
