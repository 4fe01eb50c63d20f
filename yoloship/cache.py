"""Results that are slow to make, stored under a hash of everything that they depend on."""

import hashlib
import logging
import sys
from collections.abc import Iterable
from contextlib import suppress

from platformdirs import user_cache_path

from yoloship.files import write_atomically

MAGIC = b"yoloship cache 1\n"  # the format's version; a SHA-256 of the content follows
MAX_FILES, MAX_BYTES = 64, 2 << 30  # of one kind; the oldest go first

log = logging.getLogger(__name__)


class CacheFile:
    """One file, named by its inputs. Losing it only costs time."""

    def __init__(self, kind: str, inputs: Iterable[object]) -> None:
        digest = hashlib.sha256()
        for part in inputs:  # each is hashed alone, so that no two lists run together alike
            digest.update(_sha256(part if isinstance(part, bytes) else ascii(part).encode()))
        self.key = digest.hexdigest()
        root = user_cache_path("yoloship", appauthor=False)
        self.path = root / kind / f"{self.key}.{sys.platform}"
        self._stored = b""

    def read(self) -> bytes:
        """Empty if the file is absent or damaged: damaged GPU code must never be loaded."""
        try:
            with self.path.open("rb", buffering=0) as file:
                header, content = file.read(len(_header(b""))), file.read()
        except OSError:
            return b""
        self._stored = content if header == _header(content) else b""
        return self._stored

    def write(self, content: bytes) -> None:
        if content == self._stored:
            return
        self._stored = content
        try:
            write_atomically(self.path, _header(content) + content)
        except OSError as error:
            log.warning("%s: %s, so it is made anew each time.", self.path, error.strerror)
            return
        with suppress(OSError):  # another process may be pruning too
            files = sorted(self.path.parent.glob("[!.]*"), key=lambda file: file.stat().st_mtime)
            total = 0
            for count, file in enumerate(reversed(files)):
                total += file.stat().st_size
                if count >= MAX_FILES or (count and total > MAX_BYTES):
                    file.unlink()


def _header(content: bytes) -> bytes:
    return MAGIC + _sha256(content)


def _sha256(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()
