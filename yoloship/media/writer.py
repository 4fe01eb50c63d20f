"""Write pictures as H.264 in MP4, each at its own time, with the sound of their source."""

import logging
import os
import struct
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np
from av.container import InputContainer, OutputContainer
from av.video.reformatter import ColorRange
from PIL import Image, ImageOps

from yoloship.errors import YoloshipError
from yoloship.media.video import Decoder, open_file, start_seconds
from yoloship.runtime.images import Pixels

LIVE_TICK, LIVE_RATE = Fraction(1, 90_000), 25
ENCODER, QUALITY = "libx264", {"preset": "veryfast", "crf": "21"}
BT601, BT709 = 6, 1  # FFmpeg's codes
SOUND_RATE = 48_000
# Fragments keep the index of an endless recording out of memory. One reaches the file each second
# (in microseconds), and all before it plays even if the recording is never closed.
FRAGMENTED = {
    "movflags": "frag_keyframe+delay_moov",
    "frag_duration": "1000000",
    "flush_packets": "1",
}

log = logging.getLogger(__name__)


class VideoWriter:
    """The first picture sets the size; one of another size is fitted into it.

    `source` is the video file that the pictures come from, or None for a live source.
    """

    def __init__(self, path: Path, source: Path | None = None) -> None:
        self._path, self._source = path, source
        self._stack = ExitStack()
        self._output: OutputContainer | None = None
        self._sound: _Sound | None = None
        self._tick, self._rate = LIVE_TICK, Fraction(LIVE_RATE)
        self._last = -1  # in ticks

    def write(self, pixels: Pixels, time: float) -> None:
        """Add a BGR picture that is shown from `time` seconds until the next one's."""
        try:
            output = self._output or self._start(pixels.shape[1], pixels.shape[0])
            # FFmpeg's own conversion is slower, and turns grey slightly green.
            planes = cv2.cvtColor(self._fitted(pixels), cv2.COLOR_BGR2YUV_I420)
            frame = av.VideoFrame.from_ndarray(np.asarray(planes, np.uint8), "yuv420p")
            frame.pts = self._last = max(self._last + 1, round(time / self._tick))
            frame.time_base = self._tick
            self._mux(output, frame)
            if self._sound:
                self._sound.copy_until(time + 1 / self._rate)
        except av.FFmpegError as error:
            raise self._explained(error) from None

    def close(self) -> None:
        try:
            with self._stack:
                if output := self._output:
                    self._output = None
                    self._mux(output, None)
                    if self._sound:
                        self._sound.finish()
        except av.FFmpegError as error:
            raise self._explained(error) from None

    def _start(self, width: int, height: int) -> OutputContainer:
        options = {"movflags": "faststart"} if self._source else dict(FRAGMENTED)
        if not self._source:
            self._stack.callback(_keep_whole_fragments, self._path)
        output = av.open(f"file:{self._path}", "w", "mp4", container_options=options)
        self._stack.enter_context(output)
        source = self._stack.enter_context(open_file(self._source)) if self._source else None
        if source:
            decoder = Decoder(source, str(self._source))
            self._tick = _fraction(decoder.stream.time_base or LIVE_TICK)
            self._rate = Fraction(1 / decoder.frame_seconds).limit_denominator(1001)
        if ENCODER not in av.codecs_available:
            raise YoloshipError(f"This build of FFmpeg has no {ENCODER}. Install PyAV's own wheel.")
        self._video: Any = output.add_stream(ENCODER, self._rate, options=dict(QUALITY))
        self._size = width, height
        codec: Any = self._video.codec_context
        # Most players take only 4:2:0, which has no odd sizes.
        codec.width, codec.height = width + width % 2, height + height % 2
        codec.pix_fmt, codec.thread_type = "yuv420p", "AUTO"
        codec.colorspace = BT601  # OpenCV's matrix
        codec.color_primaries = codec.color_trc = BT709
        codec.color_range = ColorRange.MPEG
        codec.time_base = self._video.time_base = self._tick
        if source and source.streams.audio and source.streams.audio[0].codec_context:
            self._sound = _Sound(source, output, str(self._source))
        self._output = output
        return output

    def _fitted(self, pixels: Pixels) -> Pixels:
        width, height = self._size
        if pixels.shape[:2] != (height, width):
            fitted = ImageOps.pad(Image.fromarray(pixels), self._size, Image.Resampling.BILINEAR)
            pixels = np.array(fitted)
        if width % 2 or height % 2:
            padded = cv2.copyMakeBorder(pixels, 0, height % 2, 0, width % 2, cv2.BORDER_REPLICATE)
            pixels = np.asarray(padded, np.uint8)
        return pixels

    def _mux(self, output: OutputContainer, frame: av.VideoFrame | None) -> None:
        for packet in self._video.encode(frame):
            # MP4 takes the length of the last frame alone from this.
            packet.duration = max(1, round(1 / (self._rate * self._tick)))
            output.mux(packet)

    def _explained(self, error: av.FFmpegError) -> Exception:
        return OSError(error.errno, error.strerror, str(self._path))


class _Sound:
    """The first audio track: copied if it is AAC, else converted to it, as every player has it."""

    def __init__(self, source: InputContainer, output: OutputContainer, name: str) -> None:
        track = source.streams.audio[0]
        self._output, self._name = output, name
        self._start = start_seconds(source)
        self._packets: Iterator[av.Packet] = source.demux(track)
        self._time = float("-inf")
        self._copied = track.codec_context.name == "aac"
        self._track: Any = (
            output.add_stream_from_template(track)
            if self._copied
            else output.add_stream("aac", SOUND_RATE, layout="stereo")
        )

    def copy_until(self, time: float) -> None:
        try:
            while self._time < time and (packet := next(self._packets, None)) is not None:
                self._add(packet)
        except (av.FFmpegError, ValueError) as error:
            if isinstance(error, OSError):
                raise
            log.warning("%s: its sound is damaged, and ends early in the drawing.", self._name)
            self._packets = iter(())

    def finish(self) -> None:
        if not self._copied:
            self._output.mux(self._track.encode(None))

    def _add(self, packet: av.Packet) -> None:
        if packet.pts is not None:
            stamp = packet.pts - round(self._start / _fraction(packet.time_base))
            if (time := float(stamp * packet.time_base)) <= self._time:
                raise ValueError("its clock runs backwards")
            packet.pts, packet.dts, self._time = stamp, stamp, time
        if not self._copied:
            for frame in packet.decode():
                self._output.mux(self._track.encode(frame))
        elif packet.pts is not None:
            packet.stream = self._track
            self._output.mux(packet)


def _keep_whole_fragments(path: Path) -> None:
    """Cut off what a full disk left of the last one. A file with none is no video, and goes."""
    with suppress(FileNotFoundError):
        with path.open("r+b") as file:
            size, end, whole = file.seek(0, os.SEEK_END), 0, 0
            while end + 8 <= size:
                file.seek(end)
                length, kind = struct.unpack(">I4s", file.read(8))
                if length < 8 or (end := end + length) > size:
                    break
                if kind in (b"mdat", b"mfra"):  # a fragment's pictures, and the closing index
                    whole = end
            file.truncate(whole)
        if not whole:
            path.unlink()


def _fraction(value: Any) -> Fraction:
    return Fraction(value.numerator, value.denominator)
