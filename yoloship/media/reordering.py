"""Give frames their times where a file stamps them in the order of decoding, not of display.

AVI has no display times, and a file copied from it inherits that. With B-frames, the decoder then
gives the right pictures in the right order, but with each other's times.
"""

from itertools import pairwise

import av

MOST_OVERTAKING = 16  # frames that H.264 and H.265 may show before one that was decoded earlier


class Reordering:
    """Holds frames back only while one with an earlier stamp is still inside the decoder."""

    def __init__(self) -> None:
        self._packets = 0
        self._awaited: dict[int, int] = {}  # each packet's stamp, and its place in the file
        self._overtaken: set[int] = set()
        self._held: list[tuple[int, av.VideoFrame]] = []

    def retimed(self, packet: av.Packet, frames: list[av.VideoFrame]) -> list[av.VideoFrame]:
        """Take a video packet and what it decoded to. The empty last one releases every frame."""
        if packet.pts is not None:
            self._awaited.pop(packet.pts, None)  # a clock that starts again repeats its stamps
            self._awaited[packet.pts] = self._packets = self._packets + 1
        ready = []
        for frame in frames:
            if frame.pts is None or frame.pts not in self._awaited:
                ready += [*self._release(), frame]
                continue
            place = self._awaited.pop(frame.pts)
            self._held.append((place, frame))
            self._overtaken.discard(frame.pts)
            self._overtaken.update(
                stamp for stamp, at in self._awaited.items() if at < place and stamp < frame.pts
            )
            if not self._overtaken or len(self._held) > MOST_OVERTAKING:
                ready += self._release()
        while len(self._awaited) > 8 * MOST_OVERTAKING:  # packets that gave no picture
            del self._awaited[next(iter(self._awaited))]
        return ready if packet.size else ready + self._release()

    def _release(self) -> list[av.VideoFrame]:
        for lost in self._overtaken:
            self._awaited.pop(lost, None)
        self._overtaken.clear()
        held, self._held = self._held, []
        stamps = [frame.pts or 0 for _, frame in sorted(held, key=lambda pair: pair[0])]
        if all(earlier < later for earlier, later in pairwise(stamps)):
            for (_, frame), stamp in zip(held, stamps, strict=True):
                frame.pts = stamp
        return [frame for _, frame in held]
