"""What one request, and all accepted requests together, may use."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from yoloship.errors import YoloshipError
from yoloship.runtime.images import MAX_PIXELS

MEGA = 1_000_000
MAX_IMAGES = 64  # in one request
MAX_BOXES = 3000  # the highest `max_detections` that a request may ask for
MAX_CLASS_ENTRIES = 1000  # in `classes` or `class_conf`
MAX_JSON_BYTES = 65_536  # of an inference request, apart from its tensor data
MAX_HEADER_BYTES = 65_536  # checked after each read from the socket
BODY_SECONDS = 60.0  # for a whole body to arrive
IDLE_SECONDS = 10.0  # for a request's headers to arrive, and for a reply to go unread
SHARE_OF_OPEN_FILES = 0.75  # of the process's limit, that connections may take
QUEUED_BODIES = 8  # all held bodies together may be this many of the largest
DECODED_IMAGES = 2  # and all decoded images together, this many of the largest


class RefusalError(YoloshipError):
    """A request that gets this HTTP status, and the message as its `error`."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Limits:
    max_queue: int = 256  # requests accepted and not yet answered, over all models
    max_body_mb: float = 32  # as sent, and again after decompression
    max_megapixels: float = 64  # of one image

    def __post_init__(self) -> None:
        highest = {"max_queue": MEGA, "max_body_mb": 4000, "max_megapixels": MAX_PIXELS // MEGA}
        for name, most in highest.items():
            if not 0 < (value := getattr(self, name)) <= most:
                raise YoloshipError(f"{name} must be over 0 and at most {most:,}, not {value}.")

    @property
    def body_bytes(self) -> int:
        return round(self.max_body_mb * MEGA)

    @property
    def pixels(self) -> int:
        return round(self.max_megapixels * MEGA)


class Admission:
    """Counts the accepted requests and their bodies' bytes. Only the event loop changes it."""

    def __init__(self, limits: Limits) -> None:
        self.requests = self.bytes = 0
        self._limits = limits

    @contextmanager
    def place(self) -> Iterator[Callable[[int], None]]:
        """Hold a place in the queue; yields a function that charges bytes to it as they arrive."""
        held = 0

        def charge(count: int) -> None:
            nonlocal held
            if self.bytes + count > (most := QUEUED_BODIES * self._limits.body_bytes):
                raise RefusalError(429, f"The queue is full ({most:,} bytes). Try again shortly.")
            held += count
            self.bytes += count

        if self.requests >= self._limits.max_queue:
            raise RefusalError(
                429, f"The queue is full ({self.requests} requests). Try again shortly."
            )
        self.requests += 1
        try:
            yield charge
        finally:
            self.requests -= 1
            self.bytes -= held


class PixelBudget:
    """Makes decoders wait while too many decoded pixels are in memory."""

    def __init__(self, limits: Limits) -> None:
        self.held = 0
        self._largest = limits.pixels
        self._turn = threading.Lock()  # so that small images cannot keep overtaking a large one
        self._freed = threading.Condition()

    def take(self, width: int, height: int) -> int:
        """Wait for room for an image, and return the count to `give_back`."""
        if (count := width * height) > self._largest:
            raise RefusalError(
                413, f"The image is {width}x{height}, over the limit of {self._largest:,} pixels."
            )
        with self._turn, self._freed:
            self._freed.wait_for(lambda: self.held + count <= DECODED_IMAGES * self._largest)
            self.held += count
        return count

    def give_back(self, count: int) -> None:
        with self._freed:
            self.held -= count
            self._freed.notify()
