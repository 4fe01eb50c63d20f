"""PyTorch as the network of the GPU pipeline."""

import logging
import subprocess
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor

from yoloship.model.backends.tensor_cores.tiles import Chip
from yoloship.model.graph import Model
from yoloship.model.network import Network
from yoloship.runtime.gpu.interface import Cuda, DeviceArray

# cuDNN's flags and the allocator's routing to a pool are process-wide.
_TORCH_STATE = threading.RLock()
_MAX_POOL_WARM_UPS = 8

Run = Callable[[Tensor, Sequence[Tensor]], None]  # fills the maps from the images

log = logging.getLogger(__name__)


class TorchDeviceNetwork:
    def __init__(self, model: Model, cuda: Cuda) -> None:
        self.manifest = model.manifest
        half = model.manifest.precision == "fp16"
        self.input_dtype = self.output_dtype = np.dtype(np.float16 if half else np.float32)
        self.device = torch.device("cuda", cuda.ordinal)
        self.run: Run
        if half and (chip := _triton_chip(self.device)):
            from yoloship.model.backends.tensor_cores.schedule import Schedule

            self.backend, self.run = "pytorch+triton", Schedule(model, self.device, chip)
        else:
            dtype = torch.float16 if half else torch.float32
            module = Network(model).to(self.device, dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
            self.backend, self.run = "pytorch", partial(_run_module, module)
        # The weights are read on another stream.
        torch.cuda.current_stream(self.device).synchronize()

    def bind(self, images: DeviceArray, outputs: Sequence[DeviceArray], stream: int) -> "_Slot":
        return _Slot(self, images, outputs, stream)


def _triton_chip(device: torch.device) -> Chip | None:
    """The GPU as our convolution kernel sees it, if that kernel can run here."""
    gpu = torch.cuda.get_device_properties(device)
    if gpu.major < 8:
        return None
    try:
        from triton.runtime import driver

        limits = driver.active.utils.get_device_properties(device.index)  # builds a C module
    except (ImportError, OSError, RuntimeError, subprocess.CalledProcessError) as error:
        log.info("Convolutions run on cuDNN, since Triton does not work here: %s", error)
        return None
    return Chip(gpu.multi_processor_count, limits["max_shared_mem"])


def _run_module(module: Network, images: Tensor, outputs: Sequence[Tensor]) -> None:
    maps = module(images.contiguous(memory_format=torch.channels_last))
    for output, raw in zip(outputs, maps, strict=True):
        output.copy_(raw)


@contextmanager
def exact_tuned_cudnn() -> Iterator[None]:
    """`cudnn.flags` would raise in a program that sets PyTorch 2.9's `fp32_precision`."""
    cudnn = torch.backends.cudnn
    conv = getattr(cudnn, "conv", None)
    no_tf32 = (cudnn, "allow_tf32", False) if conv is None else (conv, "fp32_precision", "ieee")
    switches = [(cudnn, name, True) for name in ("enabled", "benchmark", "deterministic")]
    with ExitStack() as restore:
        for owner, name, value in (*switches, no_tf32):
            restore.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


class _Slot:
    """A captured graph keeps the addresses of PyTorch's temporaries, so they live in our own pool.

    In the shared pool, other tensors would get that memory, or `empty_cache` would free it.
    """

    capturable = True

    def __init__(
        self,
        network: TorchDeviceNetwork,
        images: DeviceArray,
        outputs: Sequence[DeviceArray],
        stream: int,
    ) -> None:
        self._device = network.device
        self._stream = torch.cuda.ExternalStream(stream, self._device)
        with self._ours():
            source, *maps = (torch.as_tensor(a, device=self._device) for a in (images, *outputs))
            self._run = partial(network.run, source, maps)
            self._run()  # cuDNN picks its algorithms, with large workspaces that must not stay
            torch.cuda.empty_cache()
            self._pool: torch.cuda.MemPool | None = torch.cuda.MemPool()
        # A capture cannot allocate, so run until a run needs no more memory than the pool holds.
        segments = -1
        for _ in range(_MAX_POOL_WARM_UPS):
            self.enqueue(stream)
            if segments == (segments := len(self._pool.snapshot())):
                break

    def __del__(self) -> None:
        with _TORCH_STATE:  # a pool cannot be freed while another is in use
            self._pool = None

    def enqueue(self, stream: int) -> None:
        assert self._pool is not None
        with self._ours(), torch.cuda.use_mem_pool(self._pool, self._device):
            self._run()

    @contextmanager
    def _ours(self) -> Iterator[None]:
        with (
            _TORCH_STATE,
            torch.cuda.device(self._device),
            torch.cuda.stream(self._stream),
            torch.autocast("cuda", enabled=False),
            torch.inference_mode(),
            exact_tuned_cudnn(),
        ):
            yield
