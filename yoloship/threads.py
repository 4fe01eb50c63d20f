"""Read ahead of the detector and write behind it, in bounded memory."""

import os
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import Any, TypeVar

DECODERS = min(8, os.cpu_count() or 1)

Item = TypeVar("Item")


def ahead(items: Generator[Item, None, None], depth: int) -> Generator[Item, None, None]:
    """The same items, of which another thread makes up to `depth` in advance."""
    with closing(items), ThreadPoolExecutor(1) as thread:
        pending = deque(thread.submit(next, items, None) for _ in range(depth))
        while (item := pending.popleft().result()) is not None:
            pending.append(thread.submit(next, items, None))
            yield item


class Backlog:
    """Runs jobs on other threads, in order if there is one. A job's error reaches the caller."""

    def __init__(self, threads: int, limit: int) -> None:
        self._pool = ThreadPoolExecutor(threads)
        self._pending: deque[Future[None]] = deque()
        self._limit = limit

    def add(self, job: Callable[..., None], *arguments: Any) -> None:
        """Waits while `limit` jobs are unfinished."""
        self._pending.append(self._pool.submit(job, *arguments))
        while self._pending and (len(self._pending) > self._limit or self._pending[0].done()):
            self._pending.popleft().result()

    def close(self) -> None:
        """Wait for every job."""
        self._pool.shutdown()
        while self._pending:
            self._pending.popleft().result()
