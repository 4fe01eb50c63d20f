"""The folder that `detect` writes: distinct names, and no overwriting of what it did not write."""

import json
import os
import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count, takewhile
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from yoloship.errors import YoloshipError
from yoloship.files import staged, write_atomically
from yoloship.media.sources import File, Source
from yoloship.runtime.images import IMAGE_SUFFIXES

LEDGER_NAME = ".yoloship-outputs"
LEDGER_HEADER = '{"format_version": 1}'
_NOT_OURS = "was edited, recorded live or not written by detect"


class Names(NamedTuple):
    """What one source is called in the outputs."""

    source: Source
    plain: str  # its path below the folder that it came from
    stem: str  # `plain` without a suffix, and distinct from every other source's

    @property
    def is_still(self) -> bool:
        return isinstance(self.source, File) and not self.source.is_video

    @property
    def drawing(self) -> str:
        if not self.is_still:
            return f"{self.stem}.mp4"
        suffix = PurePosixPath(self.plain).suffix
        return self.stem + (suffix if suffix.lower() in IMAGE_SUFFIXES else ".jpg")


def name_sources(sources: Sequence[Source]) -> dict[str, Names]:
    """Names by `Result.source`. They differ in more than case, which file systems may ignore."""
    files = [source for source in sources if isinstance(source, File)]
    plain = {str(file): "/".join(file.path.parts[len(file.folder.parts) :]) for file in files}
    if len({name.casefold() for name in plain.values()}) < len(plain):
        # Keep as much of the folders' names as tells them apart.
        folders = {folder: folder.resolve().parts[1:] for folder in {file.folder for file in files}}
        levels = zip(*folders.values(), strict=False)
        common = len(list(takewhile(lambda level: len(set(level)) == 1, levels)))
        for file in files:
            plain[str(file)] = "/".join([*folders[file.folder][common:], plain[str(file)]])

    natural = {name: os.path.splitext(path)[0] for name, path in plain.items()}  # noqa: PTH122
    for name in map(str, sources):
        if name not in natural:
            plain[name] = natural[name] = re.sub(r"\W+", "-", name).strip("-")
    reserved, taken, names = {stem.casefold() for stem in natural.values()}, set(), {}
    # A video's labels get a folder, which must not be that of pictures taken from it.
    parents = {stem.rpartition("/")[0] for stem in reserved}
    for source in sources:
        name = str(source)
        for copy in count(1):
            own = Names(source, plain[name], natural[name] + (f"-{copy}" if copy > 1 else ""))
            key = own.stem.casefold()
            others = key in taken or (copy > 1 and key in reserved)
            if not others and (own.is_still or key not in parents):
                break
        taken.add(key)
        names[name] = own
    return names


class OutputFolder:
    """Lists each file that it writes, with its size and time, in a hidden ledger.

    So a second run replaces the first one's files, but never a photo, a label that someone has
    since corrected, or a live recording, which cannot be made again and so is not listed.
    """

    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_dir():
            raise YoloshipError(f"{path} is a file, but --out takes a folder.")
        self.path, self._resolved = path, path.resolve()
        self._ledger = path / LEDGER_NAME
        self._earlier = self._read_ledger()
        self._repeatable = False
        self._lock = threading.Lock()

    def without_own_files(self, sources: Sequence[Source]) -> list[Source]:
        """Drop the drawings of earlier runs that were found by searching a folder above them."""
        if not self._earlier:
            return list(sources)
        folders = {source.folder for source in sources if isinstance(source, File)}
        above = {folder for folder in folders if folder.resolve() in self._resolved.parents}
        return [
            source
            for source in sources
            if not (isinstance(source, File) and source.folder in above)
            or self._name_of(source.path) not in self._earlier
        ]

    def claim(self, names: Iterable[str], sources: Sequence[Source]) -> None:
        """Refuse, before any work, unless each of these files may be written."""
        inputs = {_identity(source.path) for source in sources if isinstance(source, File)}
        for name in names:
            if (identity := _identity(target := self.path / name)) is None:
                continue
            if identity in inputs or self._earlier.get(name) != _stamp(target):
                why = "is an input" if identity in inputs else _NOT_OURS
                raise YoloshipError(
                    f"{target} would be overwritten, and {why}. Give --out another folder."
                )
        self._repeatable = all(isinstance(source, File) for source in sources)
        entries = [json.dumps([name, *stamp]) for name, stamp in self._earlier.items()]
        write_atomically(self._ledger, "\n".join([LEDGER_HEADER, *entries, ""]).encode())
        self._earlier.clear()

    @contextmanager
    def staged(self, name: str) -> Iterator[Path]:
        with staged(self.path / name) as temporary:
            yield temporary
        self.record(name)

    def record(self, name: str) -> None:
        if not self._repeatable:
            return
        with self._lock, self._ledger.open("a", encoding="ascii") as ledger:
            print(json.dumps([name, *_stamp(self.path / name)]), file=ledger)

    def _name_of(self, path: Path) -> str | None:
        resolved = path.resolve()
        inside = resolved.is_relative_to(self._resolved)
        return resolved.relative_to(self._resolved).as_posix() if inside else None

    def _read_ledger(self) -> dict[str, tuple[int, ...]]:
        """A line that cannot be read, as after a power cut, only means that its file is kept."""
        stamps: dict[str, tuple[int, ...]] = {}
        if self._ledger.is_file():
            with self._ledger.open(encoding="ascii", errors="replace") as ledger:
                for line in ledger if ledger.readline().strip() == LEDGER_HEADER else ():
                    try:
                        name, *stamp = json.loads(line)
                        stamps[name] = tuple(stamp)
                    except (ValueError, TypeError):
                        continue
        return stamps


def _stamp(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino
