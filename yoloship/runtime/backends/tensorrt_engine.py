"""Run a TensorRT plan on our CUDA stream."""

import logging
import shlex
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from yoloship.artefact.manifest import BatchRange, Manifest
from yoloship.artefact.reader import Engine, onnx_beside
from yoloship.cache import CacheFile
from yoloship.errors import DeviceError, MissingExtraError, ModelError
from yoloship.extras import install_command
from yoloship.runtime import devices
from yoloship.runtime.backends.checks import check_precision, check_shapes
from yoloship.runtime.backends.tensorrt_library import (
    Flavour,
    TensorRT,
    can_run,
    installed_flavours,
    load_tensorrt,
)
from yoloship.runtime.devices import DRIVER_ADVICE, Gpu, choose_gpu, placed
from yoloship.runtime.gpu.interface import ALIGNMENT, Cuda, DeviceArray
from yoloship.runtime.runner import Runner, RunOptions

log = logging.getLogger(__name__)


def describe() -> str:
    if devices.driver_version() is None:
        raise DeviceError(f"An engine needs an NVIDIA GPU. {DRIVER_ADVICE}")
    gpu = choose_gpu("cuda")
    if not (usable := [flavour for flavour in installed_flavours() if can_run(flavour, gpu)]):
        raise MissingExtraError(f"No TensorRT here targets {gpu}. Run {install_command('trt')}.")
    return placed(" or ".join(str(load_tensorrt(flavour)) for flavour in usable), True)


def open_runner(engine: Engine, run: RunOptions) -> Runner:
    _, manifest, path, built_from = engine
    check_precision(manifest, run.precision, path)
    if manifest.host:
        raise ModelError(
            f"{path}: layout {manifest.host.layout} is for other programs. Here, use "
            f"{built_from}, or export that with --layout decoded."
        )
    if (gpu := choose_gpu(run.device)) is None:
        raise DeviceError(
            f"{path}: an engine runs only on an NVIDIA GPU, with the `cuda` extra installed. "
            f"On the CPU, use the ONNX file that it was built from, {built_from}."
        )
    from yoloship.runtime.gpu.runner import open_on_gpu

    library = load_tensorrt(flavour_for(manifest))
    return open_on_gpu(gpu, lambda cuda: EngineNetwork(engine, library, gpu, cuda))


def flavour_for(manifest: Manifest) -> Flavour:
    flavours = [manifest.engine.builder] if manifest.engine else installed_flavours()
    return flavours[0] if flavours else "tensorrt"


class EngineNetwork:
    def __init__(self, stored: Engine, library: TensorRT, gpu: Gpu, cuda: Cuda) -> None:
        self.library, self.backend = library, str(library.flavour)
        plan, manifest, path, _ = stored
        runtime = library.module.Runtime(library.logger)
        if (engine := runtime.deserialize_cuda_engine(plan)) is None:
            raise _load_error(path, manifest, library, gpu)
        self._read_tensors(engine, manifest, path)
        self._objects = _Objects(runtime, engine)
        if self.backend == "tensorrt_rtx":
            inputs = plan, library.version, str(gpu), devices.driver_version()
            self._kernels = CacheFile("rtx-kernels", inputs)
            self._objects = _Objects(runtime, engine, *self._configure_rtx(engine))

        # TensorRT-RTX's capturable plans accept no other memory than ours. Every context shares
        # it, since they run in turn on one stream.
        nbytes = max(engine.device_memory_size_v2, ALIGNMENT)
        self._scratch = cuda.allocate(nbytes), nbytes
        weakref.finalize(self, _free, cuda, self._scratch[0]).atexit = False

    def bind(self, images: DeviceArray, outputs: Sequence[DeviceArray], stream: int) -> "_Slot":
        # A captured graph freezes its context's shapes and addresses, so each slot has its own.
        trt, engine, config = self.library.module, self._objects.engine, self._objects.config
        user_managed = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        context = engine.create_execution_context(user_managed if config is None else config)
        arrays = zip(self._names, [images, *outputs], strict=True)
        if not (
            context is not None
            and context.set_input_shape(self._names[0], images.shape)
            and all(context.set_tensor_address(name, array.address) for name, array in arrays)
        ):
            raise self._setup_error()
        context.set_device_memory(*self._scratch)
        return _Slot(context, self, config is None or context.is_stream_capturable(stream))

    def save_kernels(self) -> None:
        if (cache := self._objects.cache) is not None and (blob := cache.serialize()) is not None:
            self._kernels.write(bytes(blob))

    def _configure_rtx(self, engine: Any) -> tuple[Any, Any]:
        trt = self.library.module
        if (config := engine.create_runtime_config()) is None:
            raise self._setup_error()
        user_managed = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        config.set_execution_context_allocation_strategy(user_managed)
        # By default it would run, and we would capture, slow stand-in kernels.
        eager = trt.DynamicShapesKernelSpecializationStrategy.EAGER
        config.dynamic_shapes_kernel_specialization_strategy = eager
        if (cache := config.create_runtime_cache()) is None:
            return config, None
        if (kernels := self._kernels.read()) and not cache.deserialize(kernels):
            log.debug("The kernel cache was refused: %s", self.library.take_errors())
        return config, cache if config.set_runtime_cache(cache) else None

    def _read_tensors(self, engine: Any, manifest: Manifest, path: Path) -> None:
        trt = self.library.module
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        shape_of = {name: tuple(engine.get_tensor_shape(name)) for name in names}
        inputs = [name for name in names if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
        # The order of an engine's outputs is not promised; the finest map is the widest.
        outputs = [name for name in names if name not in inputs]
        self._names = inputs + sorted(outputs, key=lambda name: shape_of[name][2:], reverse=True)
        check_shapes(manifest, [shape_of[name] for name in self._names], path)

        floats = {trt.DataType.FLOAT: "float32", trt.DataType.HALF: "float16"}
        dtypes = [floats.get(engine.get_tensor_dtype(name)) for name in self._names]
        linear = all(engine.get_tensor_format(name) == trt.TensorFormat.LINEAR for name in names)
        if not linear or None in dtypes or len(set(dtypes[1:])) > 1:
            raise ModelError(f"{path}: its tensors must be linear FP32 or FP16, the outputs alike.")
        self.input_dtype: np.dtype = np.dtype(dtypes[0])
        self.output_dtype: np.dtype = np.dtype(dtypes[1])

        shapes = [shape_of[inputs[0]]] * 3
        if shapes[0][0] < 0:
            shapes = engine.get_tensor_profile_shape(inputs[0], 0)
        batch = BatchRange(*(shape[0] for shape in shapes))
        self.manifest = msgspec.structs.replace(manifest, batch=batch)

    def _setup_error(self) -> DeviceError:
        return DeviceError(f"TensorRT cannot set up the engine: {self.library.take_errors()}")


class _Objects(NamedTuple):
    """Each must outlive those after it, and a tuple is freed from its end."""

    runtime: Any
    engine: Any
    config: Any = None  # this and the cache are TensorRT-RTX's
    cache: Any = None


class _Slot:
    def __init__(self, context: Any, network: EngineNetwork, capturable: bool) -> None:
        self._held = network, context  # so that the context is freed first
        self.capturable, self._warm = capturable, False

    def enqueue(self, stream: int) -> None:
        network, context = self._held
        if not context.execute_async_v3(stream):
            raise DeviceError(f"TensorRT cannot run the engine: {network.library.take_errors()}")
        if not self._warm:  # the first run, which is never captured, compiles for this shape
            self._warm = True
            network.save_kernels()


def _free(cuda: Cuda, address: int) -> None:
    """Runs once the last context is gone, which a traceback can put off past `cuda.close`."""
    with cuda.current():
        cuda.free(address)


def _load_error(path: Path, manifest: Manifest, library: TensorRT, gpu: Gpu) -> ModelError:
    source, built = "MODEL.onnx", "another tool"
    if record := manifest.engine:
        source = str(onnx_beside(path))
        built = f"{record.builder} {record.version} for {record.targets}"
    options = "--format", "trt", "--precision", manifest.precision, "--out", str(path)
    return ModelError(
        f"{path}: built by {built}; it does not load with {library} on {gpu}. "
        f"{library.take_errors()} Rebuild it here: yoloship export {shlex.join([source, *options])}"
    )
