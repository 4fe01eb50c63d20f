"""A detector that tests can pause, and ways to speak to a server below an HTTP library."""

import io
import re
import socket
import struct
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

from PIL import Image

from yoloship import Detector
from yoloship.errors import ModelError

NAMES = ("cat", "<img src=x onerror=alert(1)>", "chat noir: é")


class Held(Detector):
    """Records its batches, waits while it is held, and fails on images of `fatal_width`."""

    def __init__(self, model, threads=1):
        super().__init__(model, threads=threads)
        self.batches, self.fatal_width = [], None
        self._go = threading.Event()
        self._go.set()

    def hold(self):
        self.batches.clear()
        self._go.clear()

    def release(self):
        self._go.set()

    def detect(self, images, settings):
        widths = [image.shape[1] for image in images]
        self.batches.append(widths)
        assert self._go.wait(60)
        if self.fatal_width in widths:
            raise ModelError("The fp16 network gave NaN.")
        return super().detect(images, settings)


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def metric(client, name):
    return float(re.search(f"^{re.escape(name)} (.*)", client.get("/metrics").text, re.M)[1])


def post_later(client, content, **params):
    pool = ThreadPoolExecutor(1)
    reply = pool.submit(client.post, "/detect", content=content, params=params)
    pool.shutdown(wait=False)
    return reply


def occupy(client, held, jpeg):
    """Hold the model with one request inside it, so that the next ones queue."""
    held.hold()
    reply = post_later(client, jpeg)
    wait_until(lambda: held.batches)
    return reply


def send_raw(client, body, *headers, length=None):
    connection = socket.create_connection((client.base_url.host, client.base_url.port), 30)
    lines = ["POST /detect HTTP/1.1", "Host: localhost", f"Content-Length: {length or len(body)}"]
    connection.sendall("\r\n".join([*lines, *headers, "", ""]).encode() + body)
    return connection


def encoded(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def png_declaring(width, height):
    """Under 100 bytes."""
    png = bytearray(encoded(Image.new("RGB", (1, 1))))
    png[16:24] = struct.pack(">II", width, height)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    return bytes(png)


def assert_reply_is(reply, expected):
    """Equal to `expected`, up to the last printed digit, which another batch size may change."""
    assert reply.status_code == 200, reply.text
    found, wanted = reply.json(), expected.to_dict()
    boxes, wanted_boxes = found.pop("detections"), wanted.pop("detections")
    assert found == wanted
    for box, other in zip(boxes, wanted_boxes, strict=True):
        assert (box["class_id"], box["name"]) == (other["class_id"], other["name"])
        assert abs(box["score"] - other["score"]) < 2e-5
        assert all(abs(a - b) < 0.02 for a, b in zip(box["xyxy"], other["xyxy"], strict=True))
