"""Optimisers, their schedule, and the moving average of the weights."""

import copy
import math
from collections import defaultdict

import torch
from torch import Tensor, nn

from yoloship.model import ops
from yoloship.model.initialise import head_nodes
from yoloship.model.network import Network
from yoloship.train.muon import Muon
from yoloship.train.recipe import Recipe, settled

MAX_WARMUP_SHARE = 0.2
PUBLISHED_BATCH = 64  # the batch for which SGD's weight decay is stated


class Optimisers:
    """Whichever optimisers an adapted recipe asks for, stepped as one."""

    def __init__(
        self, network: Network, recipe: Recipe, batch: int, per_epoch: int, steps: int
    ) -> None:
        lr, adam_lr, decay = map(settled, (recipe.lr, recipe.adam_lr, recipe.weight_decay))
        self._recipe, self._steps = recipe, steps
        self._accumulate = max(1, round(settled(recipe.nominal_batch) / batch))
        wanted = max(recipe.warmup_epochs * per_epoch, recipe.warmup_steps)
        self.warmup = round(min(wanted, MAX_WARMUP_SHARE * steps))

        kinds = _parameters_by_kind(network)
        self.parts: list[torch.optim.Optimizer] = []
        if recipe.optimizer == "muon" and kinds["hidden"]:
            self.parts.append(Muon(kinds.pop("hidden"), lr, recipe.momentum))
        if recipe.optimizer == "sgd":
            decay *= batch * self._accumulate / PUBLISHED_BATCH
        groups = [
            {
                "params": members,
                "weight_decay": 0.0 if kind in ("bias", "gain") else decay,
                "kind": kind,
            }
            for kind, members in kinds.items()
            if members
        ]
        if recipe.optimizer == "sgd":
            nesterov = recipe.momentum > 0
            rest: torch.optim.Optimizer = torch.optim.SGD(
                groups, lr, recipe.momentum, nesterov=nesterov, foreach=True
            )
        else:
            lr = adam_lr if recipe.optimizer == "muon" else lr
            rest = torch.optim.AdamW(groups, lr, (recipe.momentum, 0.99), fused=True)
        self.parts.append(rest)

    def accumulation(self, step: int) -> int:
        """Batches in one update; it grows during warm-up."""
        return round(1 + (self._accumulate - 1) * self._warmth(step))

    def schedule(self, step: int) -> float:
        """Set the rates for a step, counted from 0, and return the main one."""
        recipe, warmth = self._recipe, self._warmth(step)
        done = step / max(1, self._steps - 1)
        left = 1 - done if recipe.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
        share = recipe.final_lr + (1 - recipe.final_lr) * left
        for part in self.parts:
            for group in part.param_groups:
                start = recipe.warmup_bias_lr if group.get("kind") == "bias" else 0.0
                group["lr"] = start + (part.defaults["lr"] * share - start) * warmth
                if "momentum" in group and (first := recipe.warmup_momentum) is not None:
                    group["momentum"] = first + (recipe.momentum - first) * warmth
        return float(self.parts[0].defaults["lr"] * share * warmth)

    def _warmth(self, step: int) -> float:
        return min(1.0, (step + 1) / max(1, self.warmup))

    def state(self) -> dict[str, Tensor]:
        return {
            f"{number}/{index}/{name}": value
            for number, part in enumerate(self.parts)
            for index, values in part.state_dict()["state"].items()
            for name, value in values.items()
            if value is not None
        }

    def restore(self, state: dict[str, Tensor]) -> None:
        for number, part in enumerate(self.parts):
            parameters = [member for group in part.param_groups for member in group["params"]]
            values: dict[int, dict[str, Tensor]] = defaultdict(dict)
            for key, value in state.items():
                owner, index, name = key.split("/")
                if int(owner) == number:
                    # Fused kernels need a parameter and its state laid out alike; files are NCHW.
                    like = parameters[int(index)]
                    same = value.shape == like.shape
                    values[int(index)][name] = (
                        torch.empty_like(like).copy_(value) if same else value
                    )
            part.load_state_dict(part.state_dict() | {"state": values})


def _parameters_by_kind(network: Network) -> dict[str, list[nn.Parameter]]:
    """`hidden` and `head` are convolutions' kernels; `gain` is BN scales and implicit vectors."""
    graph = network.graph
    heads = {head_nodes(graph, name)[0].name for name in (*graph.outputs, *graph.aux_outputs)}
    kinds: dict[str, list[nn.Parameter]] = {"hidden": [], "head": [], "gain": [], "bias": []}
    for node, layer in network.named_layers():
        for name, parameter in layer.named_parameters():
            if name == "bias":
                kind = "bias"
            elif isinstance(node.op, ops.Conv):
                kind = "head" if node.name in heads else "hidden"
            else:
                kind = "gain"
            if parameter.requires_grad:
                kinds[kind].append(parameter)
    return kinds


class MovingAverage:
    """A copy of a network that trails its weights and BN statistics. It is what gets shipped."""

    def __init__(self, network: Network, decay: float) -> None:
        self.network = copy.deepcopy(network).requires_grad_(False)
        self.updates = 0
        self._decay = decay
        self._ours, self._theirs = floating_state(self.network), floating_state(network)

    @torch.no_grad()
    def update(self) -> None:
        self.updates += 1
        # The decay ramps up over a fifth of its horizon: the published 2,000 updates at 0.9999.
        decay = self._decay * -math.expm1(-5 * self.updates * (1 - self._decay))
        torch._foreach_lerp_(self._ours, self._theirs, 1 - decay)


def floating_state(network: Network) -> list[Tensor]:
    return [value for value in network.state_dict().values() if value.is_floating_point()]
