"""Save results behind the detector's back, and finish every file however the run ends."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from yoloship.errors import YoloshipError
from yoloship.media.sources import File, Source
from yoloship.media.stream import Result
from yoloship.threads import Backlog
from yoloship.workflows.detect_folder import OutputFolder, name_sources
from yoloship.workflows.detect_lists import Write
from yoloship.workflows.detect_writers import FORMATS


class Saver:
    """All writing is on other threads, which Ctrl-C never interrupts half-way."""

    def __init__(self, out: Path, formats: Sequence[str], sources: Sequence[Source]) -> None:
        if unknown := [name for name in formats if name not in FORMATS]:
            raise YoloshipError(f"Cannot save '{unknown[0]}': use {', '.join(FORMATS)}.")
        self._formats = [FORMATS[name] for name in dict.fromkeys(formats)]
        self._folder = OutputFolder(out)
        self.sources = self._folder.without_own_files(sources)
        self._names = name_sources(self.sources)
        self._stack = ExitStack()
        self._writers: list[Write] = []
        self._failed = False

    def start(self, classes: Sequence[str], backlog: int) -> None:
        """Check that nothing would be lost. Up to `backlog` results may wait to be written."""
        folder, sources = self._folder, list(self._names.values())
        with ExitStack() as stack:
            stack.enter_context(folder.held())
            targets = (
                target
                for names in sources
                for each in self._formats
                for target in each.targets(folder, names)
            )
            folder.check(dict.fromkeys(targets), sources)
            for each in self._formats:
                if each.would_mislabel and each.would_mislabel(folder, classes, sources):
                    raise YoloshipError(
                        f"{folder.path} holds other inputs' labels, whose classes are not this "
                        "model's. Give --out another folder."
                    )
            folder.claim(sources)
            self._stack = stack.pop_all()
        self._backlog = Backlog(1, backlog)

    def add(self, result: Result) -> None:
        self._backlog.add(self._write, result)

    def finish(self) -> None:
        """Say that the run was not cut short, so that its results replace earlier ones."""
        self._backlog.add(self._mark_files_finished)

    def close(self) -> None:
        if sys.is_finalizing():  # a script left its loop and ended; the threads have finished
            self._stack.close()
            return
        try:
            self._backlog.add(self._stack.close)
        finally:
            self._backlog.close()

    def _mark_files_finished(self) -> None:
        self._folder.files_finished = True

    def _write(self, result: Result) -> None:
        if self._failed or (found := result.found) is None:
            return
        names = self._names[result.source]
        if not isinstance(names.source, File):  # live sources come last
            self._mark_files_finished()
        try:
            # Opened late, so that a run that reads nothing leaves an earlier run's files alone.
            self._writers = self._writers or [
                self._stack.enter_context(each.open(self._folder, found.names))
                for each in self._formats
            ]
            for write in self._writers:
                write(result, found, names)
        except Exception:
            self._failed = True
            with self._stack:  # discards the files that cannot be used unfinished
                raise
