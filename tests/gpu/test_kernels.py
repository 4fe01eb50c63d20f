"""Each kernel against the NumPy path."""

import numpy as np
import pytest

from tests.support import assert_same_boxes, letterbox_batch, manifest_of, random_maps
from yoloship.artefact.manifest import Level
from yoloship.errors import ImageError, ModelError
from yoloship.runtime.decode import decode
from yoloship.runtime.detections import Settings
from yoloship.runtime.gpu.memory import Block
from yoloship.runtime.gpu.postprocess import Capacity, Postprocess
from yoloship.runtime.gpu.preprocess import Preprocess
from yoloship.runtime.images import load_image
from yoloship.runtime.nms import nms

DARKNET_LEVELS = (Level(16, ((10, 14), (23, 27), (37, 58)), 1.05, "exp"),)


def gpu_boxes(cuda, manifest, maps, settings):
    blocks = []

    def allocate(specs, mirrored=False):
        blocks.append(Block(cuda, specs, mirrored=mirrored))
        return blocks[-1]

    with cuda.current():
        outputs = allocate([(raw.shape, raw.dtype) for raw in maps], mirrored=True)
        for pinned, raw in zip(outputs.host, maps, strict=True):
            pinned[...] = raw
        capacity = Capacity.of(len(maps[0]), settings)
        stage = Postprocess(cuda, manifest, outputs.device, capacity, allocate)
        stage.configure(settings)
        outputs.upload()
        stage.enqueue_decode()
        stage.enqueue_nms()
        cuda.synchronize()
        try:
            return [stage.read(image) for image in range(capacity.batch)]
        finally:
            for block in blocks:
                block.free()


def check_against_numpy(rig, manifest, maps, settings):
    found = gpu_boxes(rig.cuda, manifest, maps, settings)
    for boxes, outputs in zip(found, zip(*maps, strict=True), strict=True):
        assert_same_boxes(boxes, nms(decode(list(outputs), manifest, settings), settings))
    return found


CASES = {
    "wide": (manifest_of(64, 32), Settings()),
    "tall": (manifest_of(32, 64), Settings()),
    "every_class": (manifest_of(32, 32), Settings(0.1, 0.65, multi_label=True)),
    "one_class": (manifest_of(32, 32, 1, score_rule="objectness"), Settings(0.5)),
    "darknet": (manifest_of(levels=DARKNET_LEVELS), Settings()),
    "decoded": (manifest_of(32, 32, layout="decoded"), Settings()),
    "agnostic": (manifest_of(), Settings(iou=0.2, agnostic=True)),
    "some_classes": (manifest_of(), Settings(classes=["a", 2], class_conf={"c": 0.5, "a": 0.1})),
    "zero_threshold": (manifest_of(32, 16), Settings(0)),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("case", CASES)
def test_decode_and_nms_give_the_numpy_detections(rig, case, dtype):
    manifest, settings = CASES[case]
    maps = [raw.astype(dtype) for raw in random_maps(manifest, batch=2)]

    assert all(len(found.score) > 2 for found in check_against_numpy(rig, manifest, maps, settings))


def test_an_empty_image_beside_a_full_one_gets_no_boxes(rig):
    manifest = manifest_of()
    maps = random_maps(manifest, batch=2)
    for raw in maps:
        raw[0, 4 :: manifest.fields] = -20

    empty, full = check_against_numpy(rig, manifest, maps, Settings())

    assert len(empty.score) == 0 < len(full.score)


@pytest.mark.parametrize("multi_label", [False, True])
def test_equal_scores_go_to_the_lower_index(rig, multi_label):
    manifest = manifest_of(32, 32)
    maps = [np.ones_like(raw) for raw in random_maps(manifest)]

    (found,) = check_against_numpy(rig, manifest, maps, Settings(multi_label=multi_label))

    assert len(set(found.score)) == 1 < len(found.score)


@pytest.mark.parametrize("caps", [{"max_candidates": 11}, {"max_detections": 5}], ids=str)
def test_a_cap_keeps_the_best_and_is_reported(rig, caps):
    manifest = manifest_of()
    maps = random_maps(manifest, objectness=3)

    (capped,) = check_against_numpy(rig, manifest, maps, Settings(**caps))
    (whole,) = check_against_numpy(rig, manifest, maps, Settings())

    assert capped.capped
    assert not whole.capped
    assert capped.score.tolist() == whole.score[: len(capped.score)].tolist()


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("field", [0, 4, 7])
def test_a_non_finite_output_is_an_error(rig, field, value):
    manifest = manifest_of(32, 16)
    maps = random_maps(manifest, objectness=9)
    maps[1][0, field, 0, 1] = value

    with pytest.raises(ModelError, match="NaN or infinite"):
        gpu_boxes(rig.cuda, manifest, maps, Settings())


@pytest.mark.gpu
@pytest.mark.parametrize("rig", ["device"], indirect=True)
@pytest.mark.parametrize(
    "settings",
    [
        Settings(0.001, 0.65, multi_label=True),
        Settings(0.001, 0.1, max_detections=5000),
        Settings(0.3, 0.05, multi_label=True, max_candidates=7000, max_detections=7000),
    ],
    ids=["eval", "many_rounds", "candidate_cap"],
)
def test_a_full_size_crowd_gives_the_numpy_detections_every_time(rig, settings):
    # Decoded rows hold the scores themselves, so both sides rank by identical bits.
    manifest = manifest_of(640, 640, 10, layout="decoded")
    (table,) = random_maps(manifest, batch=3)
    table[..., :2] *= 16
    table[..., :4] = table[..., :4].round()

    first = check_against_numpy(rig, manifest, [table], settings)
    again = gpu_boxes(rig.cuda, manifest, [table], settings)

    for one, other in zip(first, again, strict=True):
        assert len(one.score) > 100
        assert_same_boxes(one, other, 0, 0)


def gpu_canvas(cuda, manifest, images, dtype=np.float32):
    with cuda.current():
        target = Block(cuda, [((len(images), *manifest.input_shape), dtype)], mirrored=True)
        stage = Preprocess(cuda, manifest)
        try:
            placements = stage.enqueue(images, target.device[0])
            target.download()
            cuda.synchronize()
            return target.host[0].astype(np.float32), placements
        finally:
            stage.close()
            target.free()


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def assert_same_canvas(found, pictures, manifest):
    expected, placements = letterbox_batch([load_image(picture) for picture in pictures], manifest)
    assert found[1] == placements
    # OpenCV's fixed-point weights can round a pixel to the next level.
    np.testing.assert_allclose(found[0], expected, rtol=0, atol=1.13 / 255)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(
    "manifest",
    [
        manifest_of(32, 16),
        manifest_of(16, 32, pad_value=128),
        manifest_of(16, 16, resize="stretch"),
    ],
    ids=["wide", "tall", "stretch"],
)
def test_letterbox_matches_opencv_for_any_image_shape(rig, manifest, dtype):
    sizes = [(48, 96), (75, 133), (9, 7), (16, 32), (300, 2), (1, 1), (64, 64)]
    pictures = [noise(*size, 3) for size in sizes]

    assert_same_canvas(gpu_canvas(rig.cuda, manifest, pictures, dtype), pictures, manifest)


VIEWS = {
    "whole": lambda array: array[..., :3],
    "bgra": lambda array: array,
    "crop": lambda array: array[5:30, 3:50:2, :3],
    "reversed_channels": lambda array: array[..., 2::-1],
    "grey": lambda array: array[..., 0],
}


@pytest.mark.parametrize("view", VIEWS)
def test_a_gpu_array_of_any_strides_is_read_in_place(rig, view):
    manifest, pixels = manifest_of(32, 16), noise(40, 60, 4)
    images = [noise(20, 20, 3), rig.on_gpu(pixels, VIEWS[view])]

    found = gpu_canvas(rig.cuda, manifest, images)

    assert_same_canvas(found, [images[0], VIEWS[view](pixels)], manifest)


@pytest.mark.parametrize(
    "array", [np.zeros((8, 8, 3), np.float32), noise(3, 8, 8)], ids=["float", "chw"]
)
def test_a_gpu_array_of_unclear_meaning_is_refused(rig, array):
    with pytest.raises(ImageError, match="must be"):
        gpu_canvas(rig.cuda, manifest_of(), [rig.on_gpu(array)])
