"""Network cameras on loopback that can be stopped and started again on the same port."""

import base64
import contextlib
import io
import re
import socket
import socketserver
import struct
import threading
from fractions import Fraction

import av
from PIL import Image

from tests.media.clips import picture

RATE = 100  # frames a second


class Camera:
    """Sends numbered pictures for as long as it runs; `sent` counts them over all connections."""

    def __init__(self, serve, scheme):
        self._serve, self._scheme = serve, scheme
        self.port = self.sent = self.connections = 0
        self.size, self.silent, self.login = (96, 64), False, None

    def url(self, login=None):
        return f"{self._scheme}://{f'{login}@' if login else ''}127.0.0.1:{self.port}/live"

    def start(self):
        camera = self

        class Handler(socketserver.StreamRequestHandler):
            disable_nagle_algorithm = True

            def handle(self):
                camera.connections += 1
                with contextlib.suppress(OSError):
                    camera._serve(camera, self)

        class Server(socketserver.ThreadingTCPServer):
            allow_reuse_address = daemon_threads = True

        self.stopped = threading.Event()
        self._server = Server(("127.0.0.1", self.port), Handler)
        self.port = self._server.server_address[1]
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def stop(self):
        self.stopped.set()
        self._server.shutdown()
        self._server.server_close()

    def pictures(self):
        stopped = self.stopped
        while not stopped.wait(1 / RATE):
            if not self.silent:
                yield picture(self.sent, *self.size)
                self.sent += 1

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()


def mjpeg_camera():
    def serve(camera, client):
        _request(client)
        kind = b"Content-Type: multipart/x-mixed-replace; boundary=next"
        client.wfile.write(b"HTTP/1.0 200 OK\r\n%s\r\n\r\n" % kind)
        for pixels in camera.pictures():
            Image.fromarray(pixels[..., ::-1]).save(jpeg := io.BytesIO(), "JPEG")
            head = b"--next\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % jpeg.tell()
            client.wfile.write(head + jpeg.getvalue() + b"\r\n")

    return Camera(serve, "http")


def web_server(content, length=None):
    """A `length` of 0 leaves it unstated, as a live stream does."""
    length = len(content) if length is None else length

    def serve(_, client):
        _request(client)
        stated = b"Content-Length: %d\r\n" % length if length else b""
        client.wfile.write(b"HTTP/1.0 200 OK\r\n%s\r\n%s" % (stated, content))

    return Camera(serve, "http")


def rtsp_camera():
    """H.264 in RTP, interleaved in the control connection (RFC 2326 and RFC 6184)."""
    description = "v=0\r\ns=camera\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\n"
    replies = {
        "DESCRIBE": f"Content-Length: {len(description)}\r\n\r\n{description}",
        "SETUP": "Session: 1\r\nTransport: RTP/AVP/TCP;unicast;interleaved=0-1\r\n\r\n",
    }

    def serve(camera, client):
        while request := _request(client):
            method, status = request.split()[0], "200 OK"
            rest = replies.get(method, "\r\n")
            if camera.login and base64.b64encode(camera.login.encode()).decode() not in request:
                status, rest = "401 Unauthorized", 'WWW-Authenticate: Basic realm="camera"\r\n\r\n'
            sequence = re.search(r"CSeq: \d+", request)[0]
            client.wfile.write(f"RTSP/1.0 {status}\r\n{sequence}\r\n{rest}".encode())
            if method == "PLAY":
                return _play(camera, client)

    return Camera(serve, "rtsp")


def _play(camera, client):
    encoder = av.CodecContext.create("libx264", "w")
    encoder.width, encoder.height = camera.size
    encoder.pix_fmt, encoder.time_base = "yuv420p", Fraction(1, RATE)
    encoder.options = {"preset": "ultrafast", "tune": "zerolatency", "g": "10"}
    sequence = 0
    for index, pixels in enumerate(camera.pictures()):
        frame = av.VideoFrame.from_ndarray(pixels, "bgr24")
        frame.pts = index
        units = re.split(b"\0?\0\0\1", b"".join(map(bytes, encoder.encode(frame))))[1:]
        for unit in units:
            kind, stamp = 96 | (unit is units[-1]) << 7, index * 90_000 // RATE
            packet = struct.pack(">BBHII", 0x80, kind, sequence := sequence + 1, stamp, 1) + unit
            client.wfile.write(struct.pack(">cBH", b"$", 0, len(packet)) + packet)


def _request(client):
    lines = []
    while line := client.rfile.readline().strip():
        lines.append(line.decode())
    return "\n".join(lines)


@contextlib.contextmanager
def closed_port():
    """A loopback port that is ours and refuses connections."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]
