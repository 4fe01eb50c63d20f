"""Run an ONNX file with ONNX Runtime, on the CPU or on our CUDA stream."""

import copy
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from functools import partial
from typing import Any

import numpy as np

from yoloship.artefact.onnx_file import restore_float
from yoloship.artefact.onnx_session import onnxruntime, open_session
from yoloship.artefact.reader import OnnxModel
from yoloship.errors import DeviceError
from yoloship.extras import install_command
from yoloship.runtime.backends.checks import check_onnx
from yoloship.runtime.backends.onnx_network import OnnxNetwork, tuned
from yoloship.runtime.cpu import CpuRunner
from yoloship.runtime.devices import choose_gpu, placed
from yoloship.runtime.gpu.interface import Cuda, DeviceArray
from yoloship.runtime.runner import Runner, RunOptions
from yoloship.threads import usable_cores

NAME, CUDA_PROVIDER = "onnxruntime", "CUDAExecutionProvider"
_DTYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(uint8)": np.uint8}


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
    proto, literal = model.proto, run.form == "literal"
    if target == "tensorrt":
        # A simulation. ONNX Runtime's own fusions of such a graph give wrong values for FP8,
        # saturate full-range INT8 weights without VNNI, and once truncated FP16.
        restore_float(proto := copy.deepcopy(proto))
        literal = True
    elif run.form == "tuned":
        proto = tuned(model)
    load = partial(open_session, proto.SerializeToString(), model.origin, literal=literal)
    session = CpuSession(load(threads=(threads := usable_cores(run.threads))), threads, load)
    return CpuRunner(OnnxNetwork(session, model.manifest, NAME))


def _has_cuda() -> bool:
    return CUDA_PROVIDER in onnxruntime.get_available_providers()


class CpuSession:
    def __init__(self, session: Any, threads: int, load: Callable[..., Any]) -> None:
        self._session, self.threads, self._load = session, threads, load
        self._dtypes = {each.name: _DTYPES[each.type] for each in session.get_inputs()}
        self.inputs: Sequence[str] = list(self._dtypes)

    def run(self, *inputs: np.ndarray) -> list[np.ndarray]:
        given = zip(self._dtypes.items(), inputs, strict=True)
        feed = {name: array.astype(dtype, copy=False) for (name, dtype), array in given}
        return list(self._session.run(None, feed))

    def split(self, count: int) -> Sequence["CpuSession"]:
        # One session takes calls from any threads, and each of those works beside its pool.
        return [CpuSession(self._load(threads=self.threads - count + 1), 1, self._load)] * count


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
