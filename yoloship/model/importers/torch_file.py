"""Files written by `torch.save`, zipped or from before PyTorch 1.6, read with NumPy alone."""

import io
import math
import mmap
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

import msgspec
import numpy as np
from numpy.typing import NDArray

from yoloship.errors import ModelError
from yoloship.model.importers.torch_names import PARAMETERS, STORAGE_TYPES, TENSOR, admit
from yoloship.model.importers.unpickle import Global, Record, unpickle
from yoloship.model.ops import Count

MAX_PICKLE_BYTES = 64 << 20
MAX_STORAGE_BYTES = 2 << 30
MAX_EXPANSION = 20  # PyTorch does not compress, and weights that were zipped again barely shrink
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C


class Tensor(NamedTuple):
    """A tensor whose values are read only if they are needed."""

    shape: tuple[int, ...]
    read: Callable[[], NDArray[np.float32]]


class TorchFile(NamedTuple):
    content: Any  # plain data and records
    storage: Callable[[str], bytes]

    def tensor(self, value: object) -> Tensor | None:
        """The tensor that a value stands for, if it is one."""
        if isinstance(value, Record) and value.name in PARAMETERS and value.arguments:
            value = value.arguments[0]
        if not (isinstance(value, Record) and value.name == TENSOR):
            return None
        key, dtype, _ = _storage_id(value.arguments[0] if value.arguments else None)
        offset, shape, strides = msgspec.convert(
            value.arguments[1:4], tuple[Count, tuple[Count, ...], tuple[Count, ...]]
        )

        def read() -> NDArray[np.float32]:
            data, size = self.storage(key), dtype.itemsize
            try:
                if math.prod(shape) * size > len(data):
                    raise ValueError("it has more values than its storage")
                steps = [stride * size for stride in strides]
                values = np.ndarray(shape, dtype, data, offset * size, steps)
            except (ValueError, TypeError, OverflowError) as error:
                raise ModelError(f"a tensor is damaged: {error}") from error
            if dtype == np.uint16:  # bfloat16 is the upper half of a float32
                return (values.astype(np.uint32, order="C") << 16).view(np.float32)
            return values.astype(np.float32, order="C")

        return Tensor(shape, read)


@contextmanager
def open_torch_file(path: Path) -> Iterator[TorchFile]:
    """Errors do not name the file: the caller adds that."""
    with path.open("rb") as file:
        start = file.read(2)
        if start == b"PK":
            try:
                with zipfile.ZipFile(file) as archive:
                    yield _read_zip(archive, path.stat().st_size)
            # zipfile raises the last four for damaged flags, offsets and names.
            except (
                *(zipfile.BadZipFile, zlib.error, EOFError),
                *(NotImplementedError, RuntimeError, OSError, UnicodeDecodeError),
            ) as error:
                raise ModelError(f"truncated or damaged: {error}") from error
        elif start == b"\x80\x02":
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                yield _read_legacy(data)
        else:
            raise ModelError("not a PyTorch file. If it was downloaded, download it again")


def _storage_id(value: object) -> tuple[str, np.dtype[Any], int]:
    """A storage's key, type and number of values."""
    match value:
        case ("storage", Global(name), str(key), _, int(count), *view) if (
            name in STORAGE_TYPES and count >= 0 and not any(view)
        ):
            return key, STORAGE_TYPES[name], count
    raise ModelError("a tensor's storage is damaged")


def _read_zip(archive: zipfile.ZipFile, file_bytes: int) -> TorchFile:
    members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
    if "data.pkl" not in members:
        raise ModelError("a zip archive, not a PyTorch file. Unpack it first")
    unpacked = sum(member.file_size for member in members.values())
    if unpacked > max(MAX_PICKLE_BYTES, MAX_EXPANSION * file_bytes):
        raise ModelError(
            f"it unpacks to {unpacked:,} bytes, over the limit of {MAX_EXPANSION} times its size"
        )

    def read(name: str, limit: int) -> bytes:
        if name not in members:
            raise ModelError(f"not a whole PyTorch file: it has no {name[:80]!r}")
        if members[name].file_size > limit:
            raise ModelError(f"its part {name[:80]!r} is over the limit of {limit:,} bytes")
        with archive.open(members[name]) as member:
            return member.read(members[name].file_size)  # never more than it declares

    if "byteorder" in members and read("byteorder", 16) != b"little":
        raise ModelError("it was saved on a big-endian machine, which is not supported")
    content = unpickle(io.BytesIO(read("data.pkl", MAX_PICKLE_BYTES)), admit)
    # Cached, since many tensors may be views of one storage.
    return TorchFile(content, lru_cache(1)(lambda key: read(f"data/{key}", MAX_STORAGE_BYTES)))


def _read_legacy(data: mmap.mmap) -> TorchFile:
    """Five pickles, the last of which lists the storages that follow, each after its length."""
    stream, types = cast(IO[bytes], data), {}

    def note(value: object) -> None:
        key, dtype, count = _storage_id(value)
        types[key] = dtype.itemsize * count

    if unpickle(stream, admit) != _LEGACY_MAGIC:
        raise ModelError("a pickle, but not a PyTorch file")
    _version, _system, content, keys = (unpickle(stream, admit, note) for _ in range(4))
    spans, position = {}, data.tell()
    for key in msgspec.convert(keys, list[str]):
        if key not in types:
            raise ModelError("its list of storages is damaged")
        spans[key] = slice(position + 8, position := position + 8 + types[key])
    if position > len(data) or spans.keys() != types.keys():
        raise ModelError(f"truncated or damaged: it has {len(data):,} bytes of {position:,}")
    return TorchFile(content, lru_cache(1)(lambda key: data[spans[key]]))
