"""Fit YOLOv7's layers to the tensors of a state dict, and load them."""

from dataclasses import replace

import numpy as np
from msgspec.structs import replace as edited

from yoloship.errors import ModelError
from yoloship.model import ops
from yoloship.model.graph import Model, weight_shapes
from yoloship.model.importers.torch_file import Tensor
from yoloship.model.layers import Anchors, Stored

_NOT_WEIGHTS = (".num_batches_tracked", ".anchors", ".anchor_grid")


class StoredTensors(Stored):
    """Keys tell which parts exist, and shapes their widths."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self.tensors = tensors

    def holds(self, name: str, default: bool) -> bool:
        return f"{name}.weight" in self.tensors or f"{name}.implicit" in self.tensors

    def revise(self, name: str, op: ops.Op) -> ops.Op | None:
        if isinstance(op, ops.BatchNorm) and not self.holds(name, True):
            return None
        if isinstance(op, ops.Conv):
            weight = self.tensors.get(f"{name}.weight")
            if weight is None or len(weight.shape) != 4 or 0 in weight.shape:
                raise ModelError(f"tensor {name}.weight is missing or not a convolution's")
            return edited(op, channels=weight.shape[0], bias=f"{name}.bias" in self.tensors)
        return op

    def drop_folded_implicit(self) -> None:
        """A fused head keeps its implicit tensors, although its convolutions include them."""
        self.tensors = {k: v for k, v in self.tensors.items() if not k.endswith(".implicit")}

    def anchors(self, head: str) -> Anchors | None:
        if (grid := self.tensors.get(f"{head}.anchor_grid")) is None:
            return None
        values = grid.read()
        if values.ndim != 6 or values.shape[1:] != (1, values.shape[2], 1, 1, 2) or not values.size:
            raise ModelError(f"tensor {head}.anchor_grid has the unknown shape {values.shape}")
        if not (np.isfinite(values).all() and values.min() > 0):
            raise ModelError(f"tensor {head}.anchor_grid holds anchors that are not positive")
        return [[(w, h) for w, h in level] for level in values[:, 0, :, 0, 0].tolist()]

    def load(self, model: Model) -> Model:
        """Give the model every tensor. One that it has no place for means another network."""
        shapes, weights = weight_shapes(model.graph, model.manifest.canvas), {}
        for key, tensor in self.tensors.items():
            if key.endswith(_NOT_WEIGHTS):
                continue
            if key not in shapes:
                raise ModelError(f"tensor {key[:200]} is no part of {model.manifest.architecture}")
            if tensor.shape != shapes[key]:
                raise ModelError(f"tensor {key} has shape {tensor.shape}, not {shapes[key]}")
            weights[key] = tensor.read()
        return replace(model, weights=weights)
