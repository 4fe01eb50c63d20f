"""Build a TensorRT plan from ONNX, with one code path for TensorRT 10, 11 and RTX. No torch."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from yoloship.artefact.manifest import Manifest
from yoloship.artefact.reader import read_manifest
from yoloship.cache import CacheFile
from yoloship.errors import DeviceError, MissingExtraError, ModelError
from yoloship.extras import install_command
from yoloship.runtime.backends.tensorrt_library import (
    FP8_CAPABILITY,
    TensorRT,
    installed_flavours,
    load_tensorrt,
)
from yoloship.runtime.devices import first_gpu

RTX_TARGETS = "compute capability 8.0, 8.6, 8.9, 12.0 and later"
RTX_FP8_TARGETS = "compute capability 8.9, 12.0 and later"


def choose_builder() -> TensorRT:
    """Classic TensorRT where it has the GPU that it needs to build, else TensorRT-RTX."""
    flavours = installed_flavours()
    if not flavours:
        raise MissingExtraError(
            f"Building an engine needs TensorRT. Run {install_command('trt')}; "
            "or use [trt-rtx], which builds without a GPU."
        )
    if flavours == ["tensorrt"] and not first_gpu():
        raise DeviceError(
            "TensorRT builds only on the GPU that will run the engine, and none was found. "
            f"To build without one, run {install_command('trt-rtx')}."
        )
    return load_tensorrt(flavours[0] if first_gpu() else "tensorrt_rtx")


def targets_of(library: TensorRT, manifest: Manifest) -> str:
    if library.flavour == "tensorrt":
        return str(first_gpu())
    return RTX_FP8_TARGETS if manifest.precision == "fp8" else RTX_TARGETS


def build_plan(onnx_bytes: bytes, manifest: Manifest) -> bytes:
    """A plain plan. The network is strongly typed, so its precision is the file's."""
    library = choose_builder()
    trt, gpu = library.module, first_gpu()
    too_old = manifest.precision == "fp8" and gpu is not None and gpu.capability < FP8_CAPABILITY
    if too_old and library.flavour == "tensorrt":
        raise DeviceError(f"FP8 needs compute capability 8.9 or more, and this GPU is {gpu}.")
    builder = trt.Builder(library.logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, library.logger)
    if not parser.parse(onnx_bytes):
        reasons = " ".join(str(parser.get_error(index)) for index in range(parser.num_errors))
        raise ModelError(f"{library} cannot parse the network: {reasons}")

    config = builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)  # on by default, and not FP32
    if library.flavour == "tensorrt_rtx":
        config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # allows graph capture
    if (batch := manifest.batch).dynamic:
        profile = builder.create_optimization_profile()
        shapes = [(size, *manifest.input_shape) for size in (batch.min, batch.opt, batch.max)]
        tensor = network.get_input(0)
        profile.set_shape(tensor.name, *shapes)
        config.add_optimization_profile(profile)
    with timing_cache(library, config):
        plan = _interruptible(
            lambda: builder.build_serialized_network(network, config), trt, config
        )
        if plan is None:
            raise ModelError(f"{library} cannot build the engine: {library.take_errors()}")
    return bytes(plan)


def _interruptible(build: Callable[[], Any], trt: Any, config: Any) -> Any:
    """On the main thread, Ctrl-C would be raised inside one of TensorRT's callbacks, and lost."""
    stop = threading.Event()

    class Monitor(trt.IProgressMonitor):
        def phase_start(self, name: str, parent: str | None, steps: int) -> None: ...

        def phase_finish(self, name: str) -> None: ...

        def step_complete(self, name: str, step: int) -> bool:
            return not stop.is_set()

    monitor = Monitor()  # held here, since it must outlive the build
    config.progress_monitor = monitor
    with ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(build).result()
        finally:
            stop.set()


def plan_built_earlier(path: Path, onnx_sha256: str, manifest: Manifest) -> bytes | None:
    """The plan at `path`, if the same file went through the same builder for the same GPU."""
    try:
        record = read_manifest(path).engine
    except ModelError:
        return None
    library = choose_builder()
    inputs = onnx_sha256, library.flavour, library.version, targets_of(library, manifest)
    same = record and (record.onnx_sha256, record.builder, record.version, record.targets) == inputs
    return path.read_bytes() if same else None


@contextmanager
def timing_cache(library: TensorRT, config: Any) -> Iterator[None]:
    """Keep the kernel timings of one build for the next. They do not depend on the weights."""
    if library.flavour == "tensorrt_rtx":  # it times nothing
        yield
        return
    cache = CacheFile("timing", [str(library), str(first_gpu())])
    timings = config.create_timing_cache(cache.read())
    if timings is None or not config.set_timing_cache(timings, False):  # another device's
        library.take_errors()
        config.set_timing_cache(timings := config.create_timing_cache(b""), False)
    yield
    cache.write(bytes(timings.serialize()))
