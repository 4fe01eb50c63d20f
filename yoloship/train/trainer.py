"""One training step, and the state that it changes."""

import math
from collections.abc import Collection, Iterable
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from yoloship.artefact.manifest import Manifest
from yoloship.errors import YoloshipError
from yoloship.model.graph import Model
from yoloship.model.network import Network
from yoloship.model.passes.fuse import fold_batch_norm
from yoloship.model.passes.unfuse import bare_convolutions, restore_batch_norm
from yoloship.train.batches import Batch, network_input
from yoloship.train.loss import DetectionLoss, LossSettings
from yoloship.train.optimise import MovingAverage, Optimisers, floating_state
from yoloship.train.processes import Team, compute_type
from yoloship.train.recipe import Recipe, settled

MAX_FAILURES = 10  # updates in a row whose loss or gradient is not finite
# Clipping only guards against spikes: these are well above the usual norm for one image's loss.
MAX_GRADIENT_NORM = {"level": 10.0, "positives": 100.0}
FIRST_LOSS_SCALE = 1024.0


class Counters(Struct):
    """The part of a trainer's state that is not tensors."""

    step: int = 0  # batches done
    updates: int = 0
    failures: int = 0
    scaler: dict[str, float] = {}


def loss_settings(recipe: Recipe, manifest: Manifest) -> LossSettings:
    """Scale a recipe's gains to a model as their authors do."""
    levels = len(manifest.levels)
    gains, balance = (recipe.box, recipe.objectness, recipe.classes), (1.0,) * levels
    if recipe.normalise == "level" and recipe.loss != "yolov3":
        side = max(manifest.canvas.width, manifest.canvas.height)
        scales = np.array([1, (side / 640) ** 2, len(manifest.names) / 80]) * 3 / levels
        gains = tuple((gains * scales).tolist())
        balance = (4, 1, 0.4) if levels == 3 else (4, 1, 0.25, 0.06, *[0.02] * levels)[:levels]
    return LossSettings(
        gains,
        balance,
        kind=recipe.loss,
        normalise=recipe.normalise,
        top=recipe.top,
        anchor_ratio=recipe.anchor_ratio,
        match_all=recipe.match_all,
        train_classes=manifest.score_rule == "product",
        label_smoothing=recipe.label_smoothing,
        class_positive_weight=recipe.class_positive_weight,
        objectness_positive_weight=recipe.objectness_positive_weight,
        focal_gamma=recipe.focal_gamma,
    )


class Trainer:
    """`recipe` is adapted; `frozen` names the nodes that stay as they are.

    Convolutions with no batch norm, as in a fused model, borrow one while they train: nothing else
    bounds their results, which would outgrow FP16. It is folded away in `averaged_model`.
    """

    def __init__(
        self,
        model: Model,
        recipe: Recipe,
        team: Team,
        *,
        batch: int,
        per_epoch: int,
        steps: int,
        frozen: Collection[str] = (),
    ) -> None:
        self._given, self._recipe, self._team, self._frozen = model, recipe, team, frozen
        self._batch, self._per_epoch, self._steps = batch, per_epoch, steps
        # A cfg that came with no weights was never fused: it has no batch norm by design.
        by_design = model.darknet is not None and not model.darknet.header
        self._build(borrowed=() if by_design else set(bare_convolutions(model)).difference(frozen))
        self.loss = DetectionLoss(
            model.manifest.levels, loss_settings(recipe, model.manifest), team.average
        )
        # The published SGD rates are for a loss that is summed over the batch.
        self._loss_scale = batch if recipe.normalise == "level" and recipe.loss != "yolov3" else 1
        self._max_norm = MAX_GRADIENT_NORM[recipe.normalise] * self._loss_scale
        self.dtype = compute_type(recipe.precision, team.device)
        self._scaler = torch.amp.GradScaler(
            team.device.type, FIRST_LOSS_SCALE, enabled=self.dtype == torch.float16
        )
        self.step = self.pending = self._failures = 0  # pending: batches not yet applied
        self.lr = 0.0

    def _build(self, borrowed: Collection[str]) -> None:
        """Make the network, with batch norm after these convolutions, and all that refers to it."""
        team, recipe = self._team, self._recipe
        self._borrowed, self._model = borrowed, restore_batch_norm(self._given, borrowed)
        self.network = Network(self._model).train()
        self.network.to(team.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        for node, layer in self.network.named_layers():
            if node.name in self._frozen:
                layer.requires_grad_(False).eval()
        self._forward: nn.Module = self.network
        if team.size > 1:
            self._forward = DistributedDataParallel(self.network, broadcast_buffers=False)
        self.optimisers = Optimisers(
            self.network, recipe, self._batch, self._per_epoch, self._steps
        )
        self.average = MovingAverage(self.network, settled(recipe.ema_decay))
        self._parameters = [p for p in self.network.parameters() if p.requires_grad]
        self._statistics = [value for value in self.network.buffers() if value.is_floating_point()]
        self._sound_statistics = [value.clone() for value in self._statistics]

    def learn(self, batch: Batch) -> Tensor:
        """Train on one batch; returns its three loss terms, still on the device."""
        if self._borrowed and not self.step:
            self._fit_borrowed_norms(batch.images)
        self.pending += 1
        epoch_ends = (self.step + 1) % self._per_epoch == 0
        update = epoch_ends or self.pending >= self.optimisers.accumulation(self.step)
        defer = not update and isinstance(self._forward, DistributedDataParallel)
        with self._forward.no_sync() if defer else nullcontext():  # type: ignore[operator]
            device = self._team.device
            with torch.autocast(device.type, self.dtype, enabled=self.dtype != torch.float32):
                maps = self._forward(network_input(batch.images, device))
            terms = self.loss(maps, batch.targets)
            self._scaler.scale(terms.sum() * self._loss_scale).backward()
        if update:
            self._update()
        self.step += 1
        return terms.detach()

    @torch.no_grad()
    def _fit_borrowed_norms(self, images: Tensor) -> None:
        """Set each so that, with this batch's statistics, it gives what the fused layer gave."""
        norms = {
            node.inputs[0]: layer
            for node, layer in self.network.named_layers()
            if node.name in self._borrowed and isinstance(layer, nn.BatchNorm2d)
        }
        for norm in norms.values():
            norm.eval()
        for name, result in self.network.trace(network_input(images, self._team.device)):
            if name in norms:
                norm = norms[name]
                own_variance, own_mean = torch.var_mean(result, (0, 2, 3), correction=0)
                mean = self._team.average(own_mean.clone())
                variance = self._team.average(own_variance + (own_mean - mean).square())
                norm.bias.add_(norm.weight * mean)
                norm.weight.mul_((variance + norm.eps).sqrt())
                norm.running_mean.copy_(mean)  # type: ignore[union-attr]
                norm.running_var.copy_(variance)  # type: ignore[union-attr]
        for norm in norms.values():
            norm.train()
        _copy(floating_state(self.average.network), floating_state(self.network))
        _copy(self._sound_statistics, self._statistics)

    def _update(self) -> None:
        self.lr = self.optimisers.schedule(self.step)
        for part in self.optimisers.parts:
            self._scaler.unscale_(part)
        norm = nn.utils.clip_grad_norm_(
            self._parameters, self._max_norm * self.pending, foreach=True
        )
        if math.isfinite(norm):
            for part in self.optimisers.parts:
                part.step()
            self.average.update()
            _copy(self._sound_statistics, self._statistics)
            self._failures = 0
        else:  # The forward pass may have left NaN in the BN statistics.
            _copy(self._statistics, self._sound_statistics)
            self._failures += 1
        self._scaler.update()
        self.network.zero_grad()
        self.pending = 0
        never_learnt = self.step + 1 == self._steps and not self.average.updates
        if self._failures >= MAX_FAILURES or never_learnt:
            advice = "--set precision=fp32" if self.dtype != torch.float32 else "a lower --set lr="
            raise YoloshipError(
                f"The loss was NaN or infinite for {self._failures} steps in a row, so training "
                f"stopped. Checkpoints written earlier are untouched. Try {advice}."
            )

    @torch.no_grad()
    def recalibrate(self, images: Iterable[Tensor]) -> None:
        """Give the averaged network BN statistics of its own, from batches of plain images.

        Running statistics lag behind the weights and describe augmented pictures.
        """
        network = self.average.network
        norms = [layer for layer in network.modules() if isinstance(layer, nn.BatchNorm2d)]
        for count, batch in enumerate(images, 1):
            for layer in norms:
                layer.momentum = 1 / count
            network(network_input(batch, self._team.device))

    def averaged_model(self) -> Model:
        """It has the layers of the model that the trainer was given."""
        model = replace(self._model, weights=self.average.network.weights())
        return fold_batch_norm(model, self._borrowed) if self._borrowed else model

    def state(self) -> tuple[Counters, dict[str, np.ndarray]]:
        """With `averaged_model`, all that the next step depends on. No gradient may be pending."""
        tensors = {f"network/{key}": value for key, value in self.network.state_dict().items()}
        tensors |= {f"optimiser/{key}": value for key, value in self.optimisers.state().items()}
        if self._borrowed:  # `averaged_model` has folded these
            average = self.average.network.state_dict()
            tensors |= {f"average/{key}": value for key, value in average.items()}
        counters = Counters(
            self.step, self.average.updates, self._failures, self._scaler.state_dict()
        )
        return counters, {key: value.cpu().numpy() for key, value in tensors.items()}

    def restore(self, counters: Counters, tensors: dict[str, np.ndarray]) -> None:
        """Continue from `state`, in a trainer that was built on the averaged model."""

        def under(prefix: str) -> dict[str, Tensor]:
            found = {key: value for key, value in tensors.items() if key.startswith(prefix)}
            return {key.removeprefix(prefix): torch.tensor(value) for key, value in found.items()}

        if average := under("average/"):
            self.average.network.load_state_dict(average)
        elif self._borrowed:  # a run of 0.1.0 goes on as it began
            self._build(borrowed=())
        self.network.load_state_dict(under("network/"))
        _copy(self._sound_statistics, self._statistics)
        self.optimisers.restore(under("optimiser/"))
        self.step, self.average.updates = counters.step, counters.updates
        self._failures = counters.failures
        if counters.scaler:
            whole = {
                key: int(counters.scaler[key]) for key in ("growth_interval", "_growth_tracker")
            }
            self._scaler.load_state_dict(counters.scaler | whole)


def _copy(destinations: list[Tensor], sources: list[Tensor]) -> None:
    if sources:
        torch._foreach_copy_(destinations, sources)
