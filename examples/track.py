"""Follow objects through a video or a live source, and say when each was in view.

    python examples/track.py model.onnx clip.mp4 person

It needs the packages `supervision` and `trackers`.
"""

import sys
from collections.abc import Iterator

import supervision as sv
from trackers import ByteTrackTracker

from yoloship import Detector, stream

UNCONFIRMED = -1  # the tracker's id for a box that it does not follow yet


def track(detector: Detector, source: str, name: str) -> Iterator[tuple[float, sv.Detections]]:
    """Each frame's time, and its boxes of one class with their `tracker_id`."""
    tracker = ByteTrackTracker(track_activation_threshold=0.5, high_conf_det_threshold=0.4)
    # ByteTrack bridges gaps with weak boxes, so give it those too.
    for result in stream(detector, source, conf=0.1, classes=name):
        if result.found is None or result.time is None:
            raise SystemExit(result.error or f"{source} is not a video.")
        # With the time, it allows for dropped frames and uneven rates.
        boxes = tracker.update(result.found.to_supervision(), timestamp=result.time)
        yield result.time, boxes[boxes.tracker_id != UNCONFIRMED]


def main(model: str, source: str, name: str) -> None:
    first: dict[int, float] = {}
    last: dict[int, float] = {}
    with Detector(model) as detector:
        for time, boxes in track(detector, source, name):
            for number in boxes.tracker_id:
                first.setdefault(number, time)
                last[number] = time
    for number, start in first.items():
        print(f"{name} {number}: {start:.1f} s to {last[number]:.1f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
