"""Batching, the queue's limits, and clients that misbehave beside ones that do not."""

import gc
import gzip
import sys
import tracemalloc
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from benchmarks.serving import Clients, server
from tests.serve.support import (
    Held,
    assert_reply_is,
    encoded,
    metric,
    occupy,
    png_declaring,
    post_later,
    send_raw,
    wait_until,
)
from yoloship.artefact.manifest import BatchRange
from yoloship.runtime.images import load_image
from yoloship.serve import body
from yoloship.serve.batcher import Batcher, batch_size
from yoloship.threads import usable_cores


def wait_for_requests(client, count):
    wait_until(lambda: metric(client, "yoloship_queued_requests") == count)


def ready(detector, count):
    """Wait until so many images are decoded and ready for a detector's next batch."""
    (batcher,) = (o for o in gc.get_objects() if type(o) is Batcher and o.detector is detector)
    wait_until(lambda: len(batcher._ready) == count)


def test_under_32_clients_each_gets_its_own_images_boxes_at_its_own_settings(
    client, detector, jpegs
):
    choices = [{}, {"conf": 0.5}, {"iou": 0.2, "agnostic": True}, {"max_detections": 3}]
    work = [(jpegs[index % 32], choices[index // 3 % 4]) for index in range(160)]

    with ThreadPoolExecutor(32) as pool:
        replies = pool.map(lambda job: client.post("/detect", content=job[0], params=job[1]), work)

    for reply, (jpeg, settings) in zip(replies, work, strict=True):
        assert_reply_is(reply, detector(jpeg, **settings))


def test_a_lone_request_runs_alone_and_those_that_wait_are_batched_by_settings(
    start, held, detector, jpegs
):
    client = start({"pets": held})
    occupy(client, held, jpegs[0])
    confs = dict.fromkeys(range(1, 5), 0.3) | dict.fromkeys((5, 6), 0.6)
    replies = {index: post_later(client, jpegs[index], conf=conf) for index, conf in confs.items()}
    ready(held, 6)

    held.release()

    for index, reply in replies.items():
        assert_reply_is(reply.result(), detector(jpegs[index], conf=confs[index]))
    assert sorted(map(sorted, held.batches)) == [[120], [121, 122, 123, 124], [125, 126]]


def test_batches_take_few_sizes_and_fill_what_a_model_would_pad():
    def sizes(batch):
        return [batch_size(count, BatchRange.parse(batch)) for count in range(1, 9)]

    assert sizes("1:4:6") == [1, 2, 2, 4, 4, 6, 6, 6]
    assert sizes("6") == [1, 2, 3, 4, 5, 6, 6, 6]
    assert sizes("5:8:16") == [1, 2, 3, 4, 5, 5, 5, 8]


def test_bad_requests_and_departed_clients_do_not_harm_the_batch(
    start, held, detector, jpegs, caplog
):
    client = start({"pets": held}, max_body_mb=0.1)
    occupy(client, held, jpegs[0])
    good = [post_later(client, jpeg) for jpeg in jpegs[1:4]]
    with send_raw(client, jpegs[9]), send_raw(client, jpegs[10][:99], length=5000):
        ready(held, 4)
        wait_for_requests(client, 6)
    wait_for_requests(client, 5)  # the whole one keeps its place until its image is dropped
    wrong_shape = {"inputs": [{"name": "bgr", "datatype": "UINT8", "shape": [1], "data": [0]}]}
    refused = [
        client.post("/detect", content=jpegs[4][:700]),
        client.post("/detect", content=bytes(200_000)),
        client.post("/detect", content=png_declaring(60_000, 60_000)),
        client.post("/v2/models/pets/infer", json=wrong_shape),
    ]

    held.release()

    assert [reply.status_code for reply in refused] == [400, 413, 413, 400]
    for reply, jpeg in zip(good, jpegs[1:4], strict=True):
        assert_reply_is(reply.result(), detector(jpeg))
    assert sorted(held.batches[1]) == [121, 122, 123]
    wait_for_requests(client, 0)
    assert len(held.batches) == 2
    assert metric(client, "yoloship_queued_bytes") == metric(client, "yoloship_decoded_pixels") == 0
    assert not [record for record in caplog.records if record.levelname != "INFO"]


def test_an_image_that_fails_in_the_model_fails_alone(start, held, detector, jpegs, caplog):
    client = start({"pets": held})
    held.fatal_width = 121
    occupy(client, held, jpegs[0])
    fatal, innocent = post_later(client, jpegs[1]), post_later(client, jpegs[2])
    ready(held, 2)

    held.release()

    assert fatal.result().status_code == 500
    assert_reply_is(innocent.result(), detector(jpegs[2]))
    assert sorted(held.batches[1]) == [121, 122]
    assert "pets: The fp16 network gave NaN." in caplog.text


def test_past_the_queues_limit_the_reply_is_429_without_waiting_for_the_model(start, held, jpegs):
    client = start({"pets": held}, max_queue=2)
    accepted = [occupy(client, held, jpegs[0]), post_later(client, jpegs[1])]
    wait_for_requests(client, 2)

    refused = client.post("/detect", content=jpegs[2])

    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    assert client.get("/v2/health/live").status_code == 200
    held.release()
    assert [reply.result().status_code for reply in accepted] == [200, 200]
    assert client.post("/detect", content=jpegs[2]).status_code == 200


def test_the_queue_is_bounded_in_bytes_counted_after_decompression(start, held, jpegs):
    client = start({"pets": held}, max_body_mb=0.1)
    largest = jpegs[0].ljust(100_000, b"\0")
    accepted = [occupy(client, held, largest), *(post_later(client, largest) for _ in range(6))]
    accepted.append(post_later(client, largest[:60_000]))
    wait_until(lambda: metric(client, "yoloship_queued_bytes") == 760_000)

    packed = gzip.compress(largest)
    refused = client.post("/detect", content=packed, headers={"Content-Encoding": "gzip"})

    assert len(packed) < 40_000
    assert (refused.status_code, "800,000 bytes" in refused.text) == (429, True)
    held.release()
    assert {reply.result().status_code for reply in accepted} == {200}


def test_small_files_of_large_images_wait_undecoded(start, held):
    client = start({"pets": held}, max_megapixels=0.25)
    largest = encoded(Image.new("RGB", (500, 500)))
    replies = [occupy(client, held, largest), *(post_later(client, largest) for _ in range(7))]
    wait_for_requests(client, 8)
    ready(held, 1)

    assert metric(client, "yoloship_decoded_pixels") == 500_000
    held.release()
    assert {reply.result().status_code for reply in replies} == {200}
    assert max(map(len, held.batches)) <= 2


def test_an_oversized_body_is_refused_in_little_memory_however_it_is_sent(start):
    client, chunk = start(max_body_mb=1), bytes(100_000)
    bomb, zipped = gzip.compress(bytes(50_000_000), 1), {"Content-Encoding": "gzip"}
    tracemalloc.start()
    try:
        replies = [
            client.post("/detect", content=(chunk for _ in range(300))),
            *(client.post("/detect", content=bomb, headers=zipped) for _ in range(20)),
        ]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

    assert {reply.status_code for reply in replies} == {413}
    assert peak < 10_000_000
    with send_raw(client, b"", "Expect: 100-continue", length=10**12) as connection:
        assert connection.recv(99).startswith(b"HTTP/1.1 413")


def test_refused_requests_free_their_memory_without_the_garbage_collector(start, jpegs):
    client, padding = start(), bytes(500_000)
    declared = {"Inference-Header-Content-Length": "2"}
    gc.disable()
    tracemalloc.start()
    try:
        for _ in range(10):
            assert client.post("/detect", content=iter([jpegs[0][:3], padding])).is_client_error
            assert client.post("/detect?conf=2", content=iter([padding])).is_client_error
            infer = client.post("/v2/models/pets/infer", content=iter([padding]), headers=declared)
            assert infer.is_client_error
        kept = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
        gc.enable()

    assert kept < 5 * len(padding)


def test_a_client_that_closes_after_each_request_can_still_read_its_refusal(start):
    url = f"{start(max_body_mb=1).base_url}/detect"
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    with pytest.raises(urllib.error.HTTPError, match="413") as refusal:
        opener.open(url, bytes(30_000_000))
    refusal.value.close()


def test_a_stalled_upload_loses_its_place(start, jpegs, monkeypatch):
    client = start(max_queue=1)
    with monkeypatch.context() as patch:
        patch.setattr(body, "BODY_SECONDS", 0.05)
        with send_raw(client, b"\xff", length=100) as connection:
            assert connection.recv(99).startswith(b"HTTP/1.1 408")

    assert client.post("/detect", content=jpegs[0]).status_code == 200


def test_endless_headers_end_the_connection_but_many_requests_do_not(client):
    with pytest.raises(ConnectionError):
        send_raw(client, b"", "Padding: " + "x" * 30_000_000)
    for _ in range(5):
        assert client.get("/v2", headers={"Padding": "x" * 30_000}).status_code == 200


@pytest.mark.skipif(sys.platform != "linux", reason="reads the resident size from /proc")
def test_memory_is_flat_over_1500_requests(model, jpegs):
    with server(model) as port:
        clients = Clients(port, jpegs)
        clients.run(300)
        before = clients.resident_megabytes()
        clients.run(1500)

        kept_files = 1500 * min(map(len, jpegs)) / 1e6  # the smallest thing that could pile up
        assert clients.resident_megabytes() - before < kept_files / 2


@pytest.mark.skipif(usable_cores() < 2, reason="needs two cores")
def test_each_stream_takes_a_request_of_its_own(model, start, jpegs):
    with Held(model, threads=2) as held:
        client = start({"pets": held})
        held.hold()
        replies = []
        for count, jpeg in enumerate(jpegs[:2], 1):
            replies.append(post_later(client, jpeg))
            wait_until(lambda count=count: len(held.batches) == count)
        held.release()

        assert [reply.result().json() for reply in replies] == [
            held(load_image(j)).to_dict() for j in jpegs[:2]
        ]
