"""Reading and writing video files."""

import os
from contextlib import closing
from fractions import Fraction

import av
import numpy as np
import pytest

from tests.media.cameras import web_server
from tests.media.clips import decoded, number_in, picture, write_clip
from yoloship.media import video
from yoloship.media.writer import VideoWriter

UNEVEN = [0, 0.04, 0.05, 0.3, 0.333, 1.5, 1.54, 1.6]


def read(path, size=5):
    return [frame for batch in video.read_video(path, size) for frame in batch]


def rewrite(source, target):
    with closing(VideoWriter(target, source)) as writer:
        for frame in read(source):
            writer.write(frame.pixels, frame.time)
    return target


def difference(a, b):
    assert a.shape == b.shape
    return np.abs(a.astype(int) - b).mean()


@pytest.mark.parametrize(
    ("name", "how"),
    [
        *((f"clip.{suffix}", {}) for suffix in ("mp4", "mov", "mkv", "ts", "flv", "h264")),
        ("clip.avi", {"codec": "mpeg4", "options": {}}),
        ("b-frames.avi", {"codec": "mpeg4", "options": {"bf": "2"}}),
        ("clip.webm", {"codec": "libvpx-vp9", "options": {"deadline": "realtime"}}),
        ("vidéo 100%d: 猫.mp4", {}),
    ],
)
def test_a_file_gives_every_frame_once_and_in_order(tmp_path, name, how):
    clip = write_clip(tmp_path / name, 23, **how)

    given = picture(7)
    for frames in read(clip), read(rewrite(clip, tmp_path / "again.mp4")):
        assert [frame.error for frame in frames] == [None] * 23
        assert [number_in(frame.pixels) for frame in frames] == list(range(23))
        assert [frame.index for frame in frames] == list(range(23))
        assert [frame.time for frame in frames] == pytest.approx(np.arange(23) / 25, abs=1e-3)
        assert difference(frames[7].pixels, given) < 3
        given = frames[7].pixels


def test_a_title_that_is_not_utf8_does_no_harm(tmp_path):
    clip = write_clip(
        tmp_path / "a.mkv", prepare=lambda v: v.container.metadata.update(title="cafe")
    )
    clip.write_bytes(clip.read_bytes().replace(b"cafe", b"caf\xe9"))

    assert [frame.error for frame in read(clip)] == [None] * 12


def test_a_variable_frame_rate_survives_reading_and_writing(tmp_path):
    clip = write_clip(tmp_path / "clip.mkv", UNEVEN)

    assert [frame.time for frame in read(clip)] == pytest.approx(UNEVEN)
    assert [time for time, _ in decoded(rewrite(clip, tmp_path / "a.mp4"))] == pytest.approx(UNEVEN)


def test_the_written_video_has_the_rate_and_length_of_its_source(tmp_path):
    with av.open(rewrite(write_clip(tmp_path / "clip.mkv", 50), tmp_path / "out.mp4")) as written:
        assert written.streams.video[0].average_rate == 25
        assert written.duration == 2 * av.time_base


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize("mirrored", [False, True])
def test_a_phone_video_is_upright(tmp_path, degrees, mirrored):
    clip = write_clip(
        tmp_path / "phone.mp4",
        2,
        prepare=lambda stream: stream.set_display_rotation(degrees, hflip=mirrored),
    )
    shown = np.rot90(picture(1), degrees // 90)[:, :: -1 if mirrored else 1]

    assert difference(upright := read(clip)[1].pixels, shown) < 3
    assert difference(read(rewrite(clip, tmp_path / "out.mp4"))[1].pixels, upright) < 3


def test_pixels_that_are_not_square_are_stretched_as_a_player_does(tmp_path):
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    frames = read(write_clip(tmp_path / "dvd.mp4", 6, prepare=widen))

    assert frames[5].pixels.shape == (64, 192, 3)
    assert number_in(frames[5].pixels) == 5


def test_an_odd_size_is_read_as_it_is_and_written_one_pixel_larger(tmp_path):
    clip = write_clip(tmp_path / "odd.mp4", 4, (97, 65))

    assert difference(read(clip)[3].pixels, picture(3, 97, 65)) < 3
    written = decoded(rewrite(clip, tmp_path / "out.mp4"))[3][1]
    assert written.shape == (66, 98, 3)
    assert difference(written[:65, :97], picture(3, 97, 65)) < 4


def test_written_colours_are_the_colours_given(tmp_path):
    colours = [(0, 0, 255), (0, 255, 0), (255, 0, 0), (0, 0, 0), (255, 255, 255)]
    with closing(VideoWriter(tmp_path / "out.mp4")) as writer:
        for index, colour in enumerate(colours):
            writer.write(np.full((32, 32, 3), colour, np.uint8), index / 10)

    written = [frame.pixels[16, 16].astype(int) for frame in read(tmp_path / "out.mp4")]
    np.testing.assert_allclose(written, colours, atol=5)


@pytest.mark.parametrize("sound", [None, "aac"])
def test_joined_recordings_may_change_size_and_restart_their_clock(tmp_path, sound):
    wide = write_clip(tmp_path / "a.ts", 10, sound=sound)
    square = write_clip(tmp_path / "b.ts", 10, (128, 128), first=10, sound=sound)
    (joined := tmp_path / "joined.ts").write_bytes(wide.read_bytes() + square.read_bytes())

    frames = read(joined)
    assert [frame.error for frame in frames] == [None] * 20
    assert [number_in(frame.pixels) for frame in frames] == list(range(20))
    assert [frame.pixels.shape[:2] for frame in frames] == [(64, 96)] * 10 + [(128, 128)] * 10
    assert np.diff([frame.time for frame in frames]) == pytest.approx([0.04] * 19)
    last = decoded(rewrite(joined, tmp_path / "out.mp4"))[19][1]
    assert last[:, :14].max() < 16
    assert number_in(last[:, 16:80]) == 19


@pytest.mark.parametrize(
    ("name", "codec"), [("a.mp4", "aac"), ("a.ts", "aac"), ("a.mkv", "pcm_s16le")]
)
def test_sound_is_kept_and_stays_in_step(tmp_path, name, codec):
    def tone(path):
        with av.open(path) as source:
            parts = list(source.decode(audio=0))
        wave = np.concatenate([part.to_ndarray()[0] for part in parts]).astype(float)
        rate, loud = parts[0].sample_rate, np.flatnonzero(abs(wave) > abs(wave).max() / 2)
        pitch = np.abs(np.fft.rfft(wave)).argmax() * rate / len(wave)
        return pitch, parts[0].time + loud[[0, -1]] / rate - decoded(path)[0][0]

    clip = write_clip(tmp_path / name, 50, sound=codec)
    pitch, span = tone(rewrite(clip, tmp_path / "out.mp4"))

    assert pitch == pytest.approx(440, abs=2)
    assert span == pytest.approx(tone(clip)[1], abs=0.02)


@pytest.mark.parametrize(
    ("name", "how"),
    [
        ("clip.mp4", {"container_options": {"movflags": "faststart"}}),
        ("clip.mkv", {}),
        ("clip.avi", {"codec": "mpeg4", "options": {}}),
    ],
)
def test_a_truncated_file_gives_the_frames_that_it_has_and_then_says_so(tmp_path, name, how):
    clip = write_clip(tmp_path / name, 200, **how)
    os.truncate(clip, clip.stat().st_size * 7 // 10)

    *frames, last = read(clip)

    assert 20 < len(frames) < 200
    assert [number_in(frame.pixels) for frame in frames[:20]] == list(range(20))
    assert f"{clip}: " in str(last.error)
    assert "cut short" in str(last.error)
    assert f"{len(frames)} frames were read" in str(last.error)


def test_damage_in_the_middle_costs_only_the_frames_near_it(tmp_path):
    clip = write_clip(tmp_path / "clip.mp4", 60, options={"g": "10", "bf": "0"})
    with av.open(clip) as source:
        place = list(source.demux())[25].pos
    with clip.open("r+b") as file:
        file.seek(place)
        file.write(b"\xff" * 8)

    *frames, last = read(clip)

    assert [number_in(frame.pixels) for frame in frames[-30:]] == list(range(30, 60))
    assert "damaged" in str(last.error)


@pytest.mark.parametrize("content", ["empty", "text", "no index"])
def test_a_file_that_is_no_video_is_one_error(tmp_path, content):
    whole = write_clip(clip := tmp_path / "clip.mp4").read_bytes()
    clip.write_bytes({"empty": b"", "text": b"hello" * 99, "no index": whole[:900]}[content])

    (frame,) = read(clip)

    assert str(frame.error).startswith(f"{clip}: not a video")


def test_sound_alone_is_an_error(tmp_path):
    with av.open(song := tmp_path / "song.mp4", "w") as output:
        track = output.add_stream("aac", 16_000, layout="mono")
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 4096), np.int16), "s16", "mono")
        silence.sample_rate = 16_000
        output.mux(track.encode(silence) + track.encode(None))

    assert [str(frame.error) for frame in read(song)] == [f"{song}: holds no video."]


@pytest.mark.parametrize("name", ["list.mp4", "list.m3u8"])
@pytest.mark.parametrize("kind", ["concat", "hls of a file", "hls of a host"])
def test_a_playlist_is_not_followed_whatever_its_name(tmp_path, name, kind):
    private = write_clip(tmp_path / "private.ts")
    with web_server(private.read_bytes()) as server:
        target = f"{server.url()}.ts" if kind == "hls of a host" else private.name
        hls = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{target}\n#EXT-X-ENDLIST\n"
        concat = f"ffconcat version 1.0\nfile {target}\n"
        (playlist := tmp_path / name).write_text(concat if kind == "concat" else hls)

        (frame,) = read(playlist)

    assert "Playlists are not followed" in str(frame.error)
    assert server.connections == 0


def test_frames_over_the_pixel_limit_are_not_decoded(tmp_path, monkeypatch):
    monkeypatch.setitem(video.LIMITS, "max_pixels", "1000")

    (frame,) = read(write_clip(tmp_path / "clip.mp4"))

    assert "no frame could be read" in str(frame.error)


def test_large_frames_come_in_smaller_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(video, "BATCH_BYTES", 3 * picture(0).nbytes)

    assert [len(each) for each in video.read_video(write_clip(tmp_path / "a.mp4"), 32)] == [3] * 4
