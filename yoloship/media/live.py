"""Follow cameras and network streams: keep the newest frame, count the rest, reconnect."""

import logging
import threading
import time
from collections.abc import Generator, Sequence
from typing import NamedTuple

import av
from av.container import InputContainer

from yoloship.errors import ImageError
from yoloship.media.addresses import Live
from yoloship.media.frames import Frame
from yoloship.media.video import CONTAINERS, Decoder, open_input

TIMEOUT = 10.0  # seconds of silence after which a source counts as lost
KEY_FRAME_WAIT = 30.0  # seconds of data without a picture; some cameras send few key frames
FIRST_RETRY, LONGEST_RETRY = 0.25, 8.0  # seconds; the wait doubles
CLOCK_SLACK = 2.0  # seconds that a source's timestamps may stray from our clock
ONE_THREAD_PIXELS = 1920 * 1088

_NETWORK_OPTIONS = {
    "format_whitelist": f"{CONTAINERS},rtsp,mpjpeg,live_flv",
    "protocol_whitelist": "http,https,httpproxy,rtmp,rtmps,rtp,tcp,tls,udp",  # not "file"
    "rtsp_flags": "prefer_tcp",  # UDP loses packets, which smears pictures
    "analyzeduration": "500000",  # microseconds spent on looking at a stream before it starts
}

log = logging.getLogger(__name__)


def read_live(sources: Sequence[Live]) -> Generator[list[Frame], None, None]:
    """Yield the newest unseen frame of each source that has one, waiting until some source has.

    A source that fails before its first frame yields its error and ends. After that it is
    reconnected for as long as it takes.
    """
    changed = threading.Condition()
    feeds = [_Feed(source, changed) for source in sources]
    try:
        while feeds:
            with changed:
                # With a timeout, because Windows delivers no Ctrl-C to an endless wait.
                changed.wait_for(lambda: any(each.newest or each.ended for each in feeds), 0.5)  # noqa: B023
                taken = [(feed, feed.take()) for feed in feeds if feed.newest]
                ended = [feed for feed in feeds if feed.ended]
                changed.notify_all()
            feeds = [feed for feed in feeds if feed not in ended]
            # Only frames that are used are converted.
            frames = [feed.frame(picture) for feed, picture in taken]
            frames += [Frame(feed.name, error=feed.error) for feed in ended if feed.error]
            if frames:
                yield frames
    finally:
        with changed:
            for feed in feeds:
                feed.stopping.set()
            changed.notify_all()
        deadline = time.monotonic() + 1  # one that waits on a silent peer ends by itself later
        for feed in feeds:
            feed.thread.join(max(0, deadline - time.monotonic()))


class _Picture(NamedTuple):
    decoder: Decoder
    frame: av.VideoFrame
    number: int
    time: float


class _Feed:
    """A thread that decodes one source as fast as it arrives, so that nothing queues up."""

    def __init__(self, source: Live, changed: threading.Condition) -> None:
        self.name = source.name
        self.newest: _Picture | None = None
        self.ended = False
        self.error: ImageError | None = None
        self.stopping = threading.Event()
        self._source, self._changed = source, changed
        self._received = self._taken = 0
        self._recorded = False  # the URL turned out to be a file on a web server
        self._started = self._time = 0.0
        self.thread = threading.Thread(target=self._run, name=f"yoloship {source}", daemon=True)
        self.thread.start()

    def take(self) -> _Picture:
        picture, self.newest = self.newest, None
        assert picture is not None
        self._taken += 1
        return picture

    def frame(self, picture: _Picture) -> Frame:
        pixels, dropped = picture.decoder.pixels(picture.frame), picture.number + 1 - self._taken
        return Frame(self.name, pixels, None, picture.number, picture.time, dropped)

    def _run(self) -> None:
        try:
            self._reconnect_until_stopped()
        except Exception as error:  # nothing else would tell the reader that this thread died
            self.error = ImageError(f"{self.name}: reading failed with {type(error).__name__}.")
        finally:
            with self._changed:
                self.ended = True
                self._changed.notify_all()

    def _reconnect_until_stopped(self) -> None:
        wait = FIRST_RETRY
        while True:
            before = self._received
            failure = self._connect()
            if self.stopping.is_set() or (self._recorded and self._received and not failure):
                return
            cause = failure or "the stream ended"
            if self._recorded or not self._received:
                state = "not all of it was read" if self._received else "gave no picture"
                self.error = ImageError(f"{self.name}: {state}: {cause}.")
                return
            wait = FIRST_RETRY if self._received > before else min(2 * wait, LONGEST_RETRY)
            log.warning("%s: %s; reconnecting in %g s.", self.name, cause, wait)
            if self.stopping.wait(wait):
                return

    def _connect(self) -> str | None:
        """Follow one connection to its end, and return what broke it."""
        driver = self._source.driver
        options = {} if driver else _NETWORK_OPTIONS
        if driver == "avfoundation":  # its default of 29.97 is one that few cameras offer
            options = {"framerate": "30"}
        try:
            with open_input(
                self._source.address, options, format=driver, timeout=TIMEOUT
            ) as container:
                return self._follow(container)
        except av.ExitError:
            return f"no data for {TIMEOUT:g} s"
        except av.ArgumentError:
            return "not a kind of stream that is read; playlists such as HLS are not"
        except av.FFmpegError as error:
            return error.strerror  # the whole message would quote the URL
        except ImageError as error:
            return str(error).removeprefix(f"{self.name}: ").removesuffix(".")

    def _follow(self, container: InputContainer) -> str | None:
        self._recorded = bool(container.duration) and (container.size or 0) > 0
        decoder = Decoder(container, self.name, live=not self._recorded)
        # Each further thread delays every picture by one frame.
        large = decoder.codec.width * decoder.codec.height > ONE_THREAD_PIXELS
        decoder.codec.thread_type = "AUTO" if large else "SLICE"
        stamped = not container.format.flags & av.format.Flags.no_timestamps.value
        shift: float | None = None  # from this connection's timestamps to our times
        slack = float("inf") if self._recorded else CLOCK_SLACK
        before, seen = self._received, time.monotonic()
        for packet in container.demux():
            if self.stopping.is_set():
                return None
            for frame in decoder.decode(packet):
                if not self._received:
                    self._started = time.monotonic()
                elif self._received == before:
                    log.info("%s: reconnected.", self.name)
                at = time.monotonic() - self._started if self._received else 0.0
                if stamped and frame.time is not None:
                    if shift is None or abs(frame.time + shift - at) > slack:
                        shift = at - frame.time
                    at = frame.time + shift
                self._time = max(self._time, at)
                self._offer(_Picture(decoder, frame, self._received, self._time))
                seen = time.monotonic()
            if time.monotonic() - seen > KEY_FRAME_WAIT:
                return f"no picture for {KEY_FRAME_WAIT:g} s"
        return decoder.fault() if self._recorded else None

    def _offer(self, picture: _Picture) -> None:
        with self._changed:
            if self._recorded:
                self._changed.wait_for(lambda: not self.newest or self.stopping.is_set())
            self.newest = picture
            self._received += 1
            self._changed.notify_all()
