"""uvicorn's faster HTTP parser, with the limit on headers that only its slower one has."""

from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from yoloship.serve.limits import MAX_HEADER_BYTES


class Connection(HttpToolsProtocol):
    _since_body = 0  # bytes of URL, headers or trailers, all of which the parser keeps

    def data_received(self, data: Any) -> None:  # its buffer types vary by release
        self._since_body += len(data)
        super().data_received(data)
        if self._since_body > MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers are over {MAX_HEADER_BYTES:,} bytes.")

    def on_body(self, body: bytes) -> None:
        self._since_body = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._since_body = 0
        super().on_message_complete()
