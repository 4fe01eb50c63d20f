"""Keep loading, tuning and freeing away from any graph capture in this process."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_LOCK = threading.RLock()


@contextmanager
def exclusive() -> Iterator[None]:
    """Hold this to load, build or free. Running a finished plan does not need it.

    A wait for the whole device, as in cuDNN's tuning, breaks a capture on any thread. So does GPU
    garbage that is freed on the capturing thread, and PyTorch aborts if that includes a pool.
    """
    with _LOCK:
        collecting = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if collecting:
                gc.enable()
