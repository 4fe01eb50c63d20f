"""Starting and stopping."""

import inspect
import re
import signal
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack

import httpx
import pytest

from tests.serve.support import assert_reply_is, metric, occupy, post_later, send_raw, wait_until
from yoloship import Detector
from yoloship.cli.serve import command
from yoloship.serve import serve, serving


def test_stopping_finishes_the_accepted_requests_and_leaves_no_thread(held, detector, jpegs):
    before, stack = set(threading.enumerate()), ExitStack()
    url = stack.enter_context(serving({"pets": held}, port=0))
    with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
        replies = [occupy(client, held, jpegs[0]), *(post_later(client, j) for j in jpegs[1:6])]
        wait_until(lambda: metric(client, "yoloship_queued_requests") == 6)
        with socket.create_connection((client.base_url.host, client.base_url.port), 30) as idle:
            assert client.get("/v2/health/ready").status_code == 200
            (stopping := threading.Thread(target=stack.close)).start()
            assert idle.recv(1) == b""  # the server has begun to stop

        held.release()

        for reply, jpeg in zip(replies, jpegs[:6], strict=True):
            assert_reply_is(reply.result(), detector(jpeg))
    stopping.join()
    wait_until(lambda: set(threading.enumerate()) <= before)


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_the_command_needs_no_torch_and_ends_cleanly_on_a_signal(model, jpegs, stop):
    program = "import sys; sys.modules['torch'] = None; import yoloship.cli.main as m; m.main()"
    arguments = [sys.executable, "-c", program, "serve", model, "--port", "0"]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = next(line for line in process.stderr if line.startswith("Serving pets"))
            url = re.search(r"http://127\.0\.0\.1:\d+", line)[0]
            client = httpx.Client(base_url=url, trust_env=False)
            with client, send_raw(client, jpegs[0][:100], length=len(jpegs[0])) as uploading:
                wait_until(lambda: metric(client, "yoloship_queued_requests") == 1)
                process.send_signal(stop)
                assert process.stderr.readline() == "Finishing accepted requests.\n"
                uploading.sendall(jpegs[0][100:])
                assert uploading.recv(99).startswith(b"HTTP/1.1 200")
            assert (process.wait(30), process.stderr.read()) == (0, "")
        finally:
            process.kill()


def test_a_mistake_at_the_start_is_one_clear_line(cli, model, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        cases = {
            (model, "--port", taken.getsockname()[1]): "Change --host or --port",
            (model, "--port", 70_000): "0 to 65535",
            (model, "--host", "0.0.0.0"): "--no-auth",
            (model, "--max-queue", 0): "max_queue must be over 0",
            (model, model, "--port", 0): "Two models are named 'pets'",
            (f"={model}", "--port", 0): "cannot name a model",
            (model, f"b={model}", "--names", "a.txt", "--port", 0): "--names describes one model",
            (tmp_path / "absent.onnx", "--port", 0): "absent.onnx",
        }
        for arguments, words in cases.items():
            code, _, error = cli("serve", *arguments)
            assert (code, words in error, error.count("\n")) == (1, True, 1), error


def test_the_command_and_the_function_take_the_same_arguments():
    def defaults(function):
        return {name: each.default for name, each in inspect.signature(function).parameters.items()}

    taken = defaults(Detector) | defaults(serve)
    del taken["model"], taken["model_options"]

    assert defaults(command) == taken
