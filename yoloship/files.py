"""Atomic writes, locks, text reads and content hashes."""

import errno
import hashlib
import os
import platform
import re
import stat
import sys
import time
import uuid
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, lru_cache
from pathlib import Path

from yoloship.errors import YoloshipError

PathLike = str | os.PathLike[str]
PARTIAL = ".partial"  # marks a file that is still being written
ABANDONED_SECONDS = 24 * 3600  # without a write, if there is no telling whether its writer lives
_PARTIAL_NAME = re.compile(r"\.[0-9a-f]{12}(?:-([0-9a-f]{8})-([0-9]{1,9}))?\.partial(?:\.[^.]*)?")


def make_folder(folder: Path) -> None:
    """Create it with its parents, unless it exists."""
    for path in (folder, *folder.parents):
        if path.exists():  # asked first, since another thread may make the folder meanwhile
            if path.is_dir():
                break
            raise NotADirectoryError(errno.ENOTDIR, "a file, where a folder is needed", str(path))
    folder.mkdir(parents=True, exist_ok=True)


def flush_to_disk(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def _partial_beside(path: Path) -> Path:
    """A new name that says who writes it, so that others can tell when it is abandoned."""
    # Same folder, so that the rename is atomic; same suffix, since readers dispatch on it.
    writer = f"{_machine()}-{os.getpid()}"
    return path.with_name(f".{uuid.uuid4().hex[:12]}-{writer}{PARTIAL}{path.suffix}")


def remove_abandoned(folder: Path) -> None:
    """Delete the partial files that killed processes left in it."""
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if not (name := _PARTIAL_NAME.fullmatch(entry.name)):
                continue
            import psutil

            with suppress(OSError):
                if name[1] == _machine():
                    abandoned = not psutil.pid_exists(int(name[2]))
                else:
                    abandoned = time.time() - entry.stat().st_mtime > ABANDONED_SECONDS
                if abandoned:
                    Path(entry).unlink()


_remove_abandoned_once = lru_cache(maxsize=4096)(remove_abandoned)


@cache
def _machine() -> str:
    """Tells apart the hosts and containers that share a folder but not their process ids."""
    identity = platform.node()
    with suppress(OSError):
        identity += str(Path("/proc/self/ns/pid").readlink())
    return hashlib.sha256(os.fsencode(identity)).hexdigest()[:8]


@contextmanager
def locked(path: Path, refusal: str) -> Iterator[None]:
    """Hold a lock file, or refuse at once. The lock dies with its process."""
    make_folder(path.parent)
    with path.open("ab") as file:
        try:
            _lock(file.fileno())
            if not os.path.samestat(os.fstat(file.fileno()), path.stat()):
                raise BlockingIOError  # its last holder removed it meanwhile
        except (BlockingIOError, PermissionError, FileNotFoundError):
            raise YoloshipError(refusal) from None
        try:
            yield
        finally:
            with suppress(OSError):  # Windows removes no open file
                path.unlink()


def _lock(descriptor: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        return
    import fcntl

    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # some network file systems have no locks, and must stay usable
        if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
            raise


@contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """Yield a temporary sibling of `path`, which is deleted unless the block renames it."""
    make_folder(path.parent)
    _remove_abandoned_once(path.parent)
    temporary = _partial_beside(path)
    try:
        yield temporary
    except OSError as error:
        if error.filename in (None, str(temporary)):
            error.filename, error.filename2 = str(path), None
        raise
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yield a temporary sibling of `path`, which replaces it only if the block succeeds."""
    with scratch_beside(path) as temporary:
        yield temporary
        flush_to_disk(temporary)
        temporary.replace(path)


def write_atomically(path: Path, content: bytes) -> None:
    with staged(path) as temporary:
        temporary.write_bytes(content)


def write_together(contents: Mapping[Path, bytes]) -> None:
    """Replace no file until all are on the disk. The first is renamed last."""
    with ExitStack() as files:
        for path, content in contents.items():
            (temporary := files.enter_context(staged(path))).write_bytes(content)
            flush_to_disk(temporary)


def holds(path: Path, content: bytes) -> bool:
    return path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content


def refuse_to_overwrite(contents: Mapping[Path, bytes], replaceable: Collection[Path]) -> None:
    """For files that go with the one that the user named, and that people also write by hand."""
    for path, content in contents.items():
        if path.exists() and path not in replaceable and not holds(path, content):
            raise YoloshipError(
                f"{path} exists already, and is edited or not this export's. "
                "Move it away, or choose another --out."
            )


def read_text(path: Path, error_type: type[YoloshipError], max_bytes: int) -> str:
    """Read UTF-8 text with or without a BOM; any line ends become `\\n`."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # reading a pipe or a device may never end
            raise error_type(f"{path}: not a regular file.")
        if (size := status.st_size) > max_bytes:
            raise error_type(f"{path}: {size:,} bytes is over the limit of {max_bytes:,}.")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise error_type(
            f"{path}: not UTF-8 text (byte {error.start}). Save it as UTF-8."
        ) from error
    except OSError as error:
        raise error_type(f"{path}: {error.strerror}.") from error


def sha256_of(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()
