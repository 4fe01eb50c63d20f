"""A plain POST gives what `Detector` gives, and bad input gets a clear refusal."""

import gzip
import io
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from tests.serve.support import NAMES, encoded, metric, png_declaring
from yoloship import Detector

THRESHOLDS = {
    "conf=0.6": {"conf": 0.6},
    "iou=0.1": {"iou": 0.1},
    "agnostic=true&iou=0.1": {"agnostic": True, "iou": 0.1},
    "max_detections=2": {"max_detections": 2},
    "classes=CAT,2": {"classes": ["cat", 2]},
    "classes=1&classes=2": {"classes": [1, 2]},
    f"class_conf=cat:0.9,{NAMES[2]}:0.6": {"class_conf": {"cat": 0.9, 2: 0.6}},
    "class_conf=0=0.9&class_conf=2=0.6": {"class_conf": {"cat": 0.9, 2: 0.6}},
}


@pytest.mark.parametrize("query", THRESHOLDS)
def test_each_threshold_gives_exactly_detectors_boxes(client, detector, jpegs, query):
    expected = detector(jpegs[0], **THRESHOLDS[query]).to_dict()

    assert client.post(f"/detect?{query}", content=jpegs[0]).json() == expected
    assert expected["detections"]
    assert expected != detector(jpegs[0]).to_dict()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "BMP"])
def test_each_accepted_format_gives_detectors_boxes(client, detector, jpegs, kind):
    file = encoded(Image.open(io.BytesIO(jpegs[0])), kind)

    assert client.post("/detect", content=file).json() == detector(file).to_dict()


def test_boxes_refer_to_the_upright_image(client, detector, jpegs):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    sideways = encoded(Image.open(io.BytesIO(jpegs[0])), "JPEG", exif=exif)

    reply = client.post("/detect", content=sideways).json()

    assert (reply["width"], reply["height"]) == (80, 120)
    assert reply == detector(sideways).to_dict()


@pytest.mark.parametrize(
    ("name", "compress"), [("gzip", gzip.compress), ("deflate", zlib.compress)]
)
def test_a_compressed_body_in_chunks_gives_the_same_boxes(client, detector, jpegs, name, compress):
    file = encoded(Image.open(io.BytesIO(jpegs[0])).resize((1000, 800), 0), "BMP")  # several steps
    packed = compress(file, 1)
    chunks = (packed[start : start + 5000] for start in range(0, len(packed), 5000))

    for content in (packed, chunks):
        reply = client.post("/detect", content=content, headers={"Content-Encoding": name})
        assert reply.json() == detector(file).to_dict()


def test_several_models_answer_under_their_own_names(start, model, detector, jpegs):
    checkpoint = model.with_suffix(".safetensors")
    client = start([model, f"größer={checkpoint}"])
    with Detector(checkpoint) as other:
        expected = other(jpegs[0]).to_dict()

    assert [each["name"] for each in client.get("/models").json()] == ["pets", "größer"]
    assert client.post("/models/größer/detect", content=jpegs[0]).json() == expected
    assert client.post("/detect", content=jpegs[0]).json() == detector(jpegs[0]).to_dict()
    for name in ("pets", "größer"):
        assert metric(client, f'yoloship_requests_total{{model="{name}",status="200"}}') == 1
        assert metric(client, f'yoloship_request_seconds_count{{model="{name}"}}') == 1
        assert metric(client, f'yoloship_batch_size_sum{{model="{name}"}}') == 1


@pytest.mark.parametrize(
    ("path", "status", "words"),
    [
        ("/detect?conf=25", 400, "conf must be between 0 and 1"),
        ("/detect?conf=nan", 400, "conf must be between 0 and 1"),
        ("/detect?iou=high", 400, "Cannot read iou"),
        ("/detect?agnostic=perhaps", 400, "Cannot read agnostic"),
        ("/detect?class_conf=cat", 400, "person:0.6"),
        ("/detect?classes=horse", 400, "no class 'horse'"),
        pytest.param("/detect?classes=" + "0," * 1001, 400, "over 1,000", id="long list"),
        ("/detect?max_detections=3001", 400, "1 to 3,000"),
        ("/detect?confidence=0.5", 400, "Unknown parameter 'confidence'"),
        ("/models/cars/detect", 404, "This server has pets"),
        ("/predict", 404, "/docs lists the routes"),
        ("/models", 405, "Method Not Allowed"),
    ],
)
def test_a_wrong_url_is_explained(client, jpegs, path, status, words):
    reply = client.post(path, content=jpegs[0])

    assert reply.status_code == status
    assert words in reply.json()["error"]


def test_a_wrong_body_is_explained(client, jpegs):
    jpeg, packed, zipped = jpegs[0], gzip.compress(jpegs[0]), {"Content-Encoding": "gzip"}
    cases = [
        ({"content": b""}, 415, "Not a JPEG"),
        ({"content": jpeg[:-500]}, 400, "truncated"),
        ({"content": jpeg[:3] + bytes(50)}, 400, "not an image"),
        ({"content": png_declaring(9000, 9000)}, 413, "9000x9000, over the limit of 64,000,000"),
        ({"content": png_declaring(2**20, 2**20)}, 413, "over the limit"),
        ({"files": {"file": jpeg}}, 415, "--data-binary"),
        ({"content": jpeg, "headers": zipped}, 400, "not valid gzip"),
        ({"content": packed[:-20], "headers": zipped}, 400, "cut short"),
        ({"content": packed + b"more", "headers": zipped}, 400, "goes on after"),
        ({"content": jpeg, "headers": {"Content-Encoding": "br"}}, 415, "use gzip"),
    ]
    for request, status, words in cases:
        reply = client.post("/detect", **request)
        assert (reply.status_code, words in reply.json()["error"]) == (status, True), reply.text


def test_a_path_or_url_in_the_body_is_never_opened(client, jpegs, tmp_path):
    (path := tmp_path / "photo.jpg").write_bytes(jpegs[0])

    for text in (str(path), path.as_uri(), f"{client.base_url}/static/icon.svg"):
        assert client.post("/detect", content=text).status_code == 415
    assert client.get("/static/..%2fapp.py").status_code == 404


@given(
    st.sampled_from(["JPEG", "PNG", "WEBP", "BMP"]),
    st.lists(st.tuples(st.integers(0, 200), st.integers(0, 255)), min_size=1, max_size=4),
)
def test_a_damaged_image_gives_boxes_or_a_4xx(client, kind, damage):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    file = bytearray(encoded(Image.linear_gradient("L").resize((16, 16)), kind, exif=exif))
    for position, value in damage:
        file[position % len(file)] = value

    assert client.post("/detect", content=bytes(file)).status_code in (200, 400, 413, 415)
    assert metric(client, "yoloship_decoded_pixels") == 0


def test_openapi_describes_the_routes_and_their_thresholds(client):
    from fastapi.openapi.models import OpenAPI

    document = client.get("/openapi.json").json()

    OpenAPI.model_validate(document)
    operation = document["paths"]["/models/{name}/detect"]["post"]
    names = ["name", "conf", "iou", "classes", "class_conf", "agnostic", "max_detections"]
    assert [parameter["name"] for parameter in operation["parameters"]] == names
    assert {"/v2/models/{name}/infer", "/metrics"} < set(document["paths"])
