"""Atomic writes, text reads and content hashes."""

import errno
import hashlib
import os
import stat
import uuid
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from yoloship.errors import YoloshipError

PathLike = str | os.PathLike[str]
PARTIAL = ".partial"  # marks a file that is still being written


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


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yield a temporary sibling of `path`, which replaces it only if the block succeeds."""
    make_folder(path.parent)
    # Same folder, so that the rename is atomic; same suffix, since readers dispatch on it.
    temporary = path.with_name(f".{uuid.uuid4().hex[:12]}{PARTIAL}{path.suffix}")
    try:
        yield temporary
        flush_to_disk(temporary)
        temporary.replace(path)
    except OSError as error:
        if error.filename in (None, str(temporary)):
            error.filename, error.filename2 = str(path), None
        raise
    finally:
        temporary.unlink(missing_ok=True)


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
