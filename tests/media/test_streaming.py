"""`stream`, and the threads around the detector."""

import sys
import threading
from contextlib import closing

import pytest
from PIL import Image

from tests.media.clips import decoded, picture, small_onnx, write_clip
from tests.support import assert_same_boxes
from yoloship import Detector, stream
from yoloship.threads import Backlog, ahead


@pytest.fixture(scope="module")
def detector():
    with Detector(small_onnx()) as detector:
        yield detector


def test_a_stream_gives_the_boxes_of_a_plain_loop_in_full_batches(detector, tmp_path, monkeypatch):
    clip = write_clip(tmp_path / "clip.mp4", 10)
    expected = [detector(pixels, conf=0.3) for _, pixels in decoded(clip)]
    sizes, detect = [], detector.detect
    monkeypatch.setattr(detector, "detect", lambda *a: sizes.append(len(a[0])) or detect(*a))

    results = list(stream(detector, clip, conf=0.3))

    assert sizes == [4, 4, 2]
    for result, found in zip(results, expected, strict=True):
        assert len(found) > 0
        assert_same_boxes(result.found, found)


def test_bad_files_in_a_folder_cost_no_other_file_its_own_result(detector, tmp_path):
    for number in (0, 2, 5):
        Image.fromarray(picture(number, 90 + number)).save(tmp_path / f"{number}.png")
    (tmp_path / "1.jpg").write_bytes(b"no picture")
    (tmp_path / "3.mp4").write_bytes(b"no video")
    write_clip(tmp_path / "4.mp4", 2)

    results = list(stream(detector, tmp_path))

    assert [each.source[-5] for each in results] == list("0123445")
    assert [each.source[-5] for each in results if each.error] == list("13")
    for each in (results[0], results[2], results[6]):
        assert_same_boxes(each.found, detector(each.source))


def test_without_pyav_a_video_is_an_error_and_photos_still_run(detector, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    monkeypatch.delitem(sys.modules, "yoloship.media.video", raising=False)
    (tmp_path / "a.mp4").touch()
    Image.fromarray(picture(0)).save(tmp_path / "b.png")

    clip, photo = stream(detector, tmp_path)

    assert 'pip install ".[video]"' in str(clip.error)
    assert len(photo.found) > 0


def test_leaving_the_loop_ends_the_threads(detector, tmp_path):
    clip, before = write_clip(tmp_path / "clip.mp4", 50), set(threading.enumerate())

    for _ in stream(detector, clip):
        assert set(threading.enumerate()) > before
        break

    assert set(threading.enumerate()) <= before


def test_items_are_made_while_the_reader_works_but_only_so_far_ahead():
    made, third = [], threading.Event()

    def items():
        for number in range(100):
            made.append(number)
            if number == 2:
                third.set()
            yield number

    with closing(ahead(items(), 2)) as early:
        assert next(early) == 0
        assert third.wait(30)

    assert made == [0, 1, 2]


def test_a_backlog_keeps_order_and_passes_on_a_failure():
    done = []
    with closing(Backlog(1, 3)) as backlog:
        for number in range(50):
            backlog.add(done.append, number)
            assert len(done) > number - 3
    assert done == list(range(50))

    with pytest.raises(ValueError, match="not in list"), closing(Backlog(1, 3)) as backlog:
        backlog.add(done.remove, -1)
