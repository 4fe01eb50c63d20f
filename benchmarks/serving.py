"""The server beside a direct `Detector` call on the same JPEGs: throughput, latency and memory.

python -m benchmarks.serving [MODEL...] [--photos FOLDER] [--device cpu] [--seconds 20]
"""

import io
import itertools
import os
import re
import selectors
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from PIL import Image

from benchmarks.baselines import timed
from benchmarks.seeded import lively, with_candidates
from yoloship import Detector
from yoloship.artefact.manifest import Canvas
from yoloship.export import export
from yoloship.model.architectures import build_model
from yoloship.model.checkpoint import save_checkpoint
from yoloship.runtime.images import find_images
from yoloship.runtime.probe import structured_picture
from yoloship.serve.access import KEY_VARIABLE

CLIENTS = 32
ROUNDS = 3
FRAME = Canvas(640, 480)


class Clients:
    """Keep-alive connections on one thread, with no HTTP library: the server needs the cores."""

    def __init__(self, port: int, jpegs: list[bytes]) -> None:
        head = b"POST /detect HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
        self.requests = [head % len(jpeg) + jpeg for jpeg in jpegs]
        self._address = "127.0.0.1", port

    def connect(self) -> socket.socket:
        connection = socket.create_connection(self._address)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return connection

    def run(self, count: int) -> None:
        """Send `count` requests; each client sends its next as soon as it has a reply."""
        unsent = itertools.islice(itertools.cycle(self.requests), count)
        with ExitStack() as stack, selectors.DefaultSelector() as selector:
            for request in itertools.islice(unsent, CLIENTS):
                (connection := stack.enter_context(self.connect())).sendall(request)
                selector.register(connection, selectors.EVENT_READ)
            while selector.get_map():
                for key, _ in selector.select():
                    assert isinstance(key.fileobj, socket.socket)
                    read_reply(key.fileobj)
                    if request := next(unsent, b""):
                        key.fileobj.sendall(request)
                    else:
                        selector.unregister(key.fileobj)

    def resident_megabytes(self) -> float:
        with self.connect() as connection:
            text = ask(connection, b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n")
        return float(re.findall(rb"\nprocess_resident_memory_bytes (.*)", text)[0]) / 1e6


def ask(connection: socket.socket, request: bytes) -> bytes:
    connection.sendall(request)
    return read_reply(connection)


def read_reply(connection: socket.socket) -> bytes:
    head, _, body = connection.recv(1 << 16).partition(b"\r\n\r\n")
    if not head.startswith(b"HTTP/1.1 200"):
        raise RuntimeError(f"The server replied {head!r} {body!r}")
    missing = int(re.findall(rb"content-length: (\d+)", head)[0]) - len(body)
    return body + connection.recv(missing, socket.MSG_WAITALL) if missing else body


@contextmanager
def server(model: Path, device: str = "cpu") -> Iterator[int]:
    """Run the command in its own process; yields its port."""
    command = [sys.executable, "-m", "yoloship", "serve", str(model), "--port=0"]
    environment = {name: value for name, value in os.environ.items() if name != KEY_VARIABLE}
    with subprocess.Popen(
        [*command, f"--device={device}"], stderr=subprocess.PIPE, text=True, env=environment
    ) as process:
        try:
            said = ""
            for line in process.stderr or ():
                if address := re.search(r"http://127\.0\.0\.1:(\d+)", said := said + line):
                    yield int(address[1])
                    return
            raise RuntimeError(said)
        finally:
            process.terminate()
            process.communicate()


def make_jpegs(frame: Canvas, count: int = CLIENTS) -> list[bytes]:
    files = [io.BytesIO() for _ in range(count)]
    for variant, file in enumerate(files):
        Image.fromarray(structured_picture(frame, variant)).save(file, "JPEG", quality=85)
    return [file.getvalue() for file in files]


def seeded_model(folder: Path, size: int, width: float) -> Path:
    model = lively(build_model("yolov7-tiny", canvas=Canvas(size, size), width=width))
    path = folder / f"yolov7-tiny-{size}-width-{width:g}.safetensors"
    save_checkpoint(with_candidates(model, structured_picture(FRAME), 30), path)
    return export(path, batch="1:4:8", out=path.with_suffix(".onnx")).path


def compare(model: Path, jpegs: list[bytes], device: str, seconds: float) -> None:
    """The contenders take turns. `Detector`'s rate is its better one, singly or in batches."""
    with server(model, device) as port, Detector(model, device=device) as detector:
        clients = Clients(port, jpegs)
        clients.run(CLIENTS)
        each = min(timed(partial(detector, jpeg)) for jpeg in jpegs[:5])
        count = max(CLIENTS, round(seconds / (4 * ROUNDS) / each))
        work = list(itertools.islice(itertools.cycle(jpegs), count))
        contenders = (
            lambda: [detector(jpeg) for jpeg in work],
            lambda: detector(work),
            lambda: clients.run(count),
        )
        rounds = [[count / timed(contender) for contender in contenders] for _ in range(ROUNDS)]
        singly, batched, served = map(statistics.median, zip(*rounds, strict=True))
        with clients.connect() as connection:
            pairs = [
                (timed(partial(detector, jpeg)), timed(partial(ask, connection, request)))
                for jpeg, request in zip(work + work, itertools.cycle(clients.requests))
            ]
    direct = 1000 * statistics.median(alone for alone, _ in pairs)
    added = 1000 * statistics.median(through - alone for alone, through in pairs)
    rate = max(singly, batched)
    print(
        f"| {model.stem} | {rate:.1f} | {served:.1f} | {served / rate:.0%} "
        f"| {direct:.2f} | {added:+.2f} |"
    )


def memory(model: Path, requests: int, device: str) -> None:
    with server(model, device) as port:
        clients = Clients(port, make_jpegs(Canvas(160, 120)))
        readings, start = [], time.perf_counter()
        for _ in range(10):
            clients.run(requests // 10)
            readings.append(f"{clients.resident_megabytes():.1f}")
    print(f"\nResident MB after each tenth of {requests:,} requests: {', '.join(readings)}")
    print(f"({requests / (time.perf_counter() - start):.0f} requests/s on {model.stem})")


def main(
    models: Annotated[list[Path] | None, typer.Argument()] = None,
    photos: Path | None = None,
    device: str = "auto",
    seconds: float = 20,
    requests: int = 10_000,
) -> None:
    jpegs = [path.read_bytes() for path in find_images(photos)] if photos else make_jpegs(FRAME)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        print(
            f"| Model | Detector, images/s | {CLIENTS} clients | Share "
            "| Direct call, ms | A lone client adds |\n|---|---|---|---|---|---|"
        )
        for model in models or [seeded_model(folder, 320, 0.5), seeded_model(folder, 416, 1)]:
            compare(model, jpegs, device, seconds)
        if requests:
            memory(seeded_model(folder, 64, 0.125), requests, device)


if __name__ == "__main__":
    typer.run(main)
