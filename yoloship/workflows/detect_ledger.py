"""The hidden list, in `detect`'s folder, of the files that it wrote and the inputs behind them."""

import json
import threading
from pathlib import Path

from yoloship.files import write_atomically

LEDGER_NAME = ".yoloship-outputs"
LEDGER_HEADER = '{"format_version": 1}'


class Ledger:
    """A line that cannot be read, as after a power cut, only means that its file is kept."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._path = folder, folder / LEDGER_NAME
        self._lock = threading.Lock()
        self.stamps: dict[str, tuple[int, ...]] = {}  # each file's size and time, as written
        self.inputs: dict[str, str] = {}  # by the name that they are saved as; paths from here
        if self._path.is_file():
            with self._path.open(encoding="ascii", errors="replace") as lines:
                for line in lines if lines.readline().strip() == LEDGER_HEADER else ():
                    self._read(line)

    def is_as_written(self, name: str) -> bool:
        return (self._folder / name).is_file() and self.stamps.get(name) == self._stamp(name)

    def rewrite(self) -> None:
        """Store it without superseded lines, and free the memory."""
        inputs = [{"saved_as": stem, "input": path} for stem, path in self.inputs.items()]
        files = [[name, *stamp] for name, stamp in self.stamps.items()]
        lines = [LEDGER_HEADER, *map(json.dumps, [*inputs, *files]), ""]
        write_atomically(self._path, "\n".join(lines).encode())
        self.stamps, self.inputs = {}, {}

    def add(self, name: str) -> None:
        with self._lock, self._path.open("ab") as lines:
            lines.write(f"{json.dumps([name, *self._stamp(name)])}\n".encode())

    def _read(self, line: str) -> None:
        try:
            if isinstance(entry := json.loads(line), dict):
                self.inputs[str(entry["saved_as"])] = str(entry["input"])
            else:
                self.stamps[str(entry[0])] = tuple(entry[1:])
        except (ValueError, TypeError, LookupError):
            return

    def _stamp(self, name: str) -> tuple[int, ...]:
        status = (self._folder / name).stat()
        return status.st_size, status.st_mtime_ns
