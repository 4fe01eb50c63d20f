"""How many threads to use, and work on them that stays in order and in bounded memory."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import cache
from itertools import count, islice
from typing import Any, TypeVar

import loky
import psutil

MAX_HELPERS = 8

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")


def usable_cores(threads: int | None = None) -> int:
    """One thread a physical core, or `threads`; never past the process's affinity or CPU quota."""
    return int(min(threads or physical_cores(), loky.cpu_count()))


@cache
def physical_cores() -> int:
    return int(psutil.cpu_count(logical=False) or loky.cpu_count())


def helper_threads(threads: int | None = None) -> int:
    """How many decode, draw or copy images beside a network that has `threads`."""
    return usable_cores(min(threads or MAX_HELPERS, MAX_HELPERS))


def in_order(
    work: Callable[[Item], Outcome], items: Iterable[Item], threads: int, ahead: int
) -> Generator[Outcome, None, None]:
    """`map` on `threads`, with at most `ahead` outcomes unfinished or waiting to be taken."""
    remaining, pool = iter(items), ThreadPoolExecutor(threads)
    try:
        pending = deque(pool.submit(work, item) for item in islice(remaining, ahead))
        while pending:
            yield pending.popleft().result()
            pending.extend(pool.submit(work, item) for item in islice(remaining, 1))
    finally:
        pool.shutdown(cancel_futures=True)


def on_streams(
    work: Callable[[Item], Outcome], items: Iterable[Item], streams: int
) -> Generator[Outcome, None, None]:
    """`map`, with enough calls at once to keep each of a runner's streams busy."""
    if streams > 1 and threading.main_thread().is_alive():  # after it, pools refuse work
        return in_order(work, items, streams, 2 * streams)
    return (work(item) for item in items)


def ahead(items: Generator[Item, None, None], depth: int) -> Generator[Item, None, None]:
    """The same items, of which another thread makes up to `depth` in advance."""
    with closing(items), ThreadPoolExecutor(1) as thread:
        pending = deque(thread.submit(next, items, None) for _ in range(depth))
        while (item := pending.popleft().result()) is not None:
            pending.append(thread.submit(next, items, None))
            yield item


class Turns:
    """Places for so many callers. Each is a plain lock, which Ctrl-C cannot leave half taken."""

    def __init__(self, places: int) -> None:
        self.locks = [threading.Lock() for _ in range(places)]
        self._waits = count()

    def pick(self) -> int:
        """A place that is free now, else each in rotation."""
        for place, lock in enumerate(self.locks):
            if not lock.locked():
                return place
        return next(self._waits) % len(self.locks)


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
