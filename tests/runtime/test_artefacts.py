"""Manifests, and how an ONNX file or an engine finds its own."""

import json

import pytest

from tests.runtime.toy import changed, write_onnx
from tests.support import manifest_of
from yoloship.artefact.manifest import BatchRange, Canvas, Level, Manifest
from yoloship.artefact.options import ModelOptions
from yoloship.artefact.reader import artefact_kind, manifest_beside, read_manifest
from yoloship.artefact.records import EngineRecord, Probe
from yoloship.errors import ModelError, YoloshipError
from yoloship.files import sha256_of

VERSION_1 = """{"format_version": 1, "architecture": "yolov7-tiny", "names": ["cat", "犬"],
"levels": [{"stride": 8, "anchors": [[10, 13]], "scale_xy": 2.0, "size_rule": "squared"}],
"canvas": {"width": 64, "height": 32}, "foreign_rows": 0, "score_rule": "product",
"resize": "letterbox", "pad_value": 114, "color_order": "rgb", "eval_iou": 0.65,
"precision": "fp16", "layout": "heads", "batch": {"min": 1, "opt": 2, "max": 4},
"source_sha256": "ab", "engine": {"plan_sha256": "cd", "onnx_sha256": "ef", "builder": "tensorrt",
"version": "10.3.0", "targets": "Orin", "ran": true,
"probe": {"positions": [3], "values": [0.5], "limit": 0.1}}}"""


@pytest.fixture
def plan(tmp_path):
    (path := tmp_path / "model.engine").write_bytes(b"a plan")
    record = EngineRecord(sha256_of(path), "", "tensorrt", "10.3", "Orin", True, Probe((), (), 0.1))
    manifest_beside(path).write_text(manifest_of(engine=record).to_json())
    return path


def test_a_manifest_of_format_version_1_still_opens():
    manifest = Manifest.from_json(VERSION_1, "file")

    assert (manifest.names, manifest.levels) == (("cat", "犬"), (Level(8, ((10, 13),)),))
    assert (manifest.input_shape, manifest.output_shapes) == ((3, 32, 64), [(7, 4, 8)])
    assert (manifest.batch, manifest.engine.probe) == (
        BatchRange(1, 2, 4),
        Probe((3,), (0.5,), 0.1),
    )
    assert Manifest.from_json(manifest.to_json(), "file") == manifest


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format_version": 99, "names": 5}, "Upgrade yoloship"),
        ({"names": []}, "names"),
        ({"canvas": {"width": 60, "height": 32}}, "multiples of 8, such as 64x32"),
        ({"canvas": {"width": 10**6, "height": 32}}, "1 to 8192"),
        ({"levels": [{"stride": 0, "anchors": []}]}, "stride"),
        ({"color_order": "bgr"}, "color_order"),
        ({"batch": {"min": 4, "opt": 2, "max": 1}}, "MIN <= OPT <= MAX"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_an_unusable_manifest_is_refused_with_file_and_cause(change, cause):
    with pytest.raises(ModelError, match=f"^model.json: .*{cause}"):
        Manifest.from_json(json.dumps(json.loads(VERSION_1) | change), "model.json")


def test_sizes_are_written_width_first():
    assert Canvas.parse(" 640 X 384") == Canvas(width=640, height=384)
    assert Canvas.parse(320) == Canvas(320, 320)


@pytest.mark.parametrize("text", ["", "0", "-1", "640,384", "640x", "1:2", "2:1:3", "99999", "1e3"])
@pytest.mark.parametrize("kind", [Canvas, BatchRange])
def test_a_mistyped_size_or_batch_is_refused(kind, text):
    with pytest.raises(YoloshipError, match=r"^(Size|Batch) "):
        kind.parse(text)


def test_a_suffix_in_any_case_tells_the_kind():
    names = ["a.ONNX", "a.Plan", "a.trt", "a.engine.onnx", "a.pt", "yolov7"]

    assert list(map(artefact_kind, names)) == ["onnx", "engine", "engine", "onnx", "graph", "graph"]


def test_an_engine_is_refused_beside_another_plans_manifest(plan):
    assert changed(read_manifest(plan), engine=None) == manifest_of()
    plan.write_bytes(b"another plan")

    with pytest.raises(ModelError, match=r"not the plan that model\.engine\.json describes"):
        read_manifest(plan)


def test_a_plan_without_a_manifest_takes_its_onnx_files(plan, tmp_path):
    manifest_beside(plan).unlink()

    with pytest.raises(ModelError, match="--manifest"):
        read_manifest(plan)
    assert read_manifest(plan, ModelOptions(manifest=write_onnx(tmp_path))).architecture == "toy"


def test_a_file_with_a_fixed_grid_refuses_another_size(plan, tmp_path):
    for path in (plan, write_onnx(tmp_path, layout="decoded")):
        with pytest.raises(ModelError, match=r"built for size 64x32 only.*--size 96x96"):
            read_manifest(path, ModelOptions(size=96))


@pytest.mark.parametrize("option", ["cfg", "anchors"])
def test_a_file_that_describes_itself_refuses_a_second_description(tmp_path, option):
    with pytest.raises(ModelError, match=f"--{option} does not apply"):
        read_manifest(write_onnx(tmp_path), ModelOptions(**{option: "file"}))


def test_a_names_file_may_have_a_bom_crlf_blank_lines_and_any_alphabet(plan, tmp_path):
    (names := tmp_path / "names.txt").write_bytes("\ufeff猫 \r\n\r\n\tchien é\r\nb\r\n".encode())

    assert read_manifest(plan, ModelOptions(names=names)).names == ("猫", "chien é", "b")


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"a\nb", "2 names, but the model has 3"), (b"\n", "no class names"), (b"\xe9", "not UTF-8")],
)
def test_a_wrong_names_file_is_refused(plan, tmp_path, content, cause):
    (names := tmp_path / "names.txt").write_bytes(content)

    with pytest.raises(ModelError, match=rf"names\.txt: .*{cause}"):
        read_manifest(plan, ModelOptions(names=names))


@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.999])
def test_a_truncated_onnx_file_is_refused_by_name(tmp_path, share):
    content = (path := write_onnx(tmp_path)).read_bytes()
    path.write_bytes(content[: int(len(content) * share)])

    with pytest.raises(ModelError, match=r"model\.onnx: .*not an ONNX file"):
        read_manifest(path)
