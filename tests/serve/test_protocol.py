"""The v2 parser returns what was sent or refuses with a 4xx, whatever the bytes."""

import json
import struct
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import manifest_of
from yoloship.serve.limits import RefusalError
from yoloship.serve.thresholds import THRESHOLDS, read_settings
from yoloship.serve.v2_reply import OUTPUTS
from yoloship.serve.v2_request import parse_inference

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("ab"), inner, max_size=2),
    max_leaves=6,
)
many = settings(max_examples=200)


def binary_request(name, datatype, shape, tail):
    size = {"binary_data_size": len(tail)}
    tensor = {"name": name, "datatype": datatype, "shape": shape, "parameters": size}
    return {"id": "a", "inputs": [tensor], "outputs": [{"name": "num_dets"}]}, tail


def files_request(files):
    tail = b"".join(struct.pack("<I", len(file)) + file for file in files)
    return binary_request("images", "BYTES", [len(files)], tail)


def json_request(shape, data):
    return {"inputs": [{"name": "bgr", "datatype": "UINT8", "shape": shape, "data": data}]}, b""


def framed(request, tail):
    text = json.dumps(request).encode()
    return text + tail, str(len(text))


def valid_requests():
    return [
        files_request([b"one", b"", b"three"]),
        binary_request("rgb", "UINT8", [2, 1, 2, 3], bytes(range(12))),
        json_request([1, 2, 3], [[[1, 2, 3], [4, 5, 6]]]),
    ]


def assert_sound_or_refused(body, json_length):
    try:
        parsed = parse_inference(body, json_length)
    except RefusalError as refusal:
        outcome = refusal.status
    else:
        outcome = 200
        assert 1 <= len(parsed.images) <= 64
        assert set(parsed.outputs) <= set(OUTPUTS)
        for image in parsed.images:
            assert isinstance(image, bytes) or (image.shape[2:], image.size > 0) == ((3,), True)
        assert sum(memoryview(image).nbytes for image in parsed.images) <= len(body)
    assert outcome in (200, 400, 413)


@given(st.lists(st.binary(max_size=20), min_size=1, max_size=5))
def test_any_files_come_out_as_they_went_in(files):
    assert parse_inference(*framed(*files_request(files))).images == files


@given(st.tuples(*[st.integers(1, 3)] * 3))
def test_binary_flat_and_nested_pixels_are_alike(size):
    pixels = np.random.default_rng(0).integers(0, 256, shape := [*size, 3], np.uint8)

    for request in (
        binary_request("bgr", "UINT8", shape, pixels.tobytes()),
        binary_request("rgb", "UINT8", shape, pixels[..., ::-1].tobytes()),
        json_request(shape, pixels.tolist()),
        json_request(shape, pixels.ravel().tolist()),
    ):
        np.testing.assert_array_equal(parse_inference(*framed(*request)).images, pixels)


@many
@given(
    st.sampled_from(valid_requests()),
    st.lists(st.tuples(st.integers(0, 250), st.integers(0, 3), st.binary(max_size=3)), max_size=3),
    st.sampled_from([0, 0, 0, -1, 1]),
)
def test_damaged_bytes_are_parsed_or_refused(request, edits, shift):
    body, length = framed(*request)
    for back, removed, added in edits:  # from the end, where the tensors are
        at = -1 - back % len(body)
        body = body[:at] + added + body[at:][removed:]

    assert_sound_or_refused(body, str(int(length) + shift))


@many
@given(
    st.integers(0, 2),
    st.sampled_from(["name", "datatype", "shape", "parameters", "data", "id", "inputs", "outputs"]),
    JSON | st.lists(st.sampled_from([-1, 0, 1, 2, 3, 65, 2**31, 2**64]), max_size=5),
    st.booleans(),
)
def test_any_value_in_any_field_is_parsed_or_refused(which, field, value, in_tensor):
    request, tail = valid_requests()[which]
    (request["inputs"][0] if in_tensor else request)[field] = value

    assert_sound_or_refused(*framed(request, tail))


@given(st.binary(max_size=40), st.none() | st.text(max_size=4) | st.integers(-2, 50).map(str))
def test_any_body_and_length_header_are_parsed_or_refused(body, json_length):
    assert_sound_or_refused(body, json_length)


@many
@given(st.sampled_from(list(THRESHOLDS)), JSON | st.text("ab01.,:=-", max_size=8))
def test_any_threshold_gives_usable_settings_or_400(name, value):
    try:
        outcome = read_settings([(name, value)], manifest_of()).floors(manifest_of())
    except RefusalError as refusal:
        outcome = refusal.status
    assert outcome == 400 if isinstance(outcome, int) else ((outcome >= 0) & (outcome <= 1)).all()


@pytest.mark.parametrize(
    ("request_", "words"),
    [
        (binary_request("images", "BYTES", [1], b"\xff\xff\xff\xffab"), "runs past the end"),
        (binary_request("images", "BYTES", [2], bytes(6)), "element 1"),
        (binary_request("images", "BYTES", [1], bytes(6)), "2 bytes follow the last"),
        (binary_request("bgr", "UINT8", [2**31, 2**31, 3], bytes(3)), "not 3"),
        ((files_request([b"ab"])[0], bytes(5)), "5 bytes follow the JSON, which declares 6"),
        (json_request([1, 1, 3], [1, 2, 256]), "<= 255"),
        (json_request([1, 1, 3], [1, 2]), "needs 3 values, not 2"),
    ],
)
def test_sizes_that_disagree_are_named(request_, words):
    with pytest.raises(RefusalError, match=words):
        parse_inference(*framed(*request_))


@pytest.mark.parametrize("field", ['"parameters": {"classes": %s}', '"outputs": %s'])
@pytest.mark.parametrize("value", ["[" + "[]," * 10**6 + "[]]", "[" * 30_000], ids=["wide", "deep"])
def test_json_made_to_fill_memory_is_refused_before_it_is_built(field, value):
    body = f'{{"inputs": [{{"data": [0]}}], {field % value}}}'.encode()
    tracemalloc.start()
    try:
        with pytest.raises(RefusalError):
            parse_inference(body, None)
        assert tracemalloc.get_traced_memory()[1] < 100_000
    finally:
        tracemalloc.stop()
