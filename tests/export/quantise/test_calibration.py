import shutil
import tracemalloc

import msgspec
import numpy as np
import pytest

from tests.runtime.toy import picture, write_picture
from tests.support import letterbox_batch
from tests.train.shapes import write_shapes
from yoloship.artefact.manifest import Canvas
from yoloship.artefact.onnx_session import open_session
from yoloship.artefact.reader import open_onnx
from yoloship.errors import DataError
from yoloship.export.quantise import calibration
from yoloship.export.quantise.calibration import calibrate
from yoloship.export.quantise.plan import float_network
from yoloship.export.quantise.samples import choose_samples
from yoloship.runtime.images import load_image


def calibrated(path, images, edit=lambda proto: None, **changes):
    proto, manifest, _ = open_onnx(path)
    edit(proto)
    manifest = msgspec.structs.replace(manifest, **changes)
    return calibrate(float_network(proto, manifest), manifest, images)


def nudge_one_weight(proto):
    tensor = proto.graph.initializer[0]
    tensor.raw_data = bytes([tensor.raw_data[0] ^ 1]) + tensor.raw_data[1:]


def test_calibration_sees_images_as_inference_does(float_onnx, photos):
    proto, manifest, _ = open_onnx(float_onnx)
    stem = proto.graph.node[0].output[0]
    proto.graph.output.add(name=stem)
    batch = letterbox_batch([load_image(photos / "0.png")], manifest)[0]
    (values,) = open_session(proto, "test").run([stem], {proto.graph.input[0].name: batch})

    found = calibrated(float_onnx, [photos / "0.png"]).ranges[stem]

    assert found.peak == pytest.approx(np.abs(values).max(), rel=1e-5)


def test_calibration_is_reused_until_any_input_changes(float_onnx, photos, tmp_path, monkeypatch):
    images = [shutil.copy(photos / "1.png", tmp_path / "photo.png")]
    first = calibrated(float_onnx, images)
    keys = [
        first.key,
        calibrated(float_onnx, images, nudge_one_weight).key,
        calibrated(float_onnx, images, canvas=Canvas(64, 64)).key,
        calibrated(float_onnx, images, resize="stretch").key,
        calibrated(float_onnx, images, pad_value=0).key,
    ]
    shutil.copy(photos / "2.png", images[0])
    keys.append(calibrated(float_onnx, images).key)
    monkeypatch.delattr(calibration, "open_session")

    assert len(set(keys)) == 6
    assert calibrated(float_onnx, [photos / "1.png"]) == first


def test_a_damaged_or_unwritable_cache_costs_only_time(float_onnx, photos, cache, monkeypatch):
    first = calibrated(float_onnx, images := [photos / "3.png"])
    (stored,) = (cache / "calibration").glob(f"{first.key}.*")
    stored.write_bytes(stored.read_bytes()[:99])

    assert calibrated(float_onnx, images) == first
    monkeypatch.setenv("XDG_CACHE_HOME", str(stored))  # a file, so no folder can go in it
    assert calibrated(float_onnx, images) == first


def test_calibration_memory_does_not_grow_with_the_number_of_images(float_onnx, photos):
    def peak(count):
        tracemalloc.start()
        calibrated(float_onnx, [photos / "4.png"] * count)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    one_input = 3 * 96 * 64 * 4
    assert peak(10) - peak(2) < one_input


def test_training_images_calibrate_and_validation_images_gate(tmp_path):
    samples = choose_samples(write_shapes(tmp_path, train=5, val=20))

    assert [path.stem for path in samples.calibration] == [f"train{n}" for n in range(5)]
    assert {path.stem for path in samples.gate} == {f"val{n}" for n in range(20)}
    assert [sample.path for sample in samples.labels.samples] == samples.gate


def test_a_plain_folder_is_divided_and_copies_of_calibration_images_never_gate(tmp_path):
    for number in range(33):
        write_picture(tmp_path / f"{number:02}.png", picture(number))
    shutil.copy(tmp_path / "00.png", tmp_path / "01.png")

    samples = choose_samples(tmp_path)

    assert [int(path.stem) for path in samples.calibration] == list(range(0, 33, 3))
    assert [int(path.stem) for path in samples.gate] == [n for n in range(2, 33) if n % 3]
    assert samples.labels is None


def test_a_dataset_whose_splits_are_the_same_images_is_divided(shared):
    samples = choose_samples(shared / "data" / "coco128")

    assert len(samples.calibration) > 40
    assert len(samples.labels.samples) > 80
    assert set(samples.calibration).isdisjoint(samples.gate)


def test_one_image_cannot_both_calibrate_and_gate(photos):
    with pytest.raises(DataError, match="calibration does not use, and has 0"):
        choose_samples(photos / "0.png")
