"""Run a model's fused graph in PyTorch, behind `Detector`."""

import numpy as np
import torch

from yoloship.model.graph import Model
from yoloship.model.network import Network
from yoloship.runtime.decode import Floats
from yoloship.runtime.manifest import BatchRange

DEFAULT_BATCH = BatchRange(1, 1, 32)


class TorchNetwork:
    """A model, as it is, on any torch device, with NumPy arrays in and out."""

    backend = "pytorch"

    def __init__(self, model: Model, device: torch.device | str = "cpu") -> None:
        self.manifest = model.with_manifest(batch=DEFAULT_BATCH).manifest
        self._device = device
        self._network = Network(model).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    @torch.inference_mode()
    def run(self, batch: Floats) -> list[Floats]:
        images = torch.from_numpy(batch).to(self._device, memory_format=torch.channels_last)
        maps = self._network(images)[: len(self.manifest.levels)]
        return [np.asarray(raw.cpu()) for raw in maps]
