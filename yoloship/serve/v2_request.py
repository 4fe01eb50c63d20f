"""Parse an Open Inference Protocol v2 request, with or without binary tensors."""

import base64
import math
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from msgspec import Meta, Raw, Struct

from yoloship.runtime.images import Pixels
from yoloship.serve.limits import MAX_IMAGES, MAX_JSON_BYTES, RefusalError
from yoloship.serve.v2_reply import OUTPUTS

# A request holds one of these. The name gives the channel order, so that it is never a guess.
INPUTS = {
    "images": ("BYTES", [-1]),
    "bgr": ("UINT8", [-1, -1, -1, 3]),
    "rgb": ("UINT8", [-1, -1, -1, 3]),
}
# Triton's clients send these on request; they mean nothing for one stateless queue.
_IGNORED = {"priority", "timeout", "sequence_id", "sequence_start", "sequence_end", "content_type"}
_LENGTH_BYTES = 4  # before each element of a BYTES tensor
_Count = Annotated[int, Meta(ge=0, le=2**32)]


class Inference(NamedTuple):
    images: list[bytes | Pixels]  # encoded files, or BGR pixels
    thresholds: dict[str, Any]
    outputs: dict[str, bool]  # the wanted names, and whether each goes back as binary
    id: str | None = None


class _InputParameters(Struct, frozen=True):
    binary_data_size: _Count | None = None


class _Input(Struct):
    name: str
    datatype: str
    shape: Annotated[list[_Count], Meta(max_length=8)]
    parameters: _InputParameters = _InputParameters()
    data: Raw = Raw()


class _OutputParameters(Struct, frozen=True, forbid_unknown_fields=True):
    binary_data: bool | None = None


class _Output(Struct):
    name: str
    parameters: _OutputParameters = _OutputParameters()


class _Request(Struct):
    inputs: tuple[_Input]
    id: str | None = None
    parameters: dict[str, Any] | None = None
    outputs: list[_Output] | None = None


class _Data(Struct):
    data: Raw = Raw()


class _Outline(Struct):
    """Finds the tensor's data and builds no other object, whatever the JSON holds."""

    inputs: tuple[_Data]


def parse_inference(body: bytes, json_length: str | None) -> Inference:
    """`json_length` is the Inference-Header-Content-Length header. Raises only RefusalError."""
    try:
        return _parse(body, json_length)
    except (msgspec.DecodeError, ValueError) as error:
        raise RefusalError(400, f"Bad inference request: {str(error).rstrip('.')}.") from None
    except RecursionError:
        raise RefusalError(400, "Bad inference request: the JSON is nested too deeply.") from None


def _parse(body: bytes, json_length: str | None) -> Inference:
    if json_length is None:
        split = len(body)
    elif not json_length.isdecimal() or (split := int(json_length)) > len(body):
        raise ValueError(f"Inference-Header-Content-Length must be 0 to the body's {len(body)}")
    elif split == 0:  # the protocol's raw form: the body is one tensor
        return Inference([body], {}, dict.fromkeys(OUTPUTS, True))
    text, binary = memoryview(body)[:split], memoryview(body)[split:]
    (outline,) = msgspec.json.decode(text, type=_Outline).inputs
    if len(text) - len(outline.data) > MAX_JSON_BYTES:
        raise RefusalError(413, f"Apart from its data, the JSON is over {MAX_JSON_BYTES:,} bytes.")
    request = msgspec.json.decode(text, type=_Request)
    thresholds = {k: v for k, v in (request.parameters or {}).items() if k not in _IGNORED}
    all_binary = thresholds.pop("binary_data_output", False) is True
    outputs = {}
    for output in request.outputs or map(_Output, OUTPUTS):
        if output.name not in OUTPUTS:
            raise ValueError(f"no output '{output.name}'; there are {', '.join(OUTPUTS)}")
        own = output.parameters.binary_data
        outputs[output.name] = all_binary if own is None else own
    return Inference(_images(request.inputs[0], binary), thresholds, outputs, request.id)


def _images(tensor: _Input, binary: memoryview) -> list[bytes | Pixels]:
    name, size = tensor.name, tensor.parameters.binary_data_size
    if name not in INPUTS:
        raise ValueError(f"no input '{name}'; send one of {', '.join(INPUTS)}")
    if tensor.datatype != (datatype := INPUTS[name][0]):
        raise ValueError(
            f"'{name}' is {datatype}, not {tensor.datatype}. Send encoded files as 'images' "
            "(BYTES), or pixels of any size as 'bgr' or 'rgb' (UINT8)"
        )
    if (size is None) == (len(tensor.data) == 0):
        raise ValueError(f"'{name}' needs either data or binary_data_size")
    if len(binary) != (size or 0):
        raise ValueError(f"{len(binary)} bytes follow the JSON, which declares {size or 0}")
    read = _encoded_images if datatype == "BYTES" else _pixel_images
    return read(tensor, binary)


def _encoded_images(tensor: _Input, binary: memoryview) -> list[bytes | Pixels]:
    if not tensor.shape or tensor.shape[1:] not in ([], [1]):
        raise ValueError(f"'{tensor.name}' must have shape [N] or [N, 1], not {tensor.shape}")
    count = _checked_count(tensor.shape[0])
    if len(tensor.data):
        return [base64.b64decode(text, validate=True) for text in _flat(tensor, str)]
    images: list[bytes | Pixels] = []
    for index in range(count):
        end = _LENGTH_BYTES + int.from_bytes(binary[:_LENGTH_BYTES], "little")
        if end > len(binary):
            raise ValueError(f"element {index} of '{tensor.name}' runs past the end of the body")
        images.append(bytes(binary[_LENGTH_BYTES:end]))
        binary = binary[end:]
    if len(binary):
        raise ValueError(f"{len(binary)} bytes follow the last element of '{tensor.name}'")
    return images


def _pixel_images(tensor: _Input, binary: memoryview) -> list[bytes | Pixels]:
    shape = [1, *tensor.shape] if len(tensor.shape) == 3 else tensor.shape
    if len(shape) != 4 or shape[3] != 3 or 0 in shape:
        raise ValueError(
            f"'{tensor.name}' must have shape [N, height, width, 3] or [height, width, 3], "
            f"not {tensor.shape}"
        )
    _checked_count(shape[0])
    values = bytes(_flat(tensor, int)) if len(tensor.data) else binary
    if len(values) != (needed := math.prod(shape)):
        raise ValueError(f"shape {tensor.shape} needs {needed} bytes, not {len(values)}")
    pixels = np.frombuffer(values, np.uint8).reshape(shape)
    return list(pixels if tensor.name == "bgr" else pixels[..., ::-1])


def _checked_count(count: int) -> int:
    if not 0 < count <= MAX_IMAGES:
        raise ValueError(f"a request holds 1 to {MAX_IMAGES} images, not {count}")
    return count


def _flat(tensor: _Input, kind: Any) -> list[Any]:
    """JSON data, flat or nested. The brackets go first: a list a pixel would take gigabytes."""
    text = bytes(tensor.data).translate(None, b"[]")  # neither numbers nor base64 hold any
    if (count := text.count(b",") + 1) != (needed := math.prod(tensor.shape)):
        raise ValueError(f"shape {tensor.shape} needs {needed} values, not {count}")
    element = Annotated[int, Meta(ge=0, le=255)] if kind is int else kind
    return msgspec.json.decode(b"[%b]" % text, type=list[element])  # type: ignore[valid-type]
