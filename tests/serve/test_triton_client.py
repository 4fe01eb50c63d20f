"""NVIDIA's own client gets `Detector`'s boxes."""

import base64

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException

from tests.support import assert_same_boxes
from yoloship import Detections
from yoloship.runtime.images import load_image


@pytest.fixture
def server(client):
    with triton.InferenceServerClient(client.base_url.netloc.decode()) as opened:
        yield opened


def tensor(name, array, datatype="UINT8", binary=True):
    return triton.InferInput(name, list(array.shape), datatype).set_data_from_numpy(array, binary)


def files(*contents, binary=True):
    return tensor("images", np.array(contents, object), "BYTES", binary)


def assert_result_is(result, expected):
    counts, capped = result.as_numpy("num_dets"), result.as_numpy("capped")
    assert counts.shape == capped.shape == (len(expected), 1)
    arrays = [result.as_numpy(name) for name in ("det_boxes", "det_scores", "det_classes")]
    for index, wanted in enumerate(expected):
        count = counts[index, 0]
        rows = (array[index, :count] for array in arrays)
        assert_same_boxes(Detections(*rows, (), 0, 0, capped[index, 0]), wanted)
        assert (arrays[2][index, count:] == -1).all()


def test_health_and_metadata_answer(server, detector):
    assert server.is_server_live()
    assert server.is_server_ready()
    assert server.is_model_ready("pets")
    assert server.is_model_ready("pets", "1")
    assert not server.is_model_ready("pets", "2")
    assert not server.is_model_ready("cars")
    assert "binary_tensor_data" in server.get_server_metadata()["extensions"]
    assert [model["name"] for model in server.get_model_repository_index()] == ["pets"]
    metadata = server.get_model_metadata("pets")
    assert metadata["inputs"][0] == {"name": "images", "datatype": "BYTES", "shape": [-1]}
    assert tuple(metadata["class_names"]) == detector.names


def test_the_config_parses_with_tritons_own_schema(server):
    from google.protobuf.json_format import ParseDict
    from tritonclient.grpc.model_config_pb2 import ModelConfig

    config = ParseDict(server.get_model_config("pets"), ModelConfig())

    assert [entry.name for entry in config.input] == ["images", "bgr", "rgb"]


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_encoded_images_give_detectors_boxes(server, detector, jpegs, compression):
    result = server.infer(
        "pets",
        [files(*jpegs[:11])],
        request_id="é 7",
        request_compression_algorithm=compression,
        response_compression_algorithm=compression,
    )

    assert_result_is(result, detector(jpegs[:11]))
    assert len(set(result.as_numpy("num_dets").ravel())) > 1
    assert result.get_response()["id"] == "é 7"


@pytest.mark.parametrize("binary", [True, False])
def test_a_file_and_its_pixels_in_either_order_give_the_same_boxes(server, detector, jpegs, binary):
    bgr, file = load_image(jpegs[0]), jpegs[0] if binary else base64.b64encode(jpegs[0])
    names = [output["name"] for output in server.get_model_metadata("pets")["outputs"]]
    outputs = [triton.InferRequestedOutput(name, binary) for name in reversed(names)]

    for given, count in (
        (tensor("images", np.array([[file]], object), "BYTES", binary), 1),
        (tensor("bgr", bgr, binary=binary), 1),
        (tensor("rgb", np.stack([bgr[..., ::-1]] * 2), binary=binary), 2),
    ):
        result = server.infer("pets", [given], "1", outputs)
        assert_result_is(result, [detector(jpegs[0])] * count)


def test_thresholds_travel_as_parameters(server, detector, jpegs):
    parameters = {"conf": "0.3", "iou": 0.2, "classes": "cat,2", "class_conf": "cat:0.5"}
    parameters |= {"agnostic": True, "max_detections": 2}
    expected = detector(
        jpegs[0], conf=0.3, iou=0.2, classes=[0, 2], class_conf={0: 0.5}, agnostic=True,
        max_detections=2,
    )  # fmt: skip

    result = server.infer("pets", [files(jpegs[0])], parameters=parameters, priority=1, timeout=9)

    assert_result_is(result, [expected])
    assert expected.capped


def test_no_boxes_is_an_empty_tensor(server, jpegs):
    result = server.infer("pets", [files(jpegs[0])], parameters={"conf": 1})

    assert result.as_numpy("num_dets").tolist() == [[0]]
    assert result.as_numpy("det_boxes").shape == (1, 0, 4)


def test_a_raw_request_is_one_encoded_image(client, detector, jpegs):
    header = "Inference-Header-Content-Length"
    reply = client.post("/v2/models/pets/infer?conf=0.5", content=jpegs[0], headers={header: "0"})

    result = triton.InferResult.from_response_body(reply.content, False, reply.headers[header])

    assert_result_is(result, [detector(jpegs[0], conf=0.5)])


def test_mistakes_reach_the_client_as_clear_errors(server, jpegs):
    pixels = np.zeros((1, 3, 32, 64), np.uint8)
    cases = [
        ([tensor("bgr", pixels)], "400.*height, width, 3.*not .1, 3, 32, 64"),
        ([tensor("images", pixels.astype(np.float32), "FP32")], "400.*BYTES, not FP32.*'bgr'"),
        ([tensor("input", pixels)], "400.*no input 'input'"),
        ([files(jpegs[0]), tensor("bgr", pixels)], "400.*length 1.*inputs"),
        ([files(jpegs[0], jpegs[1][:900])], "400.*Element 1.*truncated"),
        ([files(*[jpegs[0]] * 65)], "400.*1 to 64 images"),
        ([files("/photos/cat.jpg", binary=False)], "400.*base64"),
    ]
    for inputs, pattern in cases:
        with pytest.raises(InferenceServerException, match=pattern):
            server.infer("pets", inputs)
