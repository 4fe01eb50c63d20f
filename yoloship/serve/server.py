"""`yoloship serve`: bind, load, answer, and finish accepted work before stopping."""

import logging
import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import uvicorn

from yoloship.errors import YoloshipError
from yoloship.serve.access import Access
from yoloship.serve.app import create_app
from yoloship.serve.connection import Connection
from yoloship.serve.gate import Gate
from yoloship.serve.limits import Limits
from yoloship.serve.models import Models, open_models
from yoloship.serve.service import Service

log = logging.getLogger(__name__)

SHUTDOWN_SECONDS = 120  # then clients that never read their replies are dropped


def serve(
    models: Models,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: str | None = None,
    no_auth: bool = False,
    max_queue: int = Limits.max_queue,
    max_body_mb: float = Limits.max_body_mb,
    max_megapixels: float = Limits.max_megapixels,
    **model_options: Any,
) -> None:
    """Serve models until Ctrl+C or SIGTERM, then finish the accepted requests and return.

    `models` is a file, several (each `FILE` or `NAME=FILE`), or a mapping from names to files or
    open `Detector`s. A host other than loopback needs `api_key` (default: $YOLOSHIP_API_KEY) or
    `no_auth`. `model_options` go to `Detector`.
    """
    arguments = dict(locals())
    arguments |= arguments.pop("model_options")
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            # SIGINT too, which a shell's background job inherits as ignored.
            for number in (signal.SIGINT, signal.SIGTERM):
                previous = signal.signal(number, signal.default_int_handler)
                stack.callback(signal.signal, number, previous)
        with suppress(KeyboardInterrupt):
            stack.enter_context(serving(**arguments))
            while True:
                time.sleep(1)  # a signal may reach another thread, and not end a longer sleep
        log.info("Finishing accepted requests.")


@contextmanager
def serving(
    models: Models,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: str | None = None,
    no_auth: bool = False,
    max_queue: int = Limits.max_queue,
    max_body_mb: float = Limits.max_body_mb,
    max_megapixels: float = Limits.max_megapixels,
    **model_options: Any,
) -> Iterator[str]:
    """`serve` in the background while the block runs; yields its URL. Port 0 picks a free one."""
    limits = Limits(max_queue, max_body_mb, max_megapixels)
    family, address = _resolve(host, port)
    access = Access(address[0], api_key, no_auth)
    with ExitStack() as stack:
        listener = stack.enter_context(_listen(family, address))
        service = Service(open_models(models, model_options, stack), limits)
        stack.callback(service.close)
        stack.enter_context(_running(Gate(create_app(service), access, service.metrics), listener))
        shown = f"[{address[0]}]" if family == socket.AF_INET6 else address[0]
        url = f"http://{shown}:{listener.getsockname()[1]}"
        log.info("Serving %s at %s (%s).", ", ".join(service.models), url, access)
        yield url


def _resolve(host: str, port: int) -> tuple[socket.AddressFamily, Any]:
    if not 0 <= port < 2**16:
        raise YoloshipError(f"The port must be 0 to 65535, not {port}.")
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise YoloshipError(f"Host '{host}' is not an address of this machine.") from error
    family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    return family, address


def _listen(family: socket.AddressFamily, address: Any) -> socket.socket:
    try:
        listener = socket.create_server(address, family=family)
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise YoloshipError(
            f"Cannot listen on {address[0]} port {address[1]}: {cause}. Change --host or --port."
        ) from error
    # Connections inherit it; a reply's body would otherwise wait for its headers' acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextmanager
def _running(app: Gate, listener: socket.socket) -> Iterator[None]:
    config = uvicorn.Config(
        app,
        http=Connection,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,  # a URL may hold anything, even a misplaced key
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=SHUTDOWN_SECONDS,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="http", daemon=True)
    thread.start()
    try:
        while not server.started:
            thread.join(0.01)
            if not thread.is_alive():
                raise YoloshipError("The HTTP server did not start.")
        yield
    finally:
        server.should_exit = True
        thread.join()
