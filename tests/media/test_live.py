"""Live sources, served on loopback."""

import logging
import threading
import time
from contextlib import closing
from itertools import islice, pairwise

import pytest

from tests.media.cameras import RATE, closed_port, mjpeg_camera, rtsp_camera, web_server
from tests.media.clips import number_in, small_onnx, write_clip
from tests.support import assert_same_boxes
from yoloship import Detector, stream
from yoloship.media import live

both_kinds = pytest.mark.parametrize("make_camera", [rtsp_camera, mjpeg_camera])


@pytest.fixture(scope="module")
def detector():
    with Detector(small_onnx()) as detector:
        yield detector


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    monkeypatch.setattr(live, "FIRST_RETRY", 0.01)
    monkeypatch.setattr(live, "LONGEST_RETRY", 0.08)
    monkeypatch.setenv("no_proxy", "*")


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def waits(caplog):
    return [record.args[2] for record in caplog.records if "reconnecting in" in record.msg]


@both_kinds
def test_detection_resumes_after_the_camera_is_stopped_and_restarted(detector, make_camera, caplog):
    with make_camera() as camera, closing(stream(detector, camera.url())) as results:
        before = list(islice(results, 5))
        camera.stop()
        wait_until(lambda: len(waits(caplog)) >= 5)
        camera.size, camera.sent = (144, 80), 2000
        camera.start()
        after = list(islice((each for each in results if each.found.width == 144), 5))

    assert waits(caplog)[:5] == [0.01, 0.02, 0.04, 0.08, 0.08]
    assert all(number_in(each.pixels) >= 2000 for each in after)
    assert all(a.index < b.index and a.time <= b.time for a, b in pairwise(before + after))
    assert after[0].time - before[-1].time > 0.15  # the outage shows in the timing
    assert len(after[-1].found) > 0
    assert_same_boxes(after[-1].found, detector(after[-1].pixels))


@both_kinds
def test_a_slow_reader_gets_the_newest_frame_and_a_count_of_the_dropped(
    detector, make_camera, monkeypatch
):
    arrived, offer = [], live._Feed._offer
    monkeypatch.setattr(live._Feed, "_offer", lambda *a: (offer(*a), arrived.append(a[1].number)))
    with make_camera() as camera, closing(stream(detector, camera.url())) as results:
        first = next(results)
        wait_until(lambda: len(arrived) > first.index + 40)
        newest = arrived[-1]
        second = next(results)

    assert second.index >= newest
    assert number_in(second.pixels) - number_in(first.pixels) == second.index - first.index
    assert second.dropped == second.index - 1


def test_a_camera_that_falls_silent_is_reconnected(detector, monkeypatch, caplog):
    monkeypatch.setattr(live, "TIMEOUT", 1.0)
    with mjpeg_camera() as camera, closing(stream(detector, camera.url())) as results:
        next(results)
        camera.silent = True
        wait_until(lambda: camera.connections > 1)
        camera.sent, camera.silent = 2000, False

        assert any(number_in(each.pixels) >= 2000 for each in islice(results, 5))
    assert "no data for 1 s; reconnecting" in caplog.text


def test_an_rtsp_stream_keeps_the_timing_of_its_camera(detector):
    with rtsp_camera() as camera, closing(stream(detector, camera.url())) as results:
        seen = list(islice(results, 1, 6))  # FFmpeg gives the very first frame no timestamp

    for one, other in pairwise(seen):
        assert other.time - one.time == pytest.approx((other.index - one.index) / RATE)


def test_cameras_run_together_and_one_that_is_absent_does_not_stop_the_rest(detector):
    with rtsp_camera() as one, mjpeg_camera() as other, closed_port() as port:
        sources, errors = set(), []
        urls = [one.url(), f"rtsp://127.0.0.1:{port}/live", other.url()]
        for result in islice(stream(detector, urls), 3000):
            sources.add(result.source)
            errors += [str(result.error)] * (result.found is None)
            if len(sources) == 3:
                break

    assert sources == {url.removesuffix("/live") for url in urls}
    assert errors == [f"rtsp://127.0.0.1:{port}: gave no picture: Connection refused."]
    wait_until(lambda: not any(each.name.startswith("yoloship ") for each in threading.enumerate()))


def test_a_camera_that_is_not_there_is_a_clear_error(detector):
    (result,) = stream(detector, 999)

    assert str(result.error).startswith("camera:999: gave no picture: ")


def test_a_password_opens_the_camera_and_appears_nowhere(detector, caplog):
    caplog.set_level(logging.DEBUG)
    with rtsp_camera() as camera:
        camera.login = "admin:s3cr@t"
        with closing(stream(detector, camera.url("admin:s3cr%40t"))) as results:
            opened = next(results)
        (refused,) = stream(detector, camera.url("admin:s3cr-wrong"))

    assert opened.found is not None
    assert "401 Unauthorized" in str(refused.error)
    assert refused.error.__context__ is None
    assert "s3cr" not in f"{opened} {opened.to_dict()} {refused} {refused.to_dict()} {caplog.text}"


def test_a_file_on_a_web_server_loses_no_frame_and_ends(detector, tmp_path):
    content = write_clip(tmp_path / "clip.mkv", 200).read_bytes()
    with web_server(content) as whole, web_server(content[:-2000], len(content)) as cut:
        numbers = [number_in(each.pixels) for each in stream(detector, whole.url())]
        *_, last = stream(detector, cut.url())

    assert numbers == list(range(200))
    assert "not all of it was read" in str(last.error)


def test_fragmented_mp4_of_unknown_size_is_live_though_it_states_a_length(detector, tmp_path):
    clip = write_clip(
        tmp_path / "a.mp4", container_options={"movflags": "frag_keyframe+empty_moov"}
    )
    with web_server(clip.read_bytes(), 0) as server:
        results = list(islice(stream(detector, server.url()), 13))

    assert [each.error for each in results] == [None] * 13
    assert server.connections > 1


def test_a_server_cannot_name_local_files_or_other_hosts(detector, tmp_path):
    private = write_clip(tmp_path / "private.ts")
    with web_server(private.read_bytes()) as other:
        for target in (f"file:{private}", f"{other.url()}.ts"):
            hls = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{target}\n#EXT-X-ENDLIST\n"
            with web_server(hls.encode()) as server:
                (result,) = stream(detector, f"{server.url()}.m3u8")
            assert "playlists such as HLS are not" in str(result.error)

    assert other.connections == 0
