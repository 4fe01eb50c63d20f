"""A Triton model repository: NAME/{config.pbtxt, labels.txt, client.py, 1/model.onnx}."""

import json
import re
import shlex
from pathlib import Path

from google.protobuf.text_encoding import CEscape
from onnx import TensorProto

from yoloship.artefact.manifest import BatchRange, Manifest
from yoloship.export.source import SourceModel
from yoloship.export.targets.deployment import Tensor, as_text, label_lines
from yoloship.export.targets.nms import Nms

DEFAULT_REPOSITORY, DEFAULT_BATCH = "model_repository", BatchRange(1, 4, 8)
_TYPES: dict[int, str] = {TensorProto.FLOAT: "TYPE_FP32", TensorProto.INT32: "TYPE_INT32"}


def model_path(repository: Path, source: Path) -> Path:
    """The model is named after its source, in characters that a URL holds as they are."""
    name = re.sub(r"[^A-Za-z0-9_.-]+", "_", source.stem).strip("._-") or "model"
    return repository / name / "1" / "model.onnx"


class TritonServer(Nms):
    def side_files(self, model: Path, manifest: Manifest) -> dict[Path, str]:
        folder = model.parents[1]
        return {
            folder / "config.pbtxt": _config(folder.name, manifest, self.tensors(manifest)),
            folder / "labels.txt": as_text(label_lines(manifest)),
            folder / "client.py": Path(__file__).with_name("triton_client.py").read_text("utf-8"),
        }

    def batch(self, source: SourceModel, asked: BatchRange | None) -> BatchRange | None:
        settled = asked or source.fixed_batch or source.manifest.batch.dynamic
        return asked if settled else DEFAULT_BATCH


def how_to_serve(model: Path, manifest: Manifest) -> str:
    serve = shlex.join(["tritonserver", f"--model-repository={model.parents[2]}"])
    if manifest.target != "tensorrt":
        return f"Serve it{' (on the CPU)' if manifest.target else ''} with: {serve}"
    build = ["trtexec", f"--onnx={model}", f"--saveEngine={model.with_suffix('.plan')}"]
    if (batch := manifest.batch).dynamic:
        shape = "x".join(map(str, manifest.input_shape))
        sizes = {"min": 1, "opt": batch.opt, "max": batch.max}
        build += [f"--{kind}Shapes=images:{size}x{shape}" for kind, size in sizes.items()]
    return f"In Triton's container, run: {shlex.join(build)} --stronglyTyped && {serve}"


def _config(name: str, manifest: Manifest, tensors: list[Tensor]) -> str:
    batch = manifest.batch
    # A plan suits one TensorRT version and GPU, so ONNX is served unless only TensorRT can run it.
    platform = "tensorrt_plan" if manifest.target == "tensorrt" else "onnxruntime_onnx"
    lines = [
        "# Written by yoloship.",
        f"name: {_quoted(name)}",
        f"platform: {_quoted(platform)}",
        f"max_batch_size: {batch.max if batch.dynamic else 0}",
    ]
    for index, tensor in enumerate(tensors):
        dims = list(tensor.shape if batch.dynamic else (batch.max, *tensor.shape))
        fields = f"name: {_quoted(tensor.name)} data_type: {_TYPES[tensor.type]} dims: {dims}"
        lines.append(f"{'output' if index else 'input'} {{ {fields} }}")
    if batch.dynamic:
        lines.append("dynamic_batching { }")
    if manifest.target == "cpu":
        lines.append("instance_group { kind: KIND_CPU }  # its INT8 is laid out for the CPU")
    # What a client needs besides the shapes; it reads them back from the server.
    fields = json.dumps(
        {"resize": manifest.resize, "pad_value": manifest.pad_value, "names": manifest.names}
    )
    lines.append(f'parameters {{ key: "yoloship" value {{ string_value: {_quoted(fields)} }} }}')
    return as_text(lines)


def _quoted(text: str) -> str:
    return f'"{CEscape(text.encode(), as_utf8=False)}"'
