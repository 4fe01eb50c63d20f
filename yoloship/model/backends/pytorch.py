"""Run a model's graph in PyTorch."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from yoloship.artefact.manifest import BatchRange, Precision
from yoloship.errors import DeviceError
from yoloship.model.graph import Model
from yoloship.model.network import Network
from yoloship.runtime.cpu import CpuNetwork, CpuRunner
from yoloship.runtime.decode import Floats
from yoloship.runtime.devices import choose_gpu, placed
from yoloship.runtime.runner import Runner, RunOptions
from yoloship.threads import usable_cores

CPU_BATCH, GPU_BATCH = BatchRange(1, 1, 8), BatchRange(1, 1, 32)


def describe() -> str:
    return placed(f"pytorch {torch.__version__}", torch.cuda.is_available())


def open_runner(model: Model, run: RunOptions) -> Runner:
    if run.form != "tuned":  # none of our kernels, so any device of PyTorch's will do
        return CpuRunner(TorchNetwork(model, run.device))
    gpu = choose_gpu(run.device, backend_has_gpu=torch.cuda.is_available())
    if gpu and not torch.cuda.is_available():
        raise DeviceError(f"This PyTorch ({torch.__version__}) cannot use {run.device}.")
    if run.precision not in (None, "fp32") and not (gpu and run.precision == "fp16"):
        raise DeviceError(
            f"PyTorch runs weights in fp32, or on a GPU in fp16; not in {run.precision} here."
        )
    if gpu is None:
        return CpuRunner(TorchNetwork(model, threads=run.threads))
    from yoloship.model.backends.pytorch_gpu import TorchDeviceNetwork
    from yoloship.runtime.gpu.runner import open_on_gpu

    model = model.with_manifest(precision=run.precision or "fp32", batch=GPU_BATCH)
    return open_on_gpu(gpu, lambda cuda: TorchDeviceNetwork(model, cuda))


class TorchNetwork(CpuNetwork):
    """A model, as it is, on any torch device, with NumPy arrays in and out."""

    backend = "pytorch"

    def __init__(
        self,
        model: Model,
        device: str = "cpu",
        batch: BatchRange = CPU_BATCH,
        threads: int | None = None,
    ) -> None:
        self.manifest = model.with_manifest(batch=batch).manifest
        self._device, self._threads = device, usable_cores(threads or torch.get_num_threads())
        self.module = Network(model).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    @torch.inference_mode()
    def run(self, batch: np.ndarray) -> list[Floats]:
        images = torch.from_numpy(batch).to(self._device, memory_format=torch.channels_last)
        before = torch.get_num_threads()
        torch.set_num_threads(self._threads)
        try:
            maps = self.module(images)[: len(self.manifest.levels)]
        finally:
            torch.set_num_threads(before)
        return [np.asarray(raw.cpu()) for raw in maps]

    def trace(self, batch: Floats) -> Iterator[tuple[str, Floats]]:
        """Each layer's name and result, in order."""
        for name, value in self.module.requires_grad_(False).trace(torch.from_numpy(batch)):
            yield name, np.asarray(value)


def rounded_network(model: Model, precision: Precision = "fp16") -> TorchNetwork:
    """It computes in FP32, with its weights and each layer's result rounded to 16 bits."""

    def rounded(values: torch.Tensor) -> torch.Tensor:
        return values.to(torch.bfloat16 if precision == "bf16" else torch.float16).float()

    weights = {key: rounded(torch.tensor(value)).numpy() for key, value in model.weights.items()}
    network = TorchNetwork(replace(model, weights=weights))
    network.module.layers[0].register_forward_pre_hook(lambda _, inputs: rounded(inputs[0]))
    for layer in network.module.layers:
        layer.register_forward_hook(lambda _, inputs, result: rounded(result))
    return network
