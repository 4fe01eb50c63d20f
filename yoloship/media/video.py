"""Decode video into pictures as a player shows them: upright, with square pixels."""

import struct
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter

from yoloship.errors import ImageError
from yoloship.media.frames import Frame
from yoloship.media.reordering import Reordering
from yoloship.runtime.images import MAX_PIXELS, Pixels

# FFmpeg goes by content, so a "video" could be a playlist that makes it open other files or hosts.
# These containers hold their own pictures.
CONTAINERS = "mov,matroska,avi,mpegts,mpeg,mpegvideo,flv,asf,ogg,h264,hevc,mjpeg,jpeg_pipe"
LIMITS = {"max_pixels": str(MAX_PIXELS)}
BATCH_BYTES = 256 << 20
USUAL_FRAME_SECONDS = 1 / 25  # for a stream that states no timing at all
MISSING_SECONDS = 0.5  # muxers round the length that they state
_STATE_THEIR_LENGTH = ("mov", "matroska", "avi", "flv")  # for the others, FFmpeg guesses it


def open_input(address: str, options: dict[str, str], **arguments: Any) -> InputContainer:
    # Older PyAV, which is all that Python 3.10 has, refuses a file whose title is not UTF-8.
    if int(av.__version__.partition(".")[0]) < 19:
        arguments["metadata_errors"] = "replace"
    return av.open(address, "r", options=options | LIMITS, **arguments)


def open_file(path: Path) -> InputContainer:
    """Open this one file and nothing that it names."""
    options = {"format_whitelist": CONTAINERS, "protocol_whitelist": "file"}
    try:
        return open_input(f"file:{path}", options)
    except OSError as error:
        raise ImageError(f"{path}: {error.strerror}.") from None
    except av.FFmpegError:
        raise ImageError(
            f"{path}: not a video, or cut short before its index was written. "
            "Playlists are not followed."
        ) from None


def start_seconds(container: InputContainer) -> float:
    return (container.start_time or 0) / av.time_base


class Decoder:
    """The main video stream of an open container. Damaged packets are noted and passed over."""

    def __init__(self, container: InputContainer, name: str, live: bool = False) -> None:
        cover = av.stream.Disposition.attached_pic
        streams = [each for each in container.streams.video if not each.disposition & cover]
        if not streams:
            raise ImageError(f"{name}: holds no video.")
        self.stream = streams[0]
        if self.stream.codec_context is None:
            raise ImageError(f"{name}: this build of FFmpeg cannot decode its codec.")
        self.codec = self.stream.codec_context
        self.codec.options = dict(LIMITS)
        self._container, self._damaged, self._end = container, 0, 0.0
        rate = self.stream.guessed_rate or self.stream.average_rate
        self.frame_seconds = float(1 / rate) if rate else USUAL_FRAME_SECONDS
        self._pixel_aspect = float(self.stream.sample_aspect_ratio or 1)
        self._orientation: tuple[bool, bool, bool] | None = None
        self._reformatter = VideoReformatter()
        self._lacks_display_times = container.format.name == "avi"
        # Waiting for a frame that was lost would delay a live source.
        self._reordering = None if live else Reordering()

    def decode(self, packet: av.Packet) -> list[av.VideoFrame]:
        """Give it the packets of every stream, since a file's stated length covers them all."""
        if self._lacks_display_times and packet.stream is self.stream:
            packet.pts = packet.dts  # FFmpeg's guess starts a frame late
        if (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
            self._end = max(self._end, float((stamp + (packet.duration or 0)) * packet.time_base))
        if packet.stream is not self.stream:
            return []
        try:
            frames = self.stream.decode(packet)
        except av.FFmpegError:
            self._damaged += 1
            frames = []
        self._damaged += sum(frame.is_corrupt for frame in frames)
        return self._reordering.retimed(packet, frames) if self._reordering else frames

    def fault(self) -> str | None:
        """What was wrong with a file, once all of it has been read."""
        stated = (self._container.duration or 0) / av.time_base
        reliable = self._container.format.name.startswith(_STATE_THEIR_LENGTH)
        if reliable and self._end < stated - self.frame_seconds - MISSING_SECONDS:
            return f"cut short at {self._end:.1f} of {stated:.1f} s"
        return "damaged or cut short" if self._damaged else None

    def pixels(self, frame: av.VideoFrame) -> Pixels:
        if self._orientation is None:
            self._orientation = _orientation(frame)
        transpose, mirror, invert = self._orientation
        believable = 1 / 4 <= self._pixel_aspect <= 4
        width = max(1, round(frame.width * self._pixel_aspect)) if believable else frame.width
        pixels: np.ndarray = self._reformatter.reformat(frame, width, format="bgr24").to_ndarray()
        if transpose:
            pixels = cv2.transpose(pixels)
        if mirror or invert:
            pixels = cv2.flip(pixels, -1 if mirror and invert else int(mirror))
        return np.ascontiguousarray(pixels, np.uint8)


def _orientation(frame: av.VideoFrame) -> tuple[bool, bool, bool]:
    """Whether to transpose, then to flip left to right, then top to bottom."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return False, False, False
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))  # x' = ax + cy, y' = bx + dy
    return (True, c < 0, b < 0) if abs(b) > abs(a) else (False, a < 0, d < 0)


def read_video(path: Path, size: int) -> Generator[list[Frame], None, None]:
    """Yield every frame, in batches. After all that can be read of a damaged file, its error."""
    batch: list[Frame] = []
    try:
        with open_file(path) as container:
            for frame in _frames(container, str(path)):
                batch.append(frame)
                assert frame.pixels is not None
                if len(batch) == size or len(batch) * frame.pixels.nbytes >= BATCH_BYTES:
                    yield batch
                    batch = []
    except ImageError as error:
        batch.append(Frame(str(path), error=ImageError(str(error))))
    except av.FFmpegError as error:
        batch.append(Frame(str(path), error=ImageError(f"{path}: {error.strerror}.")))
    if batch:
        yield batch


def _frames(container: InputContainer, name: str) -> Iterator[Frame]:
    decoder = Decoder(container, name)
    decoder.codec.thread_type = "AUTO"
    shift, step = -start_seconds(container), decoder.frame_seconds
    count, time = 0, -step
    for packet in container.demux():
        for frame in decoder.decode(packet):
            if frame.time is None:
                time += step
            else:
                if frame.time + shift <= time:  # joined recordings start their clock again
                    shift = time + step - frame.time
                time = frame.time + shift
            yield Frame(name, decoder.pixels(frame), index=count, time=max(0.0, time))
            count += 1

    if not count:
        raise ImageError(f"{name}: no frame could be read.")
    if fault := decoder.fault():
        raise ImageError(f"{name}: {fault}; {count:,} frames were read.")
