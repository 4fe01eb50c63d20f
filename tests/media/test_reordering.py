"""B-frames in files that stamp their frames in the order of decoding."""

from fractions import Fraction

import av
import numpy as np
import pytest

from tests.media.cameras import web_server
from tests.media.clips import decoded, number_in, picture
from tests.media.test_video import read, rewrite
from yoloship.media.live import read_live
from yoloship.media.sources import find_sources


def write_misstamped(path, ticks, b_frames=3, lose=None):
    """Packet k is stamped `ticks[k]` tenths of a second, whichever picture it holds."""
    options = {"x264-params": f"bframes={b_frames}:b-adapt=0:scenecut=0:keyint=30"}
    with av.open(str(path), "w") as output:
        video = output.add_stream("libx264", 10, options=options)
        video.codec_context.width, video.codec_context.height, packets = 96, 64, []
        for number in range(len(ticks)):
            frame = av.VideoFrame.from_ndarray(picture(number), "bgr24")
            frame.pts, frame.time_base = number, Fraction(1, 10)
            packets += video.encode(frame)
        packets += video.encode(None)
        assert [each.pts for each in packets] != list(range(len(ticks)))
        for tick, packet in zip(ticks, packets, strict=True):
            if packet.pts != lose:
                packet.pts = packet.dts = tick
                output.mux(packet)
    return path


def test_a_real_avi_gives_40_frames_over_4_seconds(shared, tmp_path):
    clip = shared / "cases/video/h264-b-frames.avi"

    drawn = decoded(rewrite(clip, tmp_path / "out.mp4"))

    assert [frame.time for frame in read(clip)] == pytest.approx(np.arange(40) / 10)
    assert [time for time, _ in drawn] == pytest.approx(np.arange(40) / 10)


@pytest.mark.parametrize("suffix", ["avi", "mkv", "mp4"])
@pytest.mark.parametrize("b_frames", [1, 3, 16])
@pytest.mark.parametrize("ticks", [range(50), [*range(21), *range(40, 69)]], ids=["even", "pause"])
def test_reordered_frames_keep_their_times(tmp_path, suffix, b_frames, ticks):
    frames = read(write_misstamped(tmp_path / f"clip.{suffix}", ticks, b_frames))

    assert [number_in(frame.pixels) for frame in frames] == list(range(50))
    assert [frame.time for frame in frames] == pytest.approx(np.array(ticks) / 10)


def test_a_missing_frame_shifts_no_later_one(tmp_path):
    frames = read(write_misstamped(tmp_path / "clip.avi", range(50), lose=5))

    assert [frame.time for frame in frames[10:49]] == pytest.approx(np.arange(11, 50) / 10)


def test_a_file_on_a_web_server_keeps_its_times_too(tmp_path):
    with web_server(write_misstamped(tmp_path / "a.mkv", range(30)).read_bytes()) as server:
        frames = [frame for batch in read_live(find_sources(server.url())) for frame in batch]

    assert [frame.time for frame in frames] == pytest.approx(np.arange(30) / 10)
