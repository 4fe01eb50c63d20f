"""uvicorn's faster HTTP parser, with limits on headers, on waiting and on open connections."""

import asyncio
import sys
import time
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from yoloship.serve.limits import IDLE_SECONDS, MAX_HEADER_BYTES, SHARE_OF_OPEN_FILES


def most_connections() -> float:
    """With every file descriptor in use, not even the health route could be reached."""
    if sys.platform == "win32":
        return float("inf")
    import resource

    allowed, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return float("inf") if allowed == resource.RLIM_INFINITY else allowed * SHARE_OF_OPEN_FILES


class Connection(HttpToolsProtocol):
    """uvicorn times only the silence after a reply, and the first byte stops that clock."""

    _since_body = 0  # bytes of URL, headers or trailers, all of which the parser keeps
    _begun = _received = _answered = 0  # requests: with whole headers, whole, and replied to
    _last_heard = 0.0
    _deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._last_heard = time.monotonic()
        self._restart_deadline()
        if len(self.connections) > most_connections():
            waiting = (c for c in self.connections if isinstance(c, Connection) and c._is_waiting())
            min(waiting, key=lambda connection: connection._last_heard)._drop()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._cancel_deadline()

    def data_received(self, data: Any) -> None:  # its buffer types vary by release
        self._since_body += len(data)
        self._last_heard = time.monotonic()
        super().data_received(data)
        if self._since_body > MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers are over {MAX_HEADER_BYTES:,} bytes.")

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        self._begun += 1

    def on_body(self, body: bytes) -> None:
        self._since_body = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._since_body = 0
        self._received += 1
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self._answered += 1
        self._last_heard = time.monotonic()
        if self in self.connections:
            self._restart_deadline()
        super().on_response_complete()

    def _is_waiting(self) -> bool:
        """For the client, either to send or to read."""
        return self._received <= self._answered or self.flow.write_paused

    def _restart_deadline(self) -> None:
        self._cancel_deadline()
        unsent = self.transport.get_write_buffer_size()
        self._deadline = self.loop.call_later(IDLE_SECONDS, self._drop_if_idle, unsent)

    def _cancel_deadline(self) -> None:
        if self._deadline:
            self._deadline.cancel()

    def _drop_if_idle(self, unsent_before: int) -> None:
        if unsent := self.transport.get_write_buffer_size():
            busy = unsent != unsent_before  # a slow client is still reading its reply
        else:
            busy = self._begun > self._answered  # a body has a time limit of its own
        if busy:
            self._restart_deadline()
        else:
            self._drop()

    def _drop(self) -> None:
        self.connections.discard(self)  # at once, so that the next newcomer drops another
        self.transport.abort()  # `close` would wait for the client to read
