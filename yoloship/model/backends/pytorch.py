"""Run a model's fused graph in PyTorch, behind `Detector`."""

from pathlib import Path

import numpy as np
import torch

from yoloship.artefact.manifest import BatchRange, Precision
from yoloship.artefact.options import ModelOptions
from yoloship.errors import DeviceError, ModelError
from yoloship.extras import require
from yoloship.model.graph import Model
from yoloship.model.load import has_weights, load_model
from yoloship.model.network import Network
from yoloship.model.passes.fuse import fuse
from yoloship.model.passes.rewrite import optimise
from yoloship.runtime.decode import Floats
from yoloship.runtime.devices import choose_gpu
from yoloship.runtime.runner import CpuRunner, Runner

CPU_BATCH, GPU_BATCH = BatchRange(1, 1, 8), BatchRange(1, 1, 32)


def open_pipeline(
    path: Path, options: ModelOptions, device: str, precision: Precision | None
) -> Runner:
    if not has_weights(path):
        raise ModelError(f"{path} has no weights. Train it first, or give a weight file.")
    gpu = choose_gpu(device, backend_has_gpu=torch.cuda.is_available())
    if gpu and not torch.cuda.is_available():
        raise DeviceError(f"This PyTorch ({torch.__version__}) cannot use {device}.")
    if precision not in (None, "fp32") and not (gpu and precision == "fp16"):
        raise DeviceError(
            f"PyTorch runs {path} in fp32, or on a GPU in fp16; not in {precision} here."
        )
    model = optimise(fuse(load_model(path, options)))
    if gpu is None:
        return CpuRunner(TorchNetwork(model, batch=CPU_BATCH))
    from yoloship.model.backends.pytorch_gpu import TorchDeviceNetwork

    model = model.with_manifest(precision=precision or "fp32", batch=GPU_BATCH)
    open_on_gpu = require("yoloship.runtime.gpu.runner").open_on_gpu
    return open_on_gpu(gpu, lambda cuda: TorchDeviceNetwork(model, cuda))


class TorchNetwork:
    """A model, as it is, on any torch device, with NumPy arrays in and out."""

    backend = "pytorch"

    def __init__(
        self, model: Model, device: torch.device | str = "cpu", batch: BatchRange = GPU_BATCH
    ) -> None:
        self.manifest = model.with_manifest(batch=batch).manifest
        self._device = device
        self.module = Network(model).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    @torch.inference_mode()
    def run(self, batch: Floats) -> list[Floats]:
        images = torch.from_numpy(batch).to(self._device, memory_format=torch.channels_last)
        maps = self.module(images)[: len(self.manifest.levels)]
        return [np.asarray(raw.cpu()) for raw in maps]
