"""PyTorch as the network of the GPU pipeline."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from yoloship.model.gpu_schedule import Schedule
from yoloship.model.graph import Model
from yoloship.runtime.gpu.interface import Cuda, DeviceArray

# cuDNN's flags and the allocator's routing to a pool are process-wide.
_TORCH_STATE = threading.RLock()
_MAX_POOL_WARM_UPS = 8


class TorchDeviceNetwork:
    backend = "pytorch"

    def __init__(self, model: Model, cuda: Cuda) -> None:
        self.manifest = model.manifest
        half = model.manifest.precision == "fp16"
        self.input_dtype = self.output_dtype = np.dtype(np.float16 if half else np.float32)
        self.device = torch.device("cuda", cuda.ordinal)
        dtype = torch.float16 if half else torch.float32
        self.module = Schedule(model, cuda, self.device, dtype)
        torch.cuda.current_stream(
            self.device
        ).synchronize()  # the weights are read on another stream

    def bind(self, images: DeviceArray, outputs: Sequence[DeviceArray], stream: int) -> "_Slot":
        return _Slot(self, images, outputs, stream)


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
        self._module, self._device = network.module, network.device
        self._stream = torch.cuda.ExternalStream(stream, self._device)
        with self._ours():
            self._images, *self._outputs = (
                torch.as_tensor(a, device=self._device) for a in (images, *outputs)
            )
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

    def _run(self) -> None:
        maps = self._module(self._images.contiguous(memory_format=torch.channels_last))
        for output, raw in zip(self._outputs, maps, strict=True):
            output.copy_(raw)

    @contextmanager
    def _ours(self) -> Iterator[None]:
        flags = {"enabled": True, "benchmark": True, "deterministic": True, "allow_tf32": False}
        with (
            _TORCH_STATE,
            torch.cuda.stream(self._stream),
            torch.autocast("cuda", enabled=False),
            torch.inference_mode(),
            torch.backends.cudnn.flags(**flags),
        ):
            yield
