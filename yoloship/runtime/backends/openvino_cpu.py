"""Run an ONNX file with OpenVINO on the CPU."""

import importlib
import io
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from msgspec.structs import replace

from yoloship.artefact import onnx_file
from yoloship.artefact.onnx_graph import QDQ, OnnxView, replace_nodes
from yoloship.artefact.reader import OnnxModel
from yoloship.cache import CacheFile
from yoloship.errors import DeviceError, ModelError
from yoloship.extras import lazy_names
from yoloship.runtime.backends.checks import check_onnx
from yoloship.runtime.backends.onnx_network import PIXELS, OnnxNetwork, tuned
from yoloship.runtime.cpu import CpuRunner
from yoloship.runtime.devices import choose_gpu, cpu_identity
from yoloship.runtime.runner import Runner, RunOptions
from yoloship.threads import physical_cores, usable_cores

NAME = "openvino"
_REWRITING_CODE = sorted(
    [*Path(__file__).parents[1].glob("**/*.py"), *Path(onnx_file.__file__).parent.glob("*.py")]
)
_CONVERTER = "openvino.tools.ovc"


def _import_without_telemetry() -> Any:
    """`import openvino` imports its model converter, if it can, and that reports usage."""
    if "openvino" not in sys.modules:
        sys.modules[_CONVERTER] = None  # type: ignore[assignment]
        try:
            module = importlib.import_module("openvino")
        finally:
            del sys.modules[_CONVERTER]
        # A program's own `openvino.convert_model` then loads the converter when it is first used.
        vars(module).setdefault("__getattr__", lazy_names(convert_model=_CONVERTER))
    return importlib.import_module("openvino")


openvino = _import_without_telemetry()


@cache
def _core() -> tuple[Any, int]:
    """With the process that made it. It is kept for good: freeing the last one can crash."""
    return openvino.Core(), os.getpid()


def describe() -> str:
    return f"{NAME} {openvino.__version__.partition('-')[0]} on cpu"


def open_runner(model: OnnxModel, run: RunOptions) -> Runner:
    manifest, bf16 = model.manifest, run.precision == "bf16"
    if choose_gpu(run.device, backend_has_gpu=False):
        raise DeviceError(f"OpenVINO runs on the CPU here, and in bf16 too; not on {run.device}.")
    core, owner = _core()
    if owner != os.getpid():  # it would wait for ever for threads that the fork left behind
        raise DeviceError(
            "OpenVINO cannot run in a process that was forked after its parent used it. "
            "Use the start method 'spawn', or backend onnxruntime."
        )
    check_onnx(model, "fp32" if bf16 else run.precision)
    if manifest.target == "tensorrt":
        raise DeviceError(f"{model.origin}: laid out for TensorRT, which OpenVINO cannot simulate.")
    if not manifest.quantisation and any(node.op_type in QDQ for node in model.proto.graph.node):
        raise DeviceError(f"{model.origin}: quantised by another tool, for ONNX Runtime's kernels.")
    if bf16 and "BF16" not in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        raise DeviceError("This CPU has no bf16 instructions. Use fp32, or export in int8.")
    config: dict[str, Any] = {
        # Its default is bf16 or FP16, whatever the file says.
        "INFERENCE_PRECISION_HINT": "bf16" if bf16 else "f32",
        "NUM_STREAMS": 1,
        "CPU_RUNTIME_CACHE_CAPACITY": 256,  # the heads get a kernel for each count of cells
        "ENABLE_CPU_PINNING": False,  # two processes would pin their threads to the same cores
    }
    # It knows no CPU quota; but given a whole machine, it knows which sockets and cores to leave.
    if (threads := usable_cores(run.threads)) < physical_cores() or run.threads:
        config["INFERENCE_NUM_THREADS"] = threads
    session = _Session(*_compiled(core, model, config, run.cache_key), config)
    return CpuRunner(
        OnnxNetwork(session, replace(manifest, precision="bf16") if bf16 else manifest, NAME)
    )


def _compiled(
    core: Any, model: OnnxModel, config: dict[str, Any], key: str | None
) -> tuple[Any, bytes]:
    """The compiled model, and its stored form: one that was imported cannot be exported again."""
    rewrites = [path.read_bytes() for path in _REWRITING_CODE]
    inputs = key, config["INFERENCE_PRECISION_HINT"], openvino.__version__, cpu_identity()
    stored = CacheFile("openvino", [*inputs, *rewrites])
    if key and (blob := stored.read()):
        with suppress(RuntimeError):
            return core.import_model(io.BytesIO(blob), "CPU", config), blob
    proto = tuned(model)
    if model.manifest.quantisation:
        lay_out_int8(proto)
    try:
        compiled = core.compile_model(core.read_model(proto.SerializeToString()), "CPU", config)
    except RuntimeError as error:
        reason = " ".join(str(error).split())[-300:]
        raise ModelError(f"{model.origin}: OpenVINO cannot load it: {reason}") from error
    compiled.export_model(file := io.BytesIO())
    blob = file.getvalue()
    if key:
        stored.write(blob)
    return compiled, blob


class _Session:
    def __init__(self, compiled: Any, blob: bytes, config: dict[str, Any]) -> None:
        self._compiled, self._blob, self._config = compiled, blob, config
        self._request = compiled.create_infer_request()
        self.inputs: Sequence[str] = [name for port in compiled.inputs for name in port.names]
        self.threads: int = compiled.get_property("INFERENCE_NUM_THREADS")
        self._bound: dict[int, np.ndarray] = {}

    def run(self, *inputs: np.ndarray) -> list[np.ndarray]:
        request = self._request
        for index, array in enumerate(inputs):
            if self._bound.get(index) is not array:
                request.set_input_tensor(index, openvino.Tensor(array, shared_memory=True))
                self._bound[index] = array
        return list(request.infer(share_outputs=True).values())

    def split(self, count: int) -> Sequence["_Session"]:
        config = self._config | {"NUM_STREAMS": count, "INFERENCE_NUM_THREADS": self.threads}
        compiled = _core()[0].import_model(io.BytesIO(self._blob), "CPU", config)
        return [_Session(compiled, self._blob, config) for _ in range(count)]


def lay_out_int8(proto: onnx.ModelProto) -> None:
    """Edit a file whose Q/DQ nodes are placed for ONNX Runtime's kernels, to suit OpenVINO's.

    Those round every result. These take an activation into the convolution before it, in float,
    and copy codes as they are, so only what a quantised convolution reads needs rounding.
    """
    view = OnnxView(proto)
    wanted: set[str] = set()  # values that reach a quantised convolution through copies and sums
    for node in reversed(proto.graph.node):
        passes_on = view.copies(node) or node.op_type in _PASS_ON
        quantised = node.op_type == "Conv" and node.input[1] in view.producer
        if quantised or (passes_on and not wanted.isdisjoint(node.output)):
            wanted.update(view.data_inputs(node))

    plain: dict[str, str] = {}  # what to read in place of a value
    rounded: set[str] = set()
    nodes = []
    for node in proto.graph.node:
        node.input[:] = [plain.get(name, name) for name in node.input]
        name, source = node.output[0], next(iter(node.input), "")
        if node.op_type == "Sum" and len(node.input) == 1:
            plain[name] = source
        elif node.op_type == "QuantizeLinear" and (name not in wanted or source in rounded):
            plain.update({reader.output[0]: source for reader in view.readers[name]})
        elif name not in plain:
            copied = view.copies(node) and rounded.issuperset(view.data_inputs(node))
            if copied or node.op_type == "DequantizeLinear":
                rounded.update(node.output)
            nodes.append(node)
    replace_nodes(proto.graph, nodes)
    _narrow_stem(proto)


_PASS_ON = ("Add", "Sum", "Pad", "QuantizeLinear", "DequantizeLinear")


def _narrow_stem(proto: onnx.ModelProto) -> None:
    """Drop the fourth channel that ONNX Runtime needs, and read the pixels where they lie."""
    view, nodes = OnnxView(proto), proto.graph.node
    if [node.op_type for node in nodes[:3]] != ["Transpose", "Pad", "DequantizeLinear"]:
        return
    transpose, _, dequantise = nodes[:3]
    (stem,) = view.readers[dequantise.output[0]]
    weights = view.constants[view.producer[stem.input[1]].input[0]]
    weights.CopyFrom(onnx.numpy_helper.from_array(view.array(weights.name)[:, :3], weights.name))
    dequantise.input[0], transpose.input[0] = PIXELS, dequantise.output[0]
    stem.input[0] = transpose.output[0]
    replace_nodes(proto.graph, [dequantise, transpose, *nodes[3:]])
