"""Run a TensorRT plan on our CUDA stream."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from yoloship.errors import DeviceError, ModelError
from yoloship.extras import require
from yoloship.runtime.artefacts import onnx_beside, read_manifest
from yoloship.runtime.backends.checks import check_precision, check_shapes
from yoloship.runtime.backends.tensorrt_library import TensorRT, installed_flavours, load_tensorrt
from yoloship.runtime.devices import Gpu, choose_gpu
from yoloship.runtime.gpu.interface import DeviceArray
from yoloship.runtime.manifest import BatchRange, Manifest, Precision
from yoloship.runtime.options import ModelOptions
from yoloship.runtime.pipeline import Pipeline


def open_pipeline(
    path: Path, options: ModelOptions, device: str, precision: Precision | None
) -> Pipeline:
    manifest = read_manifest(path, options)
    check_precision(manifest, precision, path)
    if (gpu := choose_gpu(device)) is None:
        raise DeviceError(
            f"{path}: an engine runs only on an NVIDIA GPU, with the `cuda` extra installed. "
            f"On the CPU, use the ONNX file that it was built from, "
            f"{options.manifest or onnx_beside(path)}."
        )
    return open_plan(path, manifest, gpu)


def open_plan(path: Path, manifest: Manifest, gpu: Gpu) -> Pipeline:
    flavours = [manifest.engine.builder] if manifest.engine else installed_flavours()
    library = load_tensorrt(flavours[0] if flavours else "tensorrt")
    open_on_gpu = require("yoloship.runtime.gpu.pipeline").open_on_gpu
    return open_on_gpu(gpu, lambda _: EngineNetwork(path, manifest, library, gpu))


class EngineNetwork:
    def __init__(self, path: Path, manifest: Manifest, library: TensorRT, gpu: Gpu) -> None:
        trt, self._library, self.backend = library.module, library, library.flavour
        self._runtime = runtime = trt.Runtime(library.logger)  # must outlive the engine
        self._engine = engine = runtime.deserialize_cuda_engine(path.read_bytes())
        if engine is None:
            record = manifest.engine
            source = onnx_beside(path) if record else "MODEL.onnx"
            built = (
                f"{record.builder} {record.version} for {record.targets}"
                if record
                else "another tool"
            )
            raise ModelError(
                f"{path}: built by {built}; it does not load with {library} on {gpu}. "
                f'Rebuild it here: yoloship export "{source}" '
                f'--format trt --out "{path}". {library.take_errors()}'
            )
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        shape_of = {name: tuple(engine.get_tensor_shape(name)) for name in names}
        inputs = [name for name in names if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
        # The order of an engine's outputs is not promised; the finest map is the widest.
        outputs = sorted(set(names) - set(inputs), key=lambda name: -shape_of[name][-1])
        self._names = inputs + outputs
        check_shapes(manifest, [shape_of[name] for name in self._names], path)

        floats = {trt.DataType.FLOAT: np.dtype(np.float32), trt.DataType.HALF: np.dtype(np.float16)}
        dtypes = [floats.get(engine.get_tensor_dtype(name)) for name in self._names]
        linear = all(engine.get_tensor_format(name) == trt.TensorFormat.LINEAR for name in names)
        if not linear or dtypes[0] is None or dtypes[1] is None or len(set(dtypes[1:])) > 1:
            raise ModelError(f"{path}: its tensors must be linear FP32 or FP16, the outputs alike.")
        self.input_dtype: np.dtype = dtypes[0]
        self.output_dtype: np.dtype = dtypes[1]

        shapes = [shape_of[inputs[0]]] * 3
        if shapes[0][0] < 0:
            shapes = engine.get_tensor_profile_shape(inputs[0], 0)
        batch = BatchRange(*(shape[0] for shape in shapes))
        self.manifest = msgspec.structs.replace(manifest, batch=batch)

    def bind(self, images: DeviceArray, outputs: Sequence[DeviceArray], stream: int) -> "_Slot":
        # A captured graph freezes its context's shapes and addresses, so each slot has its own.
        trt, engine, rtx = self._library.module, self._engine, self.backend == "tensorrt_rtx"
        runtime_config = None
        if rtx:  # by default it would run, and we would capture, slow stand-in kernels
            runtime_config = engine.create_runtime_config()
            eager = trt.DynamicShapesKernelSpecializationStrategy.EAGER
            runtime_config.dynamic_shapes_kernel_specialization_strategy = eager
        context = engine.create_execution_context(*([runtime_config] if rtx else []))
        arrays = zip(self._names, [images, *outputs], strict=True)
        if not (
            context is not None
            and context.set_input_shape(self._names[0], images.shape)
            and all(context.set_tensor_address(name, array.address) for name, array in arrays)
        ):
            raise DeviceError(f"TensorRT cannot set up the engine: {self._library.take_errors()}")
        capturable = not rtx or context.is_stream_capturable(stream)
        return _Slot(context, runtime_config, self._library, capturable)


class _Slot:
    def __init__(self, context: Any, config: Any, library: TensorRT, capturable: bool) -> None:
        self._context, self._library, self.capturable = context, library, capturable
        self._config = config  # must outlive the context

    def enqueue(self, stream: int) -> None:
        context = self._context
        if not context.execute_async_v3(stream):
            raise DeviceError(f"TensorRT cannot run the engine: {self._library.take_errors()}")
