"""The folder that `detect` writes: distinct names, and no overwriting of what it did not write."""

import json
import logging
import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import count, takewhile
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from yoloship.errors import YoloshipError
from yoloship.files import locked, remove_abandoned, staged
from yoloship.media.sources import File, Source
from yoloship.runtime.images import IMAGE_SUFFIXES
from yoloship.workflows.detect_ledger import Ledger

JSONL_NAME, COCO_NAME = "detections.jsonl", "coco.json"
CLASSES_NAME, LABELS = "classes.txt", "labels"
LOCK_NAME = ".yoloship-lock"
_NOT_OURS = "was edited, recorded live or not written by detect"

log = logging.getLogger(__name__)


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
    """Lists each file that it writes, with its size, time and input, in a hidden ledger.

    So a second run replaces the first one's files of the same input, but never another input's, a
    photo, a label that someone has since corrected, or a live recording, which cannot be made
    again and so is not listed.
    """

    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_dir():
            raise YoloshipError(f"{path} is a file, but --out takes a folder.")
        self.path, self._resolved = path, path.resolve()
        self.files_finished = False  # every source that is a file was read as far as was asked
        # Label files of earlier runs: those that this one will write again, and the others.
        self.own_labels: list[str] = []
        self.other_labels: list[str] = []
        self._ledger = Ledger(path)
        self._repeatable = False
        self._way_to = cache(self._find_way_to)

    def without_own_files(self, sources: Sequence[Source]) -> list[Source]:
        """Drop the drawings of earlier runs that were found by searching a folder above them."""
        if not self._ledger.stamps:
            return list(sources)
        folders = {source.folder for source in sources if isinstance(source, File)}
        above = {folder for folder in folders if folder.resolve() in self._resolved.parents}
        return [
            source
            for source in sources
            if not (isinstance(source, File) and source.folder in above)
            or self._name_of(source.path) not in self._ledger.stamps
        ]

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep other runs out."""
        refusal = f"Another detect is writing to {self.path}. Wait, or give --out another folder."
        with locked(self.path / LOCK_NAME, refusal):
            remove_abandoned(self.path)
            self._ledger = Ledger(self.path)  # another run may have ended since it was read
            yield

    def check(self, targets: Collection[str], sources: Sequence[Names]) -> None:
        """Refuse, before any work, unless each of these files may be written."""
        files = [names.source for names in sources if isinstance(names.source, File)]
        inputs = {_identity(file.path) for file in files}
        for name in targets:
            if (identity := _identity(target := self.path / name)) is None:
                continue
            if identity in inputs or not self._ledger.is_as_written(name):
                why = "is an input" if identity in inputs else _NOT_OURS
                raise YoloshipError(
                    f"{target} would be overwritten, and {why}. Give --out another folder."
                )
        self._forget_deleted_results()
        self._check_names_are_free(sources)
        for name in self._ledger.stamps:
            if name.startswith(f"{LABELS}/") and name.endswith(".txt"):
                (self.own_labels if name in targets else self.other_labels).append(name)

    def claim(self, sources: Sequence[Names]) -> None:
        """Note which input each name stands for."""
        self._repeatable = all(isinstance(names.source, File) for names in sources)
        for names in sources:
            if isinstance(names.source, File):
                self._ledger.inputs[names.stem] = self._input_of(names.source.path)
        self._ledger.rewrite()

    @contextmanager
    def staged(self, name: str) -> Iterator[Path]:
        with staged(self.path / name) as temporary:
            yield temporary
        self.record(name)

    def record(self, name: str) -> None:
        if self._repeatable:
            self._ledger.add(name)

    def report_kept(self, name: str) -> None:
        log.info("%s keeps its earlier results, since this run did not finish.", self.path / name)

    def _forget_deleted_results(self) -> None:
        ledger = self._ledger
        ledger.stamps = {n: stamp for n, stamp in ledger.stamps.items() if (self.path / n).exists()}
        if not ledger.inputs and ledger.is_as_written(JSONL_NAME):  # 0.1.0 listed no inputs
            with (self.path / JSONL_NAME).open("rb") as lines:
                sources = {row["saved_as"]: row["source"] for row in map(json.loads, lines)}
            ledger.inputs = {stem: self._input_of(Path(path)) for stem, path in sources.items()}
        if not ledger.stamps.keys() & {JSONL_NAME, COCO_NAME}:
            stems = {name.rpartition(".")[0] for name in ledger.stamps}
            labels = {s.removeprefix(f"{LABELS}/") for s in stems if s.startswith(f"{LABELS}/")}
            stems |= labels | {label.rpartition("/")[0] for label in labels}
            ledger.inputs = {stem: path for stem, path in ledger.inputs.items() if stem in stems}

    def _check_names_are_free(self, sources: Sequence[Names]) -> None:
        earlier = {stem.casefold(): path for stem, path in self._ledger.inputs.items()}
        # A video's labels get a folder, which pictures of another run may have too.
        in_folder = {stem.rpartition("/")[0]: path for stem, path in earlier.items()}
        videos = {stem: path for stem, path in earlier.items() if File(Path(path), Path()).is_video}
        for names in sources if earlier else ():
            stem, source = names.stem.casefold(), names.source
            own = self._input_of(source.path) if isinstance(source, File) else None
            beside = videos.get(stem.rpartition("/")[0]) if names.is_still else in_folder.get(stem)
            if (other := earlier.get(stem, beside or own)) != own:
                raise YoloshipError(
                    f"{source} would be saved as '{names.stem}', but {self.path} holds the results "
                    f"of {os.path.normpath(self._resolved / str(other))} under that name. "
                    "Give --out another folder."
                )

    def _input_of(self, path: Path) -> str:
        return f"{self._way_to(path.parent)}/{path.name}"

    def _find_way_to(self, folder: Path) -> str:
        """Relative, so that a project may move with its inputs and results."""
        try:
            return Path(os.path.relpath(folder.resolve(), self._resolved)).as_posix()
        except ValueError:  # it is on another of Windows' drives
            return folder.resolve().as_posix()

    def _name_of(self, path: Path) -> str | None:
        resolved = path.resolve()
        inside = resolved.is_relative_to(self._resolved)
        return resolved.relative_to(self._resolved).as_posix() if inside else None


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino
