"""The outermost layer: checks access, and finishes and counts every reply."""

import asyncio
from contextlib import suppress
from typing import Any

import msgspec
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from yoloship.serve.access import Access
from yoloship.serve.limits import RefusalError
from yoloship.serve.metrics import Metrics

LINGER_SECONDS = 5.0
_ADVICE = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_POLICY = b"default-src 'self'; img-src 'self' blob:; base-uri 'none'; frame-ancestors 'none'"
_SAFETY_HEADERS = [(b"content-security-policy", _POLICY), (b"x-content-type-options", b"nosniff")]


def json_response(content: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, _ADVICE.get(status), "application/json")


def refusal_response(refusal: RefusalError) -> Response:
    return json_response({"error": str(refusal)}, refusal.status)


class Gate:
    def __init__(self, app: ASGIApp, access: Access, metrics: Metrics) -> None:
        self._app, self._access, self._requests = app, access, metrics.requests

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        exchange = _Exchange(headers, receive, send)
        try:
            self._access.check(scope["path"], headers)
        except RefusalError as refusal:
            app: ASGIApp = refusal_response(refusal)
        else:
            app = self._app
        try:
            await app(scope, exchange.receive, exchange.send)
        finally:
            self._requests.labels(scope.get("state", {}).get("model", ""), exchange.status).inc()


class _Exchange:
    """One request and its reply."""

    def __init__(self, headers: Headers, receive: Receive, send: Send) -> None:
        self.status = 500  # unless a reply starts
        self._receive, self._send = receive, send
        self._unread = "transfer-encoding" in headers or headers.get("content-length", "0") != "0"

    async def receive(self) -> Message:
        message = await self._receive()
        self._unread = message.get("more_body", False)
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            message["headers"] = [*message["headers"], *_SAFETY_HEADERS]
        elif self._unread and not message.get("more_body"):
            # Closing on a client that is still sending would reset the connection before it has
            # read its refusal. So the reply goes out now, and ends when the rest is thrown away.
            await self._send({**message, "more_body": True})
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._discard_body(), LINGER_SECONDS)
            message = {"type": "http.response.body"}
        await self._send(message)

    async def _discard_body(self) -> None:
        while self._unread:
            await self.receive()
