"""Turn what a user names into files and live sources, and read image files in batches."""

import logging
import os
from collections import Counter
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path

from yoloship.errors import ImageError
from yoloship.files import PathLike
from yoloship.media.addresses import Live, parse_live, without_secrets
from yoloship.media.frames import Frame
from yoloship.runtime.depth import Depth
from yoloship.runtime.images import IMAGE_SUFFIXES, RARER_SUFFIXES, image_size, load_image
from yoloship.text import printable
from yoloship.threads import helper_threads, in_order

VIDEO_SUFFIXES = frozenset(
    {".3gp", ".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts"}
    | {".ogv", ".ts", ".webm", ".wmv", ".264", ".265", ".h264", ".h265", ".hevc", ".mjpeg"}
    | {".mjpg"}
)
_SUFFIXES = IMAGE_SUFFIXES | RARER_SUFFIXES | VIDEO_SUFFIXES
# Cameras' raw files pass for TIFF, but their first picture is a thumbnail.
_RAW_SUFFIXES = frozenset({".3fr", ".arw", ".cr2", ".dng", ".erf", ".nef", ".nrw", ".pef", ".srw"})
KINDS_SHOWN = 8

log = logging.getLogger(__name__)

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
    paths: Iterable[Path], size: int, threads: int | None = None, depth: Depth = None
) -> Generator[list[Frame], None, None]:
    """Yield images in order. At most three batches, and one image a decoder, are in memory."""
    decoders = helper_threads(threads)
    read = partial(_read, depth=depth)
    with closing(in_order(read, paths, decoders, size + decoders)) as frames:
        while batch := list(islice(frames, size)):
            yield batch


def _read(path: Path, depth: Depth) -> Frame:
    try:
        return Frame(str(path), load_image(path, depth))
    except ImageError as error:
        # A fresh error, since the traceback of this one holds the half-decoded image.
        return Frame(str(path), error=ImageError(str(error)))


def _files(named: Path) -> list[File]:
    if not named.is_dir():
        return [File(named, named.parent)]
    paths, others = _search(named)
    kinds = [f"{count:,} {printable(kind)}" for kind, count in others.most_common(KINDS_SHOWN)]
    listed = ", ".join(kinds) + (" and others" if len(others) > KINDS_SHOWN else "")
    passed_over = f"passed over {others.total():,} ({listed})"
    if not paths:
        detail = f"; {passed_over}" if others else ""
        raise ImageError(f"{named}: holds no images or videos{detail}.")
    if others:
        log.warning("%s: found %s to read, and %s.", named, f"{len(paths):,}", passed_over)
    return [File(path, named) for path in paths]


def _search(folder: Path) -> tuple[list[Path], Counter[str]]:
    """The images and videos below it in name order, and how many there are of each other kind."""
    paths: list[Path] = []
    others: Counter[str] = Counter()
    walk = os.walk(folder, onerror=lambda _: others.update(["unreadable folder"]))
    for parent, folders, files in walk:
        others.update("hidden" for name in folders + files if name.startswith("."))
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        others.update("linked folder" for name in folders if Path(parent, name).is_symlink())
        for path in (Path(parent, name) for name in sorted(files) if not name.startswith(".")):
            suffix = path.suffix.lower()
            if suffix in _SUFFIXES or (suffix not in _RAW_SUFFIXES and _is_image(path)):
                paths.append(path)
            else:
                others[suffix or "without a suffix"] += 1
    return paths, others


def _is_image(path: Path) -> bool:
    """By its content, which is what `Detector` goes by."""
    try:
        return path.is_file() and bool(image_size(path))  # opening a pipe might never end
    except (ImageError, OSError):
        return False
