"""Small videos, and a small real detector to run on them."""

import functools
import tempfile
from fractions import Fraction
from pathlib import Path

import av
import numpy as np

TICK = Fraction(1, 1000)
_FOLDER = tempfile.TemporaryDirectory()


@functools.cache
def small_onnx():
    """Cat, dog and bird on a canvas of 64x32, in batches of up to 4; it finds boxes in anything."""
    from tests.support import small_model
    from yoloship.export import export
    from yoloship.model.checkpoint import save_checkpoint

    save_checkpoint(small_model("64x32"), weights := Path(_FOLDER.name, "small.safetensors"))
    return export(weights, batch="1:1:4", out=weights.with_suffix(".onnx")).path


def picture(number, width=96, height=64):
    """A red top left corner, a blue bottom right one, and `number` in bars between them."""
    pixels = np.full((height, width, 3), 128, np.uint8)
    pixels[: height // 4, : width // 4] = (30, 30, 220)
    pixels[-height // 4 :, -width // 4 :] = (220, 30, 30)
    bits = (number >> (np.arange(width) * 12 // width)) & 1
    pixels[3 * height // 8 : 5 * height // 8] = (255 * bits)[:, None]
    return pixels


def number_in(pixels):
    height, width = pixels.shape[:2]
    return sum(int(pixels[height // 2, (2 * i + 1) * width // 24, 1] > 128) << i for i in range(12))


def write_clip(path, times=12, size=(96, 64), *, first=0, sound=None, prepare=None, **how):
    """`times` is each frame's time in seconds, or a count of frames at 25 a second."""
    times = [index / 25 for index in range(times)] if isinstance(times, int) else times
    codec, options = how.pop("codec", "libx264"), how.pop("options", {"preset": "veryfast"})
    with av.open(str(path), "w", **how) as output:
        video = output.add_stream(codec, 25, options=options)
        video.codec_context.width, video.codec_context.height = size
        video.codec_context.pix_fmt = "yuv444p" if size[0] % 2 or size[1] % 2 else "yuv420p"
        tick = video.codec_context.time_base = Fraction(1, 25) if codec == "mpeg4" else TICK
        if prepare:
            prepare(video)
        if sound:
            _add_tone(output, sound, times[-1] + 0.04)
        for number, time in enumerate(times, first):
            frame = av.VideoFrame.from_ndarray(picture(number, *size), "bgr24")
            frame.pts, frame.time_base = round(time / tick), tick
            output.mux(video.encode(frame))
        output.mux(video.encode(None))
    return path


def _add_tone(output, codec, seconds):
    track = output.add_stream(codec, 16_000, layout="mono")
    wave = 10_000 * np.sin(np.arange(round(16_000 * seconds)) * 2 * np.pi * 440 / 16_000)
    frame = av.AudioFrame.from_ndarray(wave.astype(np.int16)[None], "s16", "mono")
    frame.sample_rate, frame.pts = 16_000, 0
    output.mux(track.encode(frame) + track.encode(None))


def decoded(path):
    """The obvious way to read a video: (time, BGR pixels) of each frame."""
    with av.open(str(path)) as source:
        return [(frame.time, frame.to_ndarray(format="bgr24")) for frame in source.decode(video=0)]
