"""Muon (Jordan et al., 2024) for the convolutions before the heads.

Muon replaces the momentum of a weight matrix by the nearest orthogonal matrix, so that rare
directions learn as fast as common ones. A batch norm cancels the scale of the weights before it,
so here each tensor keeps its norm and `lr` is the share of that norm which one step moves. One
rate then suits fresh and pretrained weights of any width, and no weight decay is needed.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

# The quintic of Jordan et al., which takes singular values in (0, 1] to near 1 in five rounds.
_A, _B, _C = 3.4445, -4.7750, 2.0315
ROUNDS = 5
_TINY = 1e-20


def orthogonalise(matrices: Tensor) -> Tensor:
    """(N, rows, columns) with the same singular vectors, and singular values near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=_TINY)
    gram = x @ x.mT
    # A tighter bound on the largest singular value than the norm, which saves a round or more.
    bound = gram.norm(dim=(1, 2), keepdim=True).clamp(min=_TINY)
    x, gram = x * bound.rsqrt(), gram / bound
    # Each round multiplies x by a polynomial of its Gram matrix. Convolutions are up to nine times
    # as wide as tall, so the rounds run on that small matrix and x is multiplied once.
    product = None
    for remaining in reversed(range(ROUNDS)):
        factor = torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C)
        factor.diagonal(dim1=1, dim2=2).add_(_A)
        product = factor if product is None else factor @ product
        if remaining:
            gram = factor @ gram @ factor
    return product @ x


class Muon(torch.optim.Optimizer):
    def __init__(self, parameters: Iterable[Tensor], lr: float, momentum: float) -> None:
        super().__init__(parameters, {"lr": lr, "momentum": momentum})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    by_shape[weight.shape].append(weight)
            for weights in by_shape.values():
                self._update(weights, group["lr"], group["momentum"])

    def _update(self, weights: list[Tensor], lr: float, momentum: float) -> None:
        """Step tensors of one shape together."""
        # In channels-last order, which is how they lie in memory.
        views = [weight.permute(0, 2, 3, 1) for weight in weights]
        gradient = torch.stack([weight.grad.permute(0, 2, 3, 1) for weight in weights])  # type: ignore[union-attr]
        state = self.state[weights[0]]
        if not state:
            state["velocity"] = torch.zeros_like(gradient)
        velocity = state["velocity"].lerp_(gradient, 1 - momentum)
        direction = orthogonalise(gradient.lerp_(velocity, momentum).flatten(2))  # Nesterov
        values = torch.stack(views).flatten(2)
        radius = _norms(values)
        values.addcmul_(direction, radius / _norms(direction), value=-lr)
        values *= radius / _norms(values)
        torch._foreach_copy_(views, list(values.view_as(gradient)))


def _norms(matrices: Tensor) -> Tensor:
    # By rows first: one long float32 sum drifts, and the drift would compound step by step.
    return matrices.norm(dim=2, keepdim=True).norm(dim=1, keepdim=True).clamp(min=_TINY)
