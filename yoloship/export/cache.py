"""Results that are slow to make, stored under a hash of everything that they depend on."""

import hashlib
import logging
import os
from collections.abc import Iterable
from pathlib import Path

from yoloship.files import write_atomically

log = logging.getLogger(__name__)


def cache_key(inputs: Iterable[bytes | str]) -> str:
    digest = hashlib.sha256()
    for part in inputs:  # each is hashed alone, so that no two lists run together alike
        digest.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return digest.hexdigest()


def cache_path(name: str) -> Path:
    root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(root, "yoloship", name)


def read_cached(name: str) -> bytes | None:
    try:
        return cache_path(name).read_bytes()
    except OSError:
        return None


def write_cached(name: str, content: bytes) -> None:
    """A cache that cannot be written costs time later, and is no reason to fail now."""
    try:
        write_atomically(cache_path(name), content)
    except OSError as error:
        log.warning("%s: not cached: %s.", cache_path(name), error.strerror)
