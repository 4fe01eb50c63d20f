"""Read a request's body within the limits, however it is framed or compressed."""

import asyncio
import zlib
from collections.abc import AsyncIterator, Callable

from starlette.requests import ClientDisconnect, Request

from yoloship.serve.limits import BODY_SECONDS, RefusalError

CLIENT_LEFT = 499  # by nginx's convention; only the metrics ever see it
INFLATE_STEP = 1 << 20  # bytes made before the limits are checked again
_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}


async def read_body(request: Request, limit: int, charge: Callable[[int], None]) -> bytes:
    """Return the decompressed body, calling `charge` with each piece's size before keeping it."""
    _check_size(int(request.headers.get("content-length", 0)), limit)
    pieces: AsyncIterator[bytes] = request.stream()
    if (encoding := request.headers.get("content-encoding", "identity").lower()) != "identity":
        if encoding not in _WINDOW_BITS:
            raise RefusalError(415, f"Content-Encoding '{encoding}': use gzip, deflate or none.")
        pieces = _inflated(pieces, encoding, limit)
    body = bytearray()

    async def collect() -> None:
        async for piece in pieces:
            _check_size(len(body) + len(piece), limit)
            charge(len(piece))
            body.extend(piece)

    try:
        await asyncio.wait_for(collect(), BODY_SECONDS)
        return bytes(body)
    except asyncio.TimeoutError:
        raise RefusalError(408, f"The body did not arrive within {BODY_SECONDS:g} s.") from None
    except ClientDisconnect:
        raise RefusalError(CLIENT_LEFT, "The client left.") from None
    finally:
        body.clear()  # a traceback would keep it, uncounted, until the next garbage collection


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise RefusalError(413, f"The body is over the limit of {limit:,} bytes.")


async def _inflated(
    pieces: AsyncIterator[bytes], encoding: str, limit: int
) -> AsyncIterator[bytes]:
    inflater, received = zlib.decompressobj(_WINDOW_BITS[encoding]), 0
    async for piece in pieces:
        _check_size(received := received + len(piece), limit)
        more = bool(piece)
        while more:
            try:
                plain = await asyncio.to_thread(inflater.decompress, piece, INFLATE_STEP)
            except zlib.error as error:
                raise RefusalError(400, f"The body is not valid {encoding}: {error}.") from None
            if inflater.unused_data:
                raise RefusalError(400, f"The body goes on after its {encoding} data ends.")
            yield plain
            piece, more = inflater.unconsumed_tail, len(plain) == INFLATE_STEP
    if not inflater.eof:
        raise RefusalError(400, f"The body's {encoding} data is cut short.")
