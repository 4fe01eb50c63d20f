"""Run an ONNX file with ONNX Runtime, on the CPU or on our CUDA stream."""

import copy
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

import numpy as np

from yoloship.artefact.onnx_file import restore_float
from yoloship.artefact.onnx_session import onnxruntime, open_session
from yoloship.artefact.reader import OnnxModel
from yoloship.errors import DeviceError
from yoloship.extras import install_command
from yoloship.runtime.backends.checks import check_onnx
from yoloship.runtime.backends.sparse_heads import SparseNetwork, make_sparse
from yoloship.runtime.decode import Floats
from yoloship.runtime.devices import choose_gpu, placed
from yoloship.runtime.gpu.interface import Cuda, DeviceArray
from yoloship.runtime.runner import CpuNetwork, CpuRunner, Runner, RunOptions

NAME, CUDA_PROVIDER = "onnxruntime", "CUDAExecutionProvider"
_DTYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}


def describe() -> str:
    return placed(f"{NAME} {onnxruntime.__version__}", _has_cuda())


def open_runner(model: OnnxModel, run: RunOptions) -> Runner:
    target = model.manifest.target
    # The CUDA provider has no integer kernels: it would only simulate a file made for the CPU.
    gpu = choose_gpu(run.device, backend_has_gpu=_has_cuda() and target != "cpu")
    if gpu and not _has_cuda():
        raise DeviceError(
            f"An ONNX file needs onnxruntime-gpu to run on {run.device}. "
            f"Uninstall onnxruntime, then run {install_command('ort-gpu')}."
        )
    check_onnx(model, run.precision)
    if gpu:
        from yoloship.runtime.gpu.runner import open_on_gpu

        return open_on_gpu(gpu, lambda cuda: CudaNetwork(model, cuda))
    proto = copy.deepcopy(model.proto)
    if target == "tensorrt":
        # A simulation. ONNX Runtime's own fusions of such a graph give wrong values for FP8,
        # saturate full-range INT8 weights without VNNI, and once truncated FP16.
        restore_float(proto)
    literal = target == "tensorrt" or run.form == "literal"
    sparse = run.form == "tuned" and not literal and make_sparse(proto, model.manifest)
    network = DenseNetwork(open_session(proto, model.origin, literal=literal), model)
    return CpuRunner(SparseNetwork(model.manifest, NAME, network.run) if sparse else network)


def _has_cuda() -> bool:
    return CUDA_PROVIDER in onnxruntime.get_available_providers()


class DenseNetwork(CpuNetwork):
    backend = NAME

    def __init__(self, session: Any, model: OnnxModel) -> None:
        self.manifest, self._session = model.manifest, session
        self._inputs = {each.name: _DTYPES[each.type] for each in session.get_inputs()}

    def run(self, batch: np.ndarray, *others: np.ndarray) -> list[Floats]:
        given = zip(self._inputs.items(), (batch, *others), strict=True)
        feed = {name: array.astype(dtype, copy=False) for (name, dtype), array in given}
        return list(self._session.run(None, feed))


class CudaNetwork:
    backend = NAME

    def __init__(self, model: OnnxModel, cuda: Cuda) -> None:
        proto, self.manifest, origin = model
        with redirect_stdout(sys.stderr):  # it prints, and standard output may hold JSON
            onnxruntime.preload_dlls()
        settings = {"device_id": cuda.ordinal, "user_compute_stream": cuda.stream, "use_tf32": 0}
        provider = CUDA_PROVIDER, {key: str(value) for key, value in settings.items()}
        session = open_session(proto, origin, provider, literal=self.manifest.target is not None)
        if session.get_providers()[0] != CUDA_PROVIDER:  # it falls back with only a warning
            raise DeviceError(
                f"{origin}: ONNX Runtime's CUDA provider did not load; check its CUDA and cuDNN "
                "libraries, or ask for device cpu."
            )
        self._session, self._ordinal = session, cuda.ordinal
        self._tensors = [*session.get_inputs(), *session.get_outputs()]
        self.input_dtype: np.dtype = np.dtype(_DTYPES[self._tensors[0].type])
        self.output_dtype: np.dtype = np.dtype(_DTYPES[self._tensors[1].type])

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
