"""What users name as a source."""

import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from yoloship.errors import ImageError
from yoloship.media.addresses import parse_live
from yoloship.media.sources import find_sources, read_batches
from yoloship.threads import helper_threads


def test_a_folder_gives_its_images_and_videos_in_order_and_nothing_hidden(tmp_path):
    wanted = ["a.JPG", "b.mp4", "sub/c.png"]
    for name in [*wanted, "notes.txt", "._a.jpg", ".cache/d.jpg"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()

    found = find_sources([tmp_path, tmp_path / "b.mp4"])

    assert [file.path for file in found] == [tmp_path / name for name in wanted]
    assert [file.is_video for file in found] == [False, True, False]


def test_a_missing_file_an_empty_folder_and_an_array_are_errors(tmp_path):
    for source, message in [
        (tmp_path / "gone.jpg", r"gone\.jpg: no such file"),
        ("", "no such file"),
        (tmp_path, "holds no images or videos"),
        ([np.zeros((4, 4, 3), np.uint8)], "Detector itself"),
    ]:
        with pytest.raises(ImageError, match=message):
            find_sources(source)


def test_digits_name_a_camera_unless_they_name_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("2024").mkdir()
    Path("2024/a.jpg").touch()

    found = find_sources(["2024", "7", 2024])

    assert list(map(str, found)) == [str(Path("2024/a.jpg")), "camera:7", "camera:2024"]


@pytest.mark.parametrize(
    ("text", "platform", "driver", "address"),
    [
        ("2", "linux", "v4l2", "/dev/video2"),
        ("/dev/v4l/by-id/usb-cam", "linux", "v4l2", "/dev/v4l/by-id/usb-cam"),
        ("0", "darwin", "avfoundation", "0"),
        ("camera:USB Camera", "win32", "dshow", "video=USB Camera"),
    ],
)
def test_a_camera_gets_the_driver_of_its_system(text, platform, driver, address):
    camera = parse_live(text, platform)

    assert (camera.driver, camera.address) == (driver, address)


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("rtsp://admin:secret@127.0.0.1:554/a", "rtsp://127.0.0.1:554"),
        ("rtsp://admin:se@secret@[::1]/a", "rtsp://[::1]"),
        ("rtsp://127.0.0.1/user=admin&password=secret", "rtsp://127.0.0.1"),
        ("http://127.0.0.1?token=secret", "http://127.0.0.1"),
        ("rtsp://admin:secret/1@127.0.0.1/a", "rtsp://hidden"),
        ("http://127.0.0.1/a?password=1@secret", "http://hidden"),
    ],
)
def test_a_stream_is_named_without_its_secrets(url, name):
    (source,) = find_sources(url)

    assert (str(source), source.address) == (name, url)
    assert "secret" not in repr(source)


@pytest.mark.parametrize(
    "text", ["admin:secret@127.0.0.1/a", "rstp://admin:secret@127.0.0.1", "file:///secret.mp4"]
)
def test_a_mistyped_url_is_refused_without_being_quoted(text):
    with pytest.raises(ImageError) as caught:
        find_sources(text)

    assert "secret" not in str(caught.value)


def test_streams_of_one_host_are_numbered_in_the_order_given():
    found = find_sources([f"rtsp://127.0.0.1/{channel}" for channel in "abba"])

    assert list(map(str, found)) == ["rtsp://127.0.0.1", "rtsp://127.0.0.1#2"]


def test_images_are_read_only_a_little_ahead(tmp_path):
    Image.new("RGB", (4, 4)).save(path := tmp_path / "a.png")
    paths = iter([path] * 1000)

    assert len(next(read_batches(paths, 4))) == 4
    assert 1000 - len(list(paths)) < 8 + helper_threads()


def test_a_folder_gives_whatever_the_detector_reads_and_counts_the_rest(tmp_path, caplog):
    kinds = {"a.gif": "GIF", "b.pgm": "PPM", "c.JFIF": "JPEG", "d.avif": "AVIF", "e": "PNG"}
    kinds |= {"f.jpg_large": "JPEG"}
    for name, kind in (kinds | {"g.nef": "TIFF", ".h.jpg": "JPEG"}).items():
        Image.new("L", (4, 4)).save(tmp_path / name, kind)
    for name in "a.txt", "b.txt", "c.heic":
        (tmp_path / name).write_text("P1 is a name\n")
    (tmp_path / "elsewhere").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "pipe")

    found = [file.path for file in find_sources(tmp_path)]

    assert [path.name for path in found] == list(kinds)
    assert [frame.error for frame in next(read_batches(found, 9))] == [None] * 6
    counts = "2 .txt, 1 hidden, 1 linked folder, 1 .heic, 1 .nef, 1 without a suffix"
    assert caplog.messages == [f"{tmp_path}: found 6 to read, and passed over 7 ({counts})."]
