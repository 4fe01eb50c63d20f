"""Clients that connect and then stall must not keep others out."""

import re
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress

import cv2
import numpy as np
import pytest

from tests.runtime.toy import picture
from tests.serve.conftest import connect
from tests.serve.support import assert_reply_is, occupy, send_raw
from yoloship.serve import connection

HEALTH = b"GET /v2/health/live HTTP/1.1\r\nHost: localhost\r\n\r\n"
UPLOAD = b"POST /detect HTTP/1.1\r\nHost: localhost\r\nContent-Length: 999\r\n\r\n\xff"
UNWANTED_UPLOAD = UPLOAD.replace(b"/detect", b"/absent")


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(connection, "IDLE_SECONDS", 0.3)
    monkeypatch.setattr("yoloship.serve.gate.LINGER_SECONDS", 0.05)


def opened(client, sent=b""):
    link = socket.create_connection((client.base_url.host, client.base_url.port), 4)
    link.sendall(sent)
    return link


def read_to_the_end(link):
    """Times out, sooner than uvicorn's own keep-alive would end it, if it stays open."""
    received = b""
    with suppress(ConnectionError):
        while piece := link.recv(1 << 16):
            received += piece
    return received


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize(
    ("sent", "replies"),
    [(b"", 0), (HEALTH[:9], 0), (HEALTH[:-2], 0), (HEALTH + HEALTH[:-2], 1), (UNWANTED_UPLOAD, 1)],
    ids=["nothing", "half_a_line", "half_the_headers", "half_a_second_request", "half_a_body"],
)
def test_a_stalled_connection_is_closed(start, sent, replies):
    with opened(start(), sent) as link:
        assert read_to_the_end(link).count(b"HTTP/1.1 ") == replies


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize("first", [HEALTH[:-2], UNWANTED_UPLOAD], ids=["headers", "refused_body"])
def test_a_byte_now_and_then_does_not_keep_it_open(start, first):
    def trickle(link):
        for _ in range(200):
            link.sendall(b"x")
            time.sleep(0.02)

    with opened(start(), first) as link, pytest.raises(ConnectionError):
        trickle(link)


@pytest.mark.usefixtures("impatient")
def test_a_client_that_never_reads_is_dropped(start):
    def ask_forever(link):
        while True:
            link.sendall(HEALTH.replace(b"/v2/health/live", b"/static/page.js") * 100)

    with opened(start()) as link:
        link.settimeout(30)
        with pytest.raises(ConnectionError):
            ask_forever(link)


@pytest.mark.usefixtures("impatient")
def test_a_slow_upload_and_a_slow_model_are_waited_for(start, held, jpegs):
    client = start({"pets": held})
    waiting = occupy(client, held, jpegs[0])
    with send_raw(client, jpegs[1][:99], length=len(jpegs[1])) as link:
        time.sleep(1)
        link.sendall(jpegs[1][99:])
        held.release()

        assert link.recv(99).startswith(b"HTTP/1.1 200")
    assert waiting.result().status_code == 200


def test_when_full_the_longest_silent_goes_and_never_one_that_awaits_its_boxes(
    start, held, jpegs, monkeypatch
):
    monkeypatch.setattr(connection, "most_connections", lambda: 3)
    client = start({"pets": held})
    waiting = occupy(client, held, jpegs[0])

    with opened(client) as oldest, opened(client) as newer, opened(client):
        assert read_to_the_end(oldest) == b""
        newer.sendall(HEALTH)
        assert newer.recv(99).startswith(b"HTTP/1.1 200")
    held.release()
    assert waiting.result().status_code == 200


@pytest.mark.skipif(sys.platform == "win32", reason="has no limit on open files")
@pytest.mark.parametrize("sent", [b"", HEALTH[:-2], UPLOAD], ids=["idle", "headers", "body"])
def test_more_stalled_clients_than_open_files_do_not_stop_the_health_route(model, sent):
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))
        server = subprocess.Popen(
            [sys.executable, "-m", "yoloship", "serve", model, "--port", "0"],
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard)),
        )
        stack.callback(stack.enter_context(server).kill)
        url = next(filter(None, (re.search(r"http://\S+", line) for line in server.stderr)))[0]
        client = stack.enter_context(connect(url))
        for _ in range(1030):
            stack.enter_context(opened(client, sent))

        assert client.get("/v2/health/live", timeout=4).status_code == 200


def test_the_server_reads_16_bit_files_at_the_depth_that_it_was_given(start, model, detector):
    thermal = cv2.imencode(".png", picture().astype(np.uint16) + 7000)[1].tobytes()

    refused = start().post("/detect", content=thermal)
    reply = start(model, depth="7000:7255").post("/detect", content=thermal)

    assert (refused.status_code, "--depth" in refused.text) == (400, True)
    assert_reply_is(reply, detector(picture()))
