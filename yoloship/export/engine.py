"""Build a TensorRT plan from ONNX, with one code path for TensorRT 10, 11 and RTX. No torch."""

from yoloship.errors import DeviceError, MissingExtraError, ModelError
from yoloship.extras import install_command
from yoloship.runtime.backends.tensorrt_library import TensorRT, installed_flavours, load_tensorrt
from yoloship.runtime.devices import Gpu, first_gpu
from yoloship.runtime.manifest import Manifest

RTX_CAPABILITIES = ((8, 0), (8, 6), (8, 9))  # its default targets, with 12.0 and later
RTX_TARGETS = "compute capability 8.0, 8.6, 8.9, 12.0 and later"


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


def targets_of(library: TensorRT) -> str:
    return RTX_TARGETS if library.flavour == "tensorrt_rtx" else str(first_gpu())


def can_run(flavour: str, gpu: Gpu | None) -> bool:
    """Whether this machine has the library and a GPU for plans of this flavour."""
    if gpu is None or flavour not in installed_flavours():
        return False
    return flavour == "tensorrt" or gpu.capability in RTX_CAPABILITIES or gpu.capability >= (12, 0)


def build_plan(onnx_bytes: bytes, manifest: Manifest) -> bytes:
    """A plain plan. The network is strongly typed, so its precision is the file's."""
    library = choose_builder()
    trt = library.module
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
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise ModelError(f"{library} cannot build the engine: {library.take_errors()}")
    return bytes(plan)
