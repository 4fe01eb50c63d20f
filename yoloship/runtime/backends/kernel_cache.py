"""Keep the kernels that TensorRT-RTX compiles on the GPU, which take seconds, between runs."""

import hashlib
import logging
import os
import sys
from contextlib import suppress
from pathlib import Path

from yoloship.files import write_atomically

MAGIC = b"yoloship kernels 1\n"  # the format's version; a SHA-256 of the kernels follows
MAX_FILES = 64

log = logging.getLogger(__name__)


class KernelCache:
    """One file, named by all that its content depends on. Losing it only costs time."""

    def __init__(self, *inputs: object) -> None:
        key = hashlib.sha256(repr((MAGIC, sys.platform, *inputs)).encode()).hexdigest()
        root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
        self.path = Path(root, "yoloship", "kernels", f"{key}.bin")
        self._stored = b""

    def read(self) -> bytes:
        """Empty if the file is absent or damaged: damaged GPU code must never be loaded."""
        try:
            content = self.path.read_bytes()
        except OSError:
            return b""
        kernels = content[len(_header(b"")) :]
        self._stored = kernels if content.startswith(_header(kernels)) else b""
        return self._stored

    def write(self, kernels: bytes) -> None:
        if kernels == self._stored:
            return
        self._stored = kernels
        try:
            write_atomically(self.path, _header(kernels) + kernels)
        except OSError as error:
            log.warning("%s: %s, so each start compiles its kernels.", self.path, error.strerror)
            return
        with suppress(OSError):  # another process may be pruning too
            files = sorted(self.path.parent.glob("*.bin"), key=lambda file: file.stat().st_mtime)
            for oldest in files[:-MAX_FILES]:
                oldest.unlink()


def _header(kernels: bytes) -> bytes:
    return MAGIC + hashlib.sha256(kernels).digest()
