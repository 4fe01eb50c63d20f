"""The examples, with a really trained model."""

import os
import re
from itertools import islice

import numpy as np
import pytest
from PIL import Image

from examples import tiles
from tests.support import iou
from yoloship import Detector, stream
from yoloship.export import export
from yoloship.media.writer import VideoWriter


@pytest.fixture(scope="module")
def model(shared, tmp_path_factory):
    weights = shared / "data/darknet_yolo_fastest/yolo-fastest-1.1.weights"
    return str(export(weights, out=tmp_path_factory.mktemp("model") / "model.onnx").path)


@pytest.fixture(scope="module")
def frames(shared):
    """The empty room, and then the first visitor at the table."""
    from yoloship.media.video import read_video

    (clip,) = (shared / "data/video").glob("*.mp4")
    room, *_, visitor = islice(read_video(clip, 1), 0, 121, 60)
    return room[0].pixels, visitor[0].pixels


def test_tracking_keeps_one_id_for_a_person_and_gives_the_next_another(
    model, frames, tmp_path, capsys
):
    if not os.environ.get("CI"):
        pytest.importorskip("trackers", reason="needs `pip install --no-deps trackers`")
    from examples import track

    room, visitor = frames
    walk = [np.roll(visitor, 6 * step, axis=1) for step in range(10)]
    writer = VideoWriter(clip := tmp_path / "clip.mp4")
    for index, pixels in enumerate([*walk, *[room] * 15, *walk]):
        writer.write(pixels, index / 10)
    writer.close()

    track.main(model, str(clip), "person")

    spans = re.findall(r"person \d+: (\S+) s to (\S+) s", capsys.readouterr().out)
    assert spans == [("0.1", "0.9"), ("2.6", "3.4")]  # a track is confirmed by its second frame


def test_tiles_find_a_person_too_small_for_the_whole_image(model, frames, tmp_path, capsys):
    scene = np.asarray(Image.fromarray(frames[1]).resize((288, 162)))
    large = np.full((1040, 2000, 3), 128, np.uint8)
    large[500:662, 1210:1498] = scene
    Image.fromarray(large[..., ::-1]).save(photo := tmp_path / "photo.bmp")
    with Detector(model) as detector:
        (whole,) = stream(detector, photo, classes="person")
        close_up = detector(frames[1], classes="person").xyxy[0]

    tiles.main(model, str(photo))

    (box,) = re.findall(r"person \S+ at \[(.*)\]", capsys.readouterr().out)
    assert len(whole.found) == 0
    assert iou(np.array(box.split(","), int), close_up * 288 / 768 + (1210, 500) * 2) > 0.7
