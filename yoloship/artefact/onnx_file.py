"""An ONNX file's self-description: its manifest and its input and output shapes."""

from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, numpy_helper

from yoloship.artefact.manifest import METADATA_KEY, Manifest
from yoloship.artefact.onnx_graph import rename_values, replace_nodes
from yoloship.errors import ModelError

# A host layout wraps the network in nodes and constants that all carry this prefix.
HOST_PREFIX = "yoloship.host/"
HOST_INPUT, HOST_TABLE = HOST_PREFIX + "input", HOST_PREFIX + "decoded"
CREDITS = ("author", "license")  # keys of the metadata
HALF_SUFFIX = "/fp16"  # on the FP16 side of a value that is cast
SHADOWED_SUFFIX = "/yoloship.network"  # on a value whose own name the host needs


def read_onnx(path: Path, content: bytes | None = None) -> onnx.ModelProto:
    try:
        proto = onnx.load_from_string(content) if content else onnx.load(path, format="protobuf")
    except OSError as error:
        raise ModelError(f"{path}: {error.strerror}.") from error
    except (DecodeError, onnx.checker.ValidationError) as error:
        raise ModelError(f"{path}: truncated, or not an ONNX file ({error}).") from error
    if not proto.graph.output:
        raise ModelError(f"{path}: empty, or not an ONNX file.")
    return proto


def opset_of(proto: onnx.ModelProto) -> int:
    return next(each.version for each in proto.opset_import if each.domain in ("", "ai.onnx"))


def metadata(proto: onnx.ModelProto) -> dict[str, str]:
    """Our own entries of a file's metadata."""
    return {entry.key: entry.value for entry in proto.metadata_props if "yoloship." in entry.key}


def set_metadata(proto: onnx.ModelProto, key: str, value: str) -> None:
    """Of another tool's entries, only the credits stay true of an edited file."""
    credits = {entry.key: entry.value for entry in proto.metadata_props if entry.key in CREDITS}
    onnx.helper.set_model_props(proto, credits | metadata(proto) | {key: value})


def stored_manifest(proto: onnx.ModelProto, origin: object) -> Manifest | None:
    text = metadata(proto).get(METADATA_KEY)
    return None if text is None else Manifest.from_json(text, origin)


def describe(proto: onnx.ModelProto, manifest: Manifest) -> None:
    """Store the manifest in `proto` and declare the shapes that it implies."""
    batch = "batch" if manifest.batch.dynamic else manifest.batch.max
    shapes = [manifest.input_shape, *manifest.output_shapes]
    for value, shape in zip([*proto.graph.input, *proto.graph.output], shapes, strict=True):
        dtype = value.type.tensor_type.elem_type
        value.type.CopyFrom(onnx.helper.make_tensor_type_proto(dtype, [batch, *shape]))
    del proto.graph.value_info[:]
    set_metadata(proto, METADATA_KEY, manifest.to_json())


def remove_host(proto: onnx.ModelProto, origin: object) -> None:
    """Edit a file in a host layout back to its `decoded` network, which `describe` then shapes."""
    graph = proto.graph
    ends = {node.name: node for node in graph.node if node.name in (HOST_INPUT, HOST_TABLE)}
    if len(ends) != 2 or not all(node.input and node.output for node in ends.values()):
        raise ModelError(f"{origin}: another tool has rewritten its graph. Use the original file.")
    names = ends[HOST_INPUT].output[0], ends[HOST_TABLE].input[0]
    for values, name in zip((graph.input, graph.output), names, strict=True):
        del values[:]
        values.append(onnx.helper.make_tensor_value_info(name, TensorProto.FLOAT, None))
    for entries in (graph.node, graph.initializer):
        for index in reversed(range(len(entries))):
            if entries[index].name.startswith(HOST_PREFIX):
                del entries[index]
    rename_values(graph, lambda name: name.removesuffix(SHADOWED_SUFFIX))


def restore_float(proto: onnx.ModelProto) -> None:
    """Edit a file to FP32, without our casts to FP16. Weights stay as they were rounded."""
    graph = proto.graph
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for tensor in [*graph.initializer, *(attribute.t for attribute in attributes)]:
        if tensor.data_type == TensorProto.FLOAT16:
            values = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    for value in [*graph.input, *graph.output]:
        if value.type.tensor_type.elem_type == TensorProto.FLOAT16:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    for attribute in attributes:
        if attribute.name == "to" and attribute.i == TensorProto.FLOAT16:  # a Cast
            attribute.i = TensorProto.FLOAT
    plain: dict[str, str] = {}
    nodes = []
    for node in graph.node:
        sides = sorted([*node.input, *node.output])
        if node.op_type == "Cast" and sides[0] + HALF_SUFFIX == sides[1]:
            plain[sides[1]] = sides[0]
        else:
            nodes.append(node)
    replace_nodes(graph, nodes)
    rename_values(graph, lambda name: plain.get(name, name))
