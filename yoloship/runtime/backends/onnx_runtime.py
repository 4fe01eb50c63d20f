"""Run an ONNX file with ONNX Runtime, on the CPU or on our CUDA stream."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # it is on unless this precedes the import

import copy
import math
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

from yoloship.artefact.manifest import Manifest, Precision
from yoloship.artefact.onnx_file import dimensions, restore_float
from yoloship.artefact.options import ModelOptions
from yoloship.artefact.reader import open_onnx
from yoloship.errors import DeviceError, ModelError
from yoloship.extras import install_command, require
from yoloship.runtime.backends import sparse_heads
from yoloship.runtime.backends.checks import check_precision, check_shapes
from yoloship.runtime.decode import Floats, Survivors
from yoloship.runtime.devices import choose_gpu
from yoloship.runtime.gpu.interface import Cuda, DeviceArray
from yoloship.runtime.runner import CpuRunner, Runner

CUDA_PROVIDER = "CUDAExecutionProvider"
_DTYPES: dict[str, np.dtype] = {
    "tensor(float)": np.dtype(np.float32),
    "tensor(float16)": np.dtype(np.float16),
}


def open_pipeline(
    path: Path, options: ModelOptions, device: str, precision: Precision | None
) -> Runner:
    has_cuda = CUDA_PROVIDER in onnxruntime.get_available_providers()
    proto, manifest = open_onnx(path, options)
    # The CUDA provider has no integer kernels: it would only simulate a file made for the CPU.
    gpu = choose_gpu(device, backend_has_gpu=has_cuda and manifest.target != "cpu")
    if gpu and not has_cuda:
        raise DeviceError(
            f"An ONNX file needs onnxruntime-gpu to run on {device}. "
            f"Uninstall onnxruntime, then run {install_command('ort-gpu')}."
        )
    check_precision(manifest, precision, path)
    if gpu is None:
        declared = [dimensions(value) for value in (*proto.graph.input, *proto.graph.output)]
        if manifest.target != "tensorrt" and sparse_heads.make_sparse(proto, manifest):
            check_shapes(manifest, declared, path)
            return CpuRunner(SparseCpuNetwork(proto, manifest, path))
        return CpuRunner(CpuNetwork(proto, manifest, path))
    open_on_gpu = require("yoloship.runtime.gpu.runner").open_on_gpu
    return open_on_gpu(gpu, lambda cuda: CudaNetwork(proto, manifest, path, cuda))


def open_session(
    proto: onnx.ModelProto,
    origin: object,
    provider: Any = "CPUExecutionProvider",
    *,
    literal: bool = False,
    in_order: bool = False,
) -> Any:
    """`literal` fuses nothing, for comparisons; `in_order` runs the nodes as they are listed."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    # Idle workers would otherwise spin on the cores that letterbox and NMS need.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if literal:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if in_order:
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    try:
        session = onnxruntime.InferenceSession(
            proto.SerializeToString(), options, [provider], enable_fallback=False
        )
    except Exception as error:  # its errors share no narrower base class
        raise ModelError(f"{origin}: ONNX Runtime cannot load it: {error}") from error
    session.disable_fallback()  # older releases ignore the argument
    return session


class _Network:
    backend = "onnxruntime"

    def __init__(self, session: Any, manifest: Manifest, origin: object) -> None:
        self.manifest = manifest
        self._session = session
        self._tensors = [*session.get_inputs(), *session.get_outputs()]
        if manifest.levels:  # a foreign file's manifest was read from these very shapes
            check_shapes(manifest, [tensor.shape for tensor in self._tensors], origin)
        self.input_dtype: np.dtype = _DTYPES[self._tensors[0].type]
        self.output_dtype: np.dtype = _DTYPES[self._tensors[1].type]


class CpuNetwork(_Network):
    def __init__(
        self, proto: onnx.ModelProto, manifest: Manifest, origin: object, *, literal: bool = False
    ) -> None:
        if manifest.target == "tensorrt":
            # A simulation. ONNX Runtime's own fusions of such a graph give wrong values for FP8,
            # saturate full-range INT8 weights without VNNI, and once truncated FP16.
            restore_float(proto := copy.deepcopy(proto))
            literal = True
        super().__init__(open_session(proto, origin, literal=literal), manifest, origin)

    def run(self, batch: Floats) -> list[Floats]:
        feed = {self._tensors[0].name: batch.astype(self.input_dtype, copy=False)}
        return list(self._session.run(None, feed))


class SparseCpuNetwork:
    """A graph that `make_sparse` has rewritten."""

    backend = _Network.backend

    def __init__(self, proto: onnx.ModelProto, manifest: Manifest, origin: object) -> None:
        self.manifest = manifest
        self._session, self._input = open_session(proto, origin), proto.graph.input[0].name

    def run(self, batch: Floats) -> list[Floats]:
        return sparse_heads.read_maps(self._outputs(batch, math.nan), len(batch), self.manifest)

    def survivors(self, batch: Floats, floor: float) -> list[Survivors]:
        outputs = self._outputs(batch, floor)
        return sparse_heads.read_survivors(outputs, len(batch), self.manifest, floor)

    def _outputs(self, batch: Floats, floor: float) -> list[np.ndarray]:
        feed = {self._input: batch, sparse_heads.FLOOR: np.array(floor, np.float32)}
        return list(self._session.run(None, feed))


class CudaNetwork(_Network):
    def __init__(
        self, proto: onnx.ModelProto, manifest: Manifest, origin: object, cuda: Cuda
    ) -> None:
        with redirect_stdout(sys.stderr):  # it prints, and standard output may hold JSON
            onnxruntime.preload_dlls()
        settings = {"device_id": cuda.ordinal, "user_compute_stream": cuda.stream, "use_tf32": 0}
        provider = CUDA_PROVIDER, {key: str(value) for key, value in settings.items()}
        session = open_session(proto, origin, provider, literal=manifest.target is not None)
        if session.get_providers()[0] != CUDA_PROVIDER:  # it falls back with only a warning
            raise DeviceError(
                f"{origin}: ONNX Runtime's CUDA provider did not load; check its CUDA and cuDNN "
                "libraries, or ask for device cpu."
            )
        super().__init__(session, manifest, origin)
        self._ordinal = cuda.ordinal

    def bind(self, images: DeviceArray, outputs: Sequence[DeviceArray], stream: int) -> "_Slot":
        binding = self._session.io_binding()
        for tensor, array in zip(self._tensors, [images, *outputs], strict=True):
            bind = binding.bind_input if array is images else binding.bind_output
            bind(tensor.name, "cuda", self._ordinal, array.dtype.type, array.shape, array.address)
        return _Slot(self._session, binding)


class _Slot:
    capturable = False  # ONNX Runtime aborts inside another's capture

    def __init__(self, session: Any, binding: Any) -> None:
        self._session, self._binding = session, binding

    def enqueue(self, stream: int) -> None:
        self._session.run_with_iobinding(self._binding)  # on the stream it was created with
