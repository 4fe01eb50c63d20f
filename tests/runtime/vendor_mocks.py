"""Strict stand-ins for TensorRT and ONNX Runtime's CUDA provider, on the CUDA double.

They hold the vendors' documented rules, and compute with ONNX Runtime on the CPU. They are no GPU
run. A plan here is a version, a line end and an ONNX file.
"""

import enum
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import onnx

from tests.gpu.double import StrictCuda
from yoloship.artefact.onnx_file import stored_manifest
from yoloship.runtime.backends.onnx_runtime import CUDA_PROVIDER, onnxruntime
from yoloship.runtime.gpu.interface import ALIGNMENT, DeviceArray

RealSession = onnxruntime.InferenceSession
SCRATCH_BYTES = 4096


class NestingCuda(StrictCuda):
    """As the driver's, its context can be pushed while it is current, and outlives `close`."""

    def free(self, address):
        assert self.is_current
        assert self.recording is None
        assert not self.queue
        del self.memory[address]

    @property
    def is_current(self):
        return getattr(self._thread, "current", False)

    @contextmanager
    def current(self):
        was, self._thread.current = self.is_current, True
        try:
            yield
        finally:
            self._thread.current = was


class FakeTensorRT:
    """The module. `fail` names a call that returns None or False, as TensorRT's do on failure."""

    TensorIOMode = enum.Enum("TensorIOMode", "INPUT OUTPUT")
    DataType = enum.Enum("DataType", "FLOAT HALF INT32")
    TensorFormat = enum.Enum("TensorFormat", "LINEAR CHW4")
    ExecutionContextAllocationStrategy = enum.Enum("Allocation", "STATIC USER_MANAGED")
    DynamicShapesKernelSpecializationStrategy = enum.Enum("Specialization", "LAZY EAGER")

    class ILogger:
        INTERNAL_ERROR, ERROR, WARNING = range(3)

    def __init__(self, flavour, version):
        self.rtx, self.__version__ = flavour == "tensorrt_rtx", version
        self.cuda = self.logger = self.fail = None
        self.capturable, self.format, self.gain = True, self.TensorFormat.LINEAR, 1
        self.compilations, self.deserialized, self.freed = 0, [], []

    def Runtime(self, logger):  # noqa: N802
        self.logger = logger
        return _Runtime(self)

    def succeeds(self, call, condition=True):
        assert self.cuda.is_current, f"{call}: invalid device context"
        if ok := condition and call != self.fail:
            return ok
        self.logger.log(self.ILogger.WARNING, "mere noise")
        self.logger.log(self.ILogger.ERROR, f"{call}\nwent wrong.")
        return False


class _Object:
    """Holds no other object alive, and records when it is freed."""

    def __init__(self, trt):
        self._trt = trt

    def __del__(self):
        self._trt.freed.append(type(self).__name__.strip("_"))


class _Runtime(_Object):
    def deserialize_cuda_engine(self, plan):
        version, _, content = plan.partition(b"\n")
        if self._trt.succeeds("deserialize_cuda_engine", version.decode() == self._trt.__version__):
            return (_RtxEngine if self._trt.rtx else _Engine)(self._trt, content)
        return None


class _Engine(_Object):
    device_memory_size_v2 = SCRATCH_BYTES

    def __init__(self, trt, content):
        super().__init__(trt)
        self._session = session = RealSession(content)
        self._batch = stored_manifest(onnx.load_from_string(content), "plan").batch
        self._input, outputs = session.get_inputs()[0], session.get_outputs()
        # Coarsest first, and the input last; maps of one size keep their order.
        tensors = [*sorted(outputs, key=lambda tensor: tensor.shape[-1]), self._input]
        self._tensors = {tensor.name: tensor for tensor in tensors}
        self.num_io_tensors = len(tensors)

    def get_tensor_name(self, index):
        return list(self._tensors)[index]

    def get_tensor_shape(self, name):
        return [-1 if side == "batch" else side for side in self._tensors[name].shape]

    def get_tensor_mode(self, name):
        return self._trt.TensorIOMode["INPUT" if name == self._input.name else "OUTPUT"]

    def get_tensor_dtype(self, name):
        return self._trt.DataType["HALF" if "float16" in self._tensors[name].type else "FLOAT"]

    def get_tensor_format(self, name):
        return self._trt.format

    def get_tensor_profile_shape(self, name, profile):
        assert (name, profile) == (self._input.name, 0)
        batch = self._batch
        return [[count, *self._input.shape[1:]] for count in (batch.min, batch.opt, batch.max)]

    def create_execution_context(self, strategy):
        assert self._trt.cuda.recording is None
        assert strategy is self._trt.ExecutionContextAllocationStrategy.USER_MANAGED
        return _Context(self) if self._trt.succeeds("create_execution_context") else None


class _RtxEngine(_Engine):
    def create_runtime_config(self):
        return _Config(self._trt) if self._trt.succeeds("create_runtime_config") else None

    def create_execution_context(self, config):
        trt = self._trt
        eager = trt.DynamicShapesKernelSpecializationStrategy.EAGER
        assert config.dynamic_shapes_kernel_specialization_strategy is eager
        # The library's own rule for plans built with REQUIRE_USER_ALLOCATION, as ours are.
        allowed = config._strategy is trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if trt.succeeds("create_execution_context", allowed):
            return _RtxContext(self, config._kernels)
        return None


class _Config(_Object):
    _strategy = _kernels = dynamic_shapes_kernel_specialization_strategy = None

    def set_execution_context_allocation_strategy(self, strategy):
        self._strategy = strategy

    def create_runtime_cache(self):
        return _Cache(self._trt) if self._trt.succeeds("create_runtime_cache") else None

    def set_runtime_cache(self, cache):
        if ok := self._trt.succeeds("set_runtime_cache"):
            self._kernels = cache._kernels
        return ok


class _Cache(_Object):
    def __init__(self, trt):
        super().__init__(trt)
        self._kernels = set()  # the batch sizes compiled for

    def deserialize(self, blob):
        self._trt.deserialized.append(blob)
        if ok := self._trt.succeeds("deserialize"):
            self._kernels.update(blob)
        return ok

    def serialize(self):
        assert self._trt.cuda.recording is None
        return memoryview(bytes(sorted(self._kernels))) if self._trt.succeeds("serialize") else None


class _Context(_Object):
    def __init__(self, engine, kernels=None):
        super().__init__(engine._trt)
        self._session, self._batch = engine._session, engine._batch
        self._tensors, self._input = engine._tensors, engine._input
        self._kernels = set() if kernels is None else kernels
        self._count, self._scratch, self._addresses, self._warm = None, None, {}, False

    def set_input_shape(self, name, shape):
        self._count = shape[0]
        fits = self._batch.min <= shape[0] <= self._batch.max and name == self._input.name
        return self._trt.succeeds("set_input_shape", fits and [*shape[1:]] == self._input.shape[1:])

    def set_tensor_address(self, name, address):
        self._addresses[name] = address
        return self._trt.succeeds("set_tensor_address", address % ALIGNMENT == 0)

    def set_device_memory(self, address, nbytes):
        assert address % ALIGNMENT == 0
        assert nbytes >= SCRATCH_BYTES
        self._scratch = DeviceArray(address, (nbytes,), np.dtype(np.uint8))

    def execute_async_v3(self, stream):
        trt, cuda, session, scratch = self._trt, self._trt.cuda, self._session, self._scratch
        assert stream == cuda.stream
        assert cuda.recording is None or (self._warm and trt.capturable), "aborted inside a capture"
        ready = scratch is not None and self._addresses.keys() == self._tensors.keys()
        if not trt.succeeds("execute_async_v3", ready):
            return False
        trt.compilations += self._count not in self._kernels
        self._kernels.add(self._count)
        self._warm = True
        arrays = {
            name: DeviceArray(self._addresses[name], (self._count, *t.shape[1:]), _dtype(t))
            for name, t in self._tensors.items()
        }
        feed = {self._input.name: arrays.pop(self._input.name)}

        def run():
            cuda.view(scratch).fill(0)
            results = session.run(list(arrays), {name: cuda.view(a) for name, a in feed.items()})
            for array, result in zip(arrays.values(), results, strict=True):
                cuda.view(array)[...] = result * trt.gain

        cuda.defer(run)
        return True


class _RtxContext(_Context):
    def is_stream_capturable(self, stream):
        return self._trt.capturable


def _dtype(tensor):
    return np.dtype(np.float16 if "float16" in tensor.type else np.float32)


def cuda_session_type(cuda, loads=True):
    """A real session and a real binding, whose "cuda" addresses lie in the double's memory."""

    class Session(RealSession):
        def __init__(self, content, options, providers, **keywords):
            ((name, self.settings),) = providers
            assert name == CUDA_PROVIDER
            assert all(isinstance(value, str) for value in self.settings.values())
            assert (self.settings["device_id"], self.settings["use_tf32"]) == ("0", "0")
            super().__init__(content, options, ["CPUExecutionProvider"], **keywords)

        def get_providers(self):
            return [CUDA_PROVIDER] * loads + ["CPUExecutionProvider"]

        def io_binding(self):
            real = super().io_binding()

            def on_host(bind):
                def translated(name, device, ordinal, dtype, shape, address):
                    assert (device, ordinal) == ("cuda", cuda.ordinal)
                    view = cuda.view(DeviceArray(address, tuple(shape), np.dtype(dtype)))
                    bind(name, "cpu", 0, dtype, shape, view.ctypes.data)

                return translated

            binders = on_host(real.bind_input), on_host(real.bind_output)
            return SimpleNamespace(real=real, bind_input=binders[0], bind_output=binders[1])

        def run_with_iobinding(self, binding, run_options=None):
            assert cuda.is_current
            assert cuda.recording is None, "ONNX Runtime aborts inside another's capture"
            assert not self._enable_fallback
            assert self.settings["user_compute_stream"] == str(cuda.stream)
            cuda.defer(lambda: RealSession.run_with_iobinding(self, binding.real, run_options))

    return Session
