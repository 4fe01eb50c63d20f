"""Run a detector over images, folders, videos and live sources while the next frames decode."""

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from yoloship.errors import MissingExtraError
from yoloship.extras import explain_missing_extras
from yoloship.media.addresses import Live
from yoloship.media.frames import Frame
from yoloship.media.sources import File, Source, Sources, find_sources, read_batches
from yoloship.runtime.detections import Detections, Settings
from yoloship.runtime.detector import Detector
from yoloship.threads import ahead, on_streams

BATCHES_AHEAD = 2


@dataclass(frozen=True, eq=False)
class Result(Frame):
    """A frame and what was found in it. `found` is None exactly when there is an `error`."""

    found: Detections | None = None

    def to_dict(self) -> dict[str, Any]:
        """Plain data, as `yoloship detect --json` prints it."""
        if self.found is None:
            return {"source": self.source, "error": str(self.error)}
        return {"source": self.source, **self.position(), **self.found.to_dict()}

    def position(self) -> dict[str, float]:
        """Where the frame lies in its video; nothing for a still image."""
        time = None if self.time is None else round(self.time, 6)
        fields = {"frame": self.index, "time": time, "dropped": self.dropped}
        return {name: value for name, value in fields.items() if value is not None}


def stream(
    detector: Detector, sources: Sources, **thresholds: Any
) -> Generator[Result, None, None]:
    """Yield a result for each image and frame; what is unreadable yields its error instead.

    Files come first, in order, and lose no frame. Then all live sources run together, each giving
    its newest frame. The thresholds are the fields of `Settings`.
    """
    return run(detector, find_sources(sources), Settings(**thresholds))


def run(
    detector: Detector, sources: Sequence[Source], settings: Settings
) -> Generator[Result, None, None]:
    """`stream`, for sources that are already found."""

    def results_of(frames: list[Frame]) -> list[Result]:
        pictures = [frame.pixels for frame in frames if frame.pixels is not None]
        found = iter(detector.detect(pictures, settings))
        return [Result(**vars(f), found=None if f.pixels is None else next(found)) for f in frames]

    files = _file_batches([source for source in sources if isinstance(source, File)], detector)
    with closing(files), closing(on_streams(results_of, files, detector.streams)) as batches:
        for results in batches:
            yield from results
    if live := [source for source in sources if isinstance(source, Live)]:
        with explain_missing_extras():
            from yoloship.media.live import read_live
        with closing(read_live(live)) as newest:  # on one stream, which answers soonest
            for frames in newest:
                yield from results_of(frames)


def _file_batches(files: list[File], detector: Detector) -> Generator[list[Frame], None, None]:
    size = detector.manifest.batch.max
    for is_video, group in groupby(files, lambda file: file.is_video):
        if is_video:
            yield from ahead(_videos(list(group), size), BATCHES_AHEAD)
        else:
            paths = (file.path for file in group)
            yield from read_batches(paths, size, detector.threads, detector.depth)


def _videos(files: list[File], size: int) -> Generator[list[Frame], None, None]:
    for file in files:
        try:
            with explain_missing_extras():
                from yoloship.media.video import read_video
        except MissingExtraError as error:  # a stray clip must not cost a folder's photos
            yield [Frame(str(file), error=MissingExtraError(f"{file}: {error}"))]
        else:
            yield from read_video(file.path, size)
