import msgspec
import numpy as np
import pytest
import torch

from tests.support import letterbox_batch
from yoloship.artefact.manifest import Canvas
from yoloship.data.load import open_dataset
from yoloship.errors import ImageError
from yoloship.model.architectures import build_model
from yoloship.runtime.images import load_image
from yoloship.train import batches as module
from yoloship.train.augment import Augmenter, Picture, recolour, warp
from yoloship.train.batches import Batches, Sources, network_input
from yoloship.train.recipe import Recipe

STILL = dict.fromkeys(["mosaic", "scale", "translate", "hue", "saturation", "brightness"], 0.0)
STILL |= {"flip_horizontal": 0.0, "start_size": 1.0}


@pytest.fixture(scope="module")
def manifest():
    return build_model("yolov7-tiny", ["a", "b"], canvas=Canvas(128, 128), width=0.06).manifest


@pytest.fixture(scope="module")
def samples(shapes):
    return open_dataset(shapes).split("train").samples


def make(samples, manifest, share=slice(None), seed=0, **recipe):
    sources = Sources(samples, manifest)
    return Batches(sources, manifest, Recipe(**recipe), batch=8, epochs=10, seed=seed, share=share)


def same(first, second):
    return torch.equal(first.images, second.images) and np.array_equal(
        first.targets, second.targets
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"mosaic": 0.0, "flip_vertical": 0.5},
        {"mosaic": 1.0, "scale": 0.6, "translate": 0.3},
        {"mosaic": 1.0, "mosaic_nine": 1.0, "flip_vertical": 0.5},
        {"mosaic": 0.0, "translate": 0.0, "rotate": 40, "shear": 8, "perspective": 0.001},
    ],
    ids=["single", "mosaic", "nine", "rotated"],
)
def test_boxes_follow_their_pixels(settings):
    pixels = np.zeros((60, 96, 3), np.uint8)
    pixels[18:40, 36:62] = 255
    source = Picture(pixels, np.array([[36.0, 18, 62, 40]]), np.array([1], np.int32))
    recipe = Recipe(**settings, saturation=0, brightness=0, min_visible=0)
    augment, checked = Augmenter(lambda _: source, 1, Canvas(96, 64), 0, recipe), 0
    for seed in range(30):
        picture = augment(0, Canvas(96, 64), 1.0, True, np.random.default_rng(seed))
        lit = picture.pixels[..., 0] > 60
        for box in picture.xyxy:
            left, top = np.maximum(box[:2] - 3, 0).astype(int)
            window = lit[top : int(box[3]) + 3, left : int(box[2]) + 3]
            rows, columns = np.nonzero(window)
            extent = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
            np.testing.assert_allclose(np.add(extent, (left, top) * 2), box, atol=1.5)
            window[:] = False
            checked += 1
        assert lit.sum() < 3 * 2 * 42  # only slivers may be left without a box
    assert checked >= 20


def test_a_cut_drops_slivers_but_tiny_and_thin_objects_keep_their_labels():
    boxes = np.array([[20, 20, 21.5, 21.5], [12, 30, 62, 32], [0, 0, 11, 30], [0, 40, 20, 60]])
    picture = Picture(np.zeros((64, 64, 3), np.uint8), boxes, np.arange(4))
    shift = np.array([(1.0, 0, -10), (0, 1, 0), (0, 0, 1)])
    assert warp(picture, shift, Canvas(64, 64), 0, 0.05).class_id.tolist() == [0, 1, 3]


def test_mixup_keeps_the_labels_of_both_pictures(samples, manifest):
    plain, mixed = (make(samples, manifest, mixup=share).make(0) for share in (0.0, 1.0))
    assert {*map(tuple, plain.targets[:, [0, 1, 4, 5]].round(4))} < {
        *map(tuple, mixed.targets[:, [0, 1, 4, 5]].round(4))
    }


def test_recolouring_multiplies_value_and_saturation():
    red = np.full((1, 1, 3), (0, 0, 200), np.uint8)
    assert recolour(red, np.array([1, 1, 0.5])).tolist() == [[[0, 0, 100]]]
    assert recolour(red, np.array([1, 0, 1.0])).tolist() == [[[200, 200, 200]]]


@pytest.mark.parametrize("resize", ["letterbox", "stretch"])
def test_without_augmentation_training_sees_what_inference_sees(samples, manifest, resize):
    manifest = msgspec.structs.replace(manifest, resize=resize, canvas=Canvas(160, 96))
    batches = make(samples, manifest, **STILL)
    batch, indices = batches.make(0), batches.indices(0)
    expected, places = letterbox_batch([load_image(samples[i].path) for i in indices], manifest)
    (plain,) = Sources(samples, manifest).plain_batches(np.array(indices))
    for images in (batch.images, plain):
        np.testing.assert_allclose(network_input(images, torch.device("cpu")), expected, atol=1e-6)
    centre, size = np.split(batch.targets[:2, 2:] * (160, 96, 160, 96), 2, axis=1)
    boxes = places[0].to_source(np.hstack([centre - size / 2, centre + size / 2]))
    np.testing.assert_allclose(boxes, samples[indices[0]].xyxy, atol=1e-3)


def test_each_epoch_is_a_new_seeded_shuffle_of_every_image(samples, manifest):
    batches = make(samples, manifest)
    first, second = (batches.indices(step) + batches.indices(step + 1) for step in (0, 2))
    assert set(first) == set(second) == set(range(12))
    assert first != second
    assert (
        make(samples, manifest).indices(0)
        == first[:8]
        != make(samples, manifest, seed=1).indices(0)
    )


def test_a_batch_may_be_larger_than_the_dataset(samples, manifest):
    assert sorted(make(samples[:2], manifest).indices(0)) == [0] * 4 + [1] * 4


def test_batches_are_the_same_for_any_workers_processes_and_cache(samples, manifest, monkeypatch):
    whole = make(samples, manifest, multi_scale=0.5)
    halves = [
        make(samples, manifest, half, multi_scale=0.5).make(17) for half in (slice(4), slice(4, 8))
    ]
    assert torch.equal(torch.cat([half.images for half in halves]), whole.make(17).images)
    monkeypatch.setattr(module, "MAX_CACHE_IMAGES", 0)
    streamed = list(make(samples, manifest, multi_scale=0.5).stream(17, workers=1, pin=False))
    assert [same(batch, whole.make(step)) for step, batch in enumerate(streamed, 17)] == [True] * 3


def test_a_large_set_is_ready_without_reading_a_pixel(samples, manifest, monkeypatch):
    monkeypatch.setattr(module, "load_image", pytest.fail)
    assert len(make(samples * 10_000, manifest).indices(5)) == 8


def test_an_image_that_breaks_in_a_worker_is_one_plain_error(
    samples, manifest, monkeypatch, tmp_path
):
    from dataclasses import replace

    monkeypatch.setattr(module, "MAX_CACHE_IMAGES", 0)
    batches = make([replace(samples[0], path=tmp_path / "gone.jpg")], manifest)
    with pytest.raises(ImageError, match=r"^\S*gone.jpg: No such file"):
        next(batches.stream(0, workers=1, pin=False))


def test_the_canvas_grows_to_full_size_and_the_mosaic_closes(samples, manifest):
    batches = make(samples, manifest, start_size=0.5, close_mosaic=0.25, closing_strength=0.0)
    sides = [batches.view(step)[0].width for step in range(20)]
    assert sides == sorted(sides)
    assert (sides[0], *sides[15:]) == (64, *[128] * 5)
    objects = [
        np.bincount(batches.make(step).targets[:, 0].astype(int)).tolist() for step in (14, 15)
    ]
    assert objects[0] != objects[1] == [2] * 8


def test_multi_scale_draws_multiples_of_the_stride(samples, manifest):
    batches = make(samples, manifest, start_size=1.0, multi_scale=0.5)
    assert {batches.view(step)[0].width for step in range(200)} == {64, 96, 128, 160, 192}
