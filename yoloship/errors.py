"""Errors that the user can fix. Any other exception is a bug in yoloship."""

import errno
import re

# Few libraries have a type for it. These are the words of PyTorch and CUDA's libraries, of OpenCV,
# ONNX Runtime and OpenVINO, and of C++.
_OUT_OF_MEMORY = re.compile(
    r"out of (shared )?memory|(can't|cannot|unable to|failed to) allocate|not enough memory"
    r"|insufficient memory|_ALLOC(ATION)?_FAILED|bad.alloc",
    re.IGNORECASE,
)
KILLED_WORKER = "is killed by signal: Killed"  # all that shows when the system ends one for memory


class YoloshipError(Exception):
    """The message names the file or option, the cause and, where there is one, the fix."""


class ModelError(YoloshipError):
    """A model file is unreadable, unsupported, or does not fit the request."""


class DataError(YoloshipError):
    """A dataset is unreadable or its labels are wrong."""


class ImageError(YoloshipError):
    """An image is unreadable or has an unsupported form."""


class DeviceError(YoloshipError):
    """A requested device or backend is absent or failed."""


class MissingExtraError(YoloshipError):
    """An optional dependency is not installed."""


class ParityError(YoloshipError):
    """An exported model does not give its source's results."""


def is_out_of_memory(error: BaseException) -> bool:
    """Whether a library failed to allocate. Our own errors have their advice already."""
    if isinstance(error, OSError) and error.errno is not None:
        return error.errno == errno.ENOMEM
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    if isinstance(error, YoloshipError):
        return False
    return KILLED_WORKER in str(error) or bool(_OUT_OF_MEMORY.search(str(error)))
