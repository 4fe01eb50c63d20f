"""Sparse decode against a loop over every cell."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import LEVELS, manifest_of, random_maps, slow_decode
from yoloship.artefact.manifest import Level
from yoloship.errors import ModelError
from yoloship.runtime.decode import decode, decode_all
from yoloship.runtime.detections import Settings

DARKNET = tuple(Level(level.stride, level.anchors, 1.05, "exp") for level in LEVELS)
MANIFESTS = {
    "wide": manifest_of(64, 32),
    "tall": manifest_of(32, 64),
    "darknet": manifest_of(levels=DARKNET),
    "decoded": manifest_of(layout="decoded"),
    "one_class": manifest_of(classes=1, score_rule="objectness"),
}
each_manifest = pytest.mark.parametrize("manifest", MANIFESTS.values(), ids=list(MANIFESTS))
thresholds = st.sampled_from([0, 0.001, 0.1, 0.25, 0.6, 0.999, 1])


def one_image(manifest, seed=0):
    return [raw[0] for raw in random_maps(manifest, seed)]


def slow_candidates(maps, manifest, settings):
    """Rows of x1, y1, x2, y2, score, class."""
    rows = []
    for x, y, width, height, objectness, *classes in slow_decode(maps, manifest):
        for label in range(len(classes)) if settings.multi_label else [int(np.argmax(classes))]:
            score = objectness * (classes[label] if manifest.score_rule == "product" else 1)
            wanted = settings.classes is None or label in settings.classes
            if wanted and score > dict(settings.class_conf).get(label, settings.conf):
                box = x - width / 2, y - height / 2, x + width / 2, y + height / 2
                rows.append([*box, score, label])
    return np.array(rows).reshape(-1, 6)


@each_manifest
@given(st.integers(0, 999), thresholds, st.booleans(), st.data())
def test_decode_equals_a_loop_over_every_cell(manifest, seed, conf, multi_label, data):
    ids = st.integers(0, len(manifest.names) - 1)
    settings = Settings(
        conf,
        multi_label=multi_label,
        classes=data.draw(st.none() | st.lists(ids, max_size=2)),
        class_conf=data.draw(st.dictionaries(ids, thresholds, max_size=2)),
    )
    maps = one_image(manifest, seed)

    found, expected = decode(maps, manifest, settings), slow_candidates(maps, manifest, settings)

    assert found.class_id.tolist() == expected[:, 5].tolist()
    np.testing.assert_allclose(found.score, expected[:, 4], rtol=1e-5)
    np.testing.assert_allclose(found.xyxy[found.cell], expected[:, :4], rtol=1e-5, atol=1e-3)


@each_manifest
def test_the_whole_table_equals_the_loop_and_leaves_the_maps_alone(manifest):
    maps = one_image(manifest)

    table = decode_all(maps, manifest)

    np.testing.assert_allclose(table, slow_decode(maps, manifest), rtol=1e-5, atol=1e-5)
    assert all(map(np.array_equal, maps, one_image(manifest)))


@pytest.mark.parametrize("logit", [-20, -6.9, -1.1, 0, 3, 9, 15, 16.5])
def test_a_score_one_step_over_the_threshold_passes_and_an_equal_one_does_not(logit):
    manifest = MANIFESTS["one_class"]
    maps = [np.full(shape, -60, np.float32) for shape in manifest.output_shapes]
    maps[0][4, 1, 2] = logit
    score = decode(maps, manifest, Settings(0)).score.max()

    assert len(decode(maps, manifest, Settings(np.nextafter(score, np.float32(0)))).score) == 1
    assert len(decode(maps, manifest, Settings(score)).score) == 0


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize(("rule", "score"), [("objectness", 1.0), ("product", 0.5)])
def test_an_untrained_class_output_does_not_halve_the_score(rule, score, multi_label):
    manifest = manifest_of(classes=1, score_rule=rule)
    maps = [np.zeros(shape, np.float32) for shape in manifest.output_shapes]
    maps[1][4, 0, 0] = 20

    found = decode(maps, manifest, Settings(multi_label=multi_label))

    assert found.score.max() == pytest.approx(score)


@each_manifest
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_non_finite_output_is_an_error_and_never_no_objects(manifest, value):
    maps = [np.full_like(raw, value) for raw in one_image(manifest)]

    with pytest.raises(ModelError, match="NaN or infinite"):
        decode(maps, manifest, Settings(conf=1))


@pytest.mark.parametrize("field", [0, 2, 6], ids=["centre", "size", "class"])
def test_one_nan_in_a_confident_cell_is_an_error_that_advises_fp32(field):
    manifest = manifest_of(precision="fp16")
    maps = one_image(manifest)
    maps[0][4, 1, 1], maps[0][field, 1, 1] = 5, np.nan

    with pytest.raises(ModelError, match="Use fp32"):
        decode(maps, manifest, Settings())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_extreme_logits_of_either_precision_decode_to_finite_float32(dtype):
    manifest = MANIFESTS["darknet"]
    maps = [(np.sign(raw) * 60000).astype(dtype) for raw in one_image(manifest)]

    found = decode(maps, manifest, Settings())

    assert len(found.score) > 0
    assert np.isfinite(found.xyxy).all()
    assert found.xyxy.dtype == found.score.dtype == np.float32
