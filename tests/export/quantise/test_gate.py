"""The gate's verdict, and the evidence that it asks for."""

import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest

from tests.data.builders import detections, sample
from tests.support import manifest_of
from tests.train.shapes import write_shapes
from yoloship.artefact.reader import read_manifest
from yoloship.artefact.records import GateResult, Quantisation
from yoloship.data.records import Split
from yoloship.errors import DataError, ParityError
from yoloship.export import export
from yoloship.export.quantise import gate
from yoloship.export.quantise.samples import Samples, choose_samples

STORED = Path(__file__).parents[2] / "stored/v1/int8.onnx"
MANIFEST = manifest_of(classes=1, quantisation=Quantisation("cpu"))


def result(loss, interval):
    return GateResult("cpu", (), "ap", 20, 0.5, 0.5 - loss, 0.01, interval)


def row_of(count):
    return [[50 * place, 0, 50 * place + 40, 40] for place in range(count)]


@pytest.fixture
def measure(monkeypatch):
    """Gate backends that find the first so many of each image's labels, against all of them."""

    def detect(runner, _, settings):
        for count in runner.counts:
            found = detections(row_of(count), [0.9] * count)[: settings.max_detections]
            yield replace(found, names=MANIFEST.names)

    def run(labels, *backends):
        reference, *runners = (
            SimpleNamespace(manifest=MANIFEST, counts=counts) for counts in (labels, *backends)
        )
        monkeypatch.setattr(gate, "detect_files", detect)
        monkeypatch.setattr(gate, "open_each", lambda *_: runners)
        split = Split("val", MANIFEST.names, [sample(row_of(count)) for count in labels])
        return gate.Gate(reference, Samples([], split.paths, split), 0.03).measure(reference)

    return run


@pytest.mark.parametrize(
    ("loss", "interval", "passed"),
    [
        pytest.param(0.009, (0.0, 0.02), True, id="both within"),
        pytest.param(0.0, (-0.021, 0.021), False, id="too wide"),
        pytest.param(0.011, (0.0105, 0.0115), False, id="surely over"),
        pytest.param(-0.02, (-0.05, 0.01), True, id="wide on the side of a gain"),
        pytest.param(0.009, None, True, id="0.1.0 within"),
        pytest.param(0.011, None, False, id="0.1.0 over"),
    ],
)
def test_the_loss_must_be_within_the_limit_and_its_interval_within_twice(loss, interval, passed):
    stored = msgspec.json.encode(result(loss, interval))

    assert msgspec.json.decode(stored, type=GateResult).passed == passed


def test_a_record_of_0_1_0_opens_and_says_that_it_has_no_interval():
    for stored in read_manifest(STORED).quantisation.gates:
        assert (stored.interval, stored.passed) == (None, True)
        assert "no interval" in str(stored)


def test_a_loss_that_hangs_on_one_image_is_undecided_until_more_images_agree(measure):
    few = measure([4] * 40, [0] + [4] * 39)
    many = measure([4] * 400, ([0] + [4] * 39) * 10)

    assert few.loss == pytest.approx(many.loss)
    assert (few.passed, few.undecided, many.passed) == (False, True, True)
    assert "90% interval 0.0000 to 0.0792, which must end by 0.06" in str(few)


def test_every_backend_must_pass(measure):
    whole, lacking = [4] * 40, [0] + [4] * 39

    assert measure(whole, whole, whole).passed
    assert measure(whole, whole, lacking) == measure(whole, lacking, whole)
    assert not measure(whole, whole, lacking).passed


def test_a_loss_beyond_the_300th_box_of_crowded_images_is_seen(measure):
    found = measure([400] * 20, [300] * 20)

    assert (found.reference, found.loss) == pytest.approx((1, 0.25), abs=0.01)


def test_backgrounds_do_not_count_towards_the_20_images(measure):
    with pytest.raises(DataError, match="Only 1 of the 30 held-out images have a label"):
        measure([4] + [0] * 29)


def test_an_undecided_export_asks_for_images_and_writes_nothing(
    float_onnx, photos, tmp_path, monkeypatch
):
    monkeypatch.setattr(gate.Gate, "measure", lambda *_: result(0.005, (-0.02, 0.03)))

    with pytest.raises(ParityError, match=r"20 images cannot show.*Give more with --data"):
        export(float_onnx, precision="fp8", data=photos, out=tmp_path)

    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("count", [1, 19])
def test_fewer_than_20_validation_images_are_refused(cli, float_onnx, tmp_path, count):
    data = write_shapes(tmp_path / "data", train=30, val=count)

    code, _, error = cli(
        "export", float_onnx, "--precision", "int8", "--data", data, "--out", tmp_path / "8.onnx"
    )

    assert (code, list(tmp_path.iterdir())) == (1, [data])
    assert f"and has {count}. Add images to split 'val'" in error


def test_a_plain_folder_needs_the_30_images_that_the_refusal_asks_for(photos, tmp_path):
    folder = shutil.copytree(photos, tmp_path / "photos")
    assert len(choose_samples(folder).gate) == 20

    (folder / "1.png").unlink()
    with pytest.raises(DataError, match=r"has 19\. Give at least 30"):
        choose_samples(folder)


def test_copies_of_one_image_count_once(photos, tmp_path):
    for number in range(60):
        shutil.copy(photos / f"{min(number % 3, 1)}.png", tmp_path / f"{number:02}.png")

    with pytest.raises(DataError, match=r"and has 1\."):
        choose_samples(tmp_path)
