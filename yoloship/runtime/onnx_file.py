"""An ONNX file's self-description: its manifest and its input and output shapes."""

from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from yoloship.errors import ModelError
from yoloship.runtime.manifest import METADATA_KEY, Manifest


def read_onnx(path: Path) -> onnx.ModelProto:
    try:
        proto = onnx.load(path, format="protobuf")
    except OSError as error:
        raise ModelError(f"{path}: {error.strerror}.") from error
    except (DecodeError, onnx.checker.ValidationError) as error:
        raise ModelError(f"{path}: truncated, or not an ONNX file ({error}).") from error
    if not proto.graph.output:
        raise ModelError(f"{path}: empty, or not an ONNX file.")
    return proto


def stored_manifest(proto: onnx.ModelProto, origin: object) -> Manifest | None:
    text = next((entry.value for entry in proto.metadata_props if entry.key == METADATA_KEY), None)
    return None if text is None else Manifest.from_json(text, origin)


def describe(proto: onnx.ModelProto, manifest: Manifest) -> None:
    """Store the manifest in `proto` and declare the shapes that it implies."""
    batch = "batch" if manifest.batch.dynamic else manifest.batch.max
    shapes = [manifest.input_shape, *manifest.output_shapes]
    for value, shape in zip([*proto.graph.input, *proto.graph.output], shapes, strict=True):
        dtype = value.type.tensor_type.elem_type
        value.type.CopyFrom(onnx.helper.make_tensor_type_proto(dtype, [batch, *shape]))
    del proto.graph.value_info[:]
    onnx.helper.set_model_props(proto, {METADATA_KEY: manifest.to_json()})
