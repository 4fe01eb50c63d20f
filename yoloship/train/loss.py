"""The detection loss: CIoU for boxes, cross-entropy for objectness and classes, always in FP32."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from yoloship.artefact.manifest import Level
from yoloship.runtime.decode import OBJECTNESS
from yoloship.train.boxes import complete_iou, decode_boxes
from yoloship.train.candidates import Candidates, Targets, find_candidates
from yoloship.train.simota import Matches, simota, upload

LossKind = Literal["simota", "plain", "yolov3"]
AUX_WEIGHT, AUX_REACH, AUX_TOP = 0.25, 1.0, 20
FOCAL_ALPHA = 0.25


@dataclass(frozen=True)
class LossSettings:
    gains: tuple[float, float, float]  # box, objectness, class
    balance: tuple[float, ...]  # of each level's objectness
    kind: LossKind = "simota"
    # `level`: a mean on each level, as published. `positives`: sums over all levels, divided by
    # the number of positives, which keeps the terms in proportion at any size and class count.
    normalise: Literal["level", "positives"] = "level"
    top: int = 10  # IoUs that add up to a target's quota in SimOTA
    anchor_ratio: float = 4.0
    match_all: bool = False
    train_classes: bool = True
    label_smoothing: float = 0.0
    class_positive_weight: float = 1.0
    objectness_positive_weight: float = 1.0
    focal_gamma: float = 0.0


class Reading(NamedTuple):
    """What the loss needs from one set of maps."""

    objectness: list[Tensor]  # a level: (B, A, rows, columns) logits
    scores: Tensor  # (S, 1 + classes) logits of the candidate slots
    boxes: Tensor  # (4, S) in cells, relative to the slot's cell
    cell: Tensor  # (2, S) column, row
    stride: Tensor  # (S,)
    level: Tensor  # (S,)
    places: list[Tensor]  # a level: (4, its slots) image, anchor, row, column


class HeadLoss(NamedTuple):
    """The loss of one set of maps, and the assignment behind it."""

    terms: Tensor  # (3,) box, objectness, class, with gains
    candidates: Candidates
    matches: Matches
    objectness_targets: list[Tensor]


class DetectionLoss:
    """Call with the raw maps, any auxiliary maps after them, and host targets; returns 3 terms."""

    def __init__(
        self,
        levels: Sequence[Level],
        settings: LossSettings,
        average: Callable[[Tensor], Tensor] = lambda counts: counts,
    ) -> None:
        """`average` takes the mean over processes, so that several normalise as one would."""
        self.levels, self.settings, self._average = levels, settings, average

    def __call__(self, maps: Sequence[Tensor], targets: Targets) -> Tensor:
        lead, *aux = self.heads(maps, targets)
        return lead.terms + AUX_WEIGHT * aux[0].terms if aux else lead.terms

    def heads(self, maps: Sequence[Tensor], targets: Targets) -> list[HeadLoss]:
        count = len(self.levels)
        lead, aux = maps[:count], maps[count:]
        # A neighbouring cell is a candidate only as far as the decode lets its centre stray.
        reaches = [min(0.5, max(0.0, (level.scale_xy - 1) / 2)) for level in self.levels]
        if self.settings.kind == "yolov3":
            reaches = [0.0] * count
        top = AUX_TOP if aux else self.settings.top
        with torch.autocast(lead[0].device.type, enabled=False):
            heads = [self._head(lead, lead, targets, reaches, top)]
            if aux:
                heads.append(self._head(aux, lead, targets, [AUX_REACH] * count, top))
        return heads

    def _head(
        self,
        maps: Sequence[Tensor],
        guide: Sequence[Tensor],
        targets: Targets,
        reaches: list[float],
        top: int,
    ) -> HeadLoss:
        """The loss of `maps`, with positives chosen by the predictions of `guide`."""
        settings, device = self.settings, maps[0].device
        grids = [(raw.shape[2], raw.shape[3]) for raw in maps]
        candidates = find_candidates(
            targets, self.levels, grids, reaches, settings.anchor_ratio, settings.match_all
        )
        canvas = np.array(grids[0][::-1] * 2, np.float32) * self.levels[0].stride
        wanted = upload((targets[:, 2:] * canvas).T, device)
        reading = self._read(maps, candidates)
        if settings.kind == "simota":
            with torch.no_grad():
                seen = reading if guide is maps else self._read(guide, candidates)
                pixels = torch.cat([seen.boxes[:2] + seen.cell, seen.boxes[2:]]) * seen.stride
            matches = simota(targets, wanted, candidates, pixels, seen.scores, top)
        else:
            proposer = upload(candidates.proposer, device)
            quota = upload(np.bincount(candidates.proposer, minlength=len(targets)), device)
            matches = Matches(proposer, torch.ones_like(proposer, dtype=torch.bool), quota)

        slot = upload(candidates.slot, device)
        goal = wanted[:, matches.target] / reading.stride[slot]
        goal[:2] -= reading.cell[:, slot]
        overlap = complete_iou(reading.boxes.index_select(1, slot), goal)
        class_id = upload(targets[:, 1].astype(np.int64), device)[matches.target]
        class_loss = self._class_loss(reading.scores[:, 1:], slot, class_id)
        objectness_targets = _objectness_targets(reading, slot, matches.positive, overlap.detach())
        objectness = [
            self._cross_entropy(logits, target, settings.objectness_positive_weight).sum()
            for logits, target in zip(reading.objectness, objectness_targets, strict=True)
        ]

        level = torch.arange(len(maps), device=device)[:, None]
        member = ((reading.level[slot] == level) & matches.positive).float()  # (levels, E)
        sums = [
            (member * (1 - overlap)).sum(1),
            torch.stack(objectness),
            (member * class_loss).sum(1),
        ]
        terms = self._normalised(torch.stack(sums), member.sum(1), reading)
        return HeadLoss(terms, candidates, matches, objectness_targets)

    def _normalised(self, sums: Tensor, positives: Tensor, reading: Reading) -> Tensor:
        """Reduce (3, levels) sums to the three terms."""
        settings, positives = self.settings, self._average(positives)
        weights = np.outer(settings.gains, np.ones(len(self.levels))).astype(np.float32)
        weights[1] *= settings.balance
        if settings.normalise == "positives":
            # The floor keeps a batch of backgrounds from outweighing every other batch.
            divisor = positives.sum().clamp(min=len(reading.objectness[0]))
        else:
            weights[1] /= [logits.numel() for logits in reading.objectness]
            weights[2] /= reading.scores.shape[1] - 1
            positives = torch.where(positives > 0, positives, 1)
            divisor = torch.stack([positives, torch.ones_like(positives), positives])
        return (sums * upload(weights, sums.device) / divisor).sum(1)

    def _read(self, maps: Sequence[Tensor], candidates: Candidates) -> Reading:
        device = maps[0].device
        sizes = np.bincount(candidates.slots[0], minlength=len(maps))
        geometry = [
            np.array([(*np.divide(anchor, level.stride), level.stride) for anchor in level.anchors])
            for level in self.levels
        ]
        first_anchor = np.cumsum([0, *map(len, geometry)])[candidates.slots[0]]
        of_slot = np.concatenate(geometry, dtype=np.float32)[first_anchor + candidates.slots[2]]
        anchor_and_stride = upload(of_slot.T, device)
        slots = upload(candidates.slots, device)
        places = list(slots[1:].split(sizes.tolist(), dim=1))
        anchors = anchor_and_stride[:2].split(sizes.tolist(), dim=1)
        objectness, scores, boxes = [], [], []
        for raw, level, place, anchor in zip(maps, self.levels, places, anchors, strict=True):
            dense, picked = _Pick.apply(raw, len(level.anchors), place)
            objectness.append(dense)
            scores.append(picked[:, OBJECTNESS:])
            boxes.append(decode_boxes(picked[:, :OBJECTNESS].T, anchor, level))
        cell, stride = slots[3:].flip(0).float(), anchor_and_stride[2]
        return Reading(
            objectness, torch.cat(scores), torch.cat(boxes, 1), cell, stride, slots[0], places
        )

    def _class_loss(self, logits: Tensor, slot: Tensor, class_id: Tensor) -> Tensor:
        """(E,) summed over classes: every class as absent, then the true one put right."""
        settings = self.settings
        if not settings.train_classes:
            return logits.new_zeros(len(slot))

        def against(values: Tensor, target: float) -> Tensor:
            targets = values.new_full((), target).expand_as(values)
            return self._cross_entropy(values, targets, settings.class_positive_weight)

        absent = settings.label_smoothing / 2
        true = logits.flatten().index_select(0, slot * logits.shape[1] + class_id)
        all_absent = against(logits, absent).sum(1).index_select(0, slot)
        return all_absent + (against(true, 1 - absent) - against(true, absent))

    def _cross_entropy(self, logits: Tensor, target: Tensor, positive_weight: float) -> Tensor:
        weight = None if positive_weight == 1 else logits.new_full((), positive_weight)
        loss = F.binary_cross_entropy_with_logits(
            logits, target, pos_weight=weight, reduction="none"
        )
        if gamma := self.settings.focal_gamma:
            wrong = torch.lerp(logits.sigmoid(), (-logits).sigmoid(), target).clamp(min=1e-12)
            loss = loss * (FOCAL_ALPHA * target + (1 - FOCAL_ALPHA) * (1 - target)) * wrong**gamma
        return loss


def _objectness_targets(
    reading: Reading, slot: Tensor, positive: Tensor, overlap: Tensor
) -> list[Tensor]:
    """Zero but for positive slots, which take the CIoU of their last positive entry."""
    rank = torch.arange(1, len(slot) + 1, device=slot.device) * positive
    last = torch.zeros_like(reading.level).scatter_reduce_(0, slot, rank, "amax")
    values = F.pad(overlap.clamp(min=0), (1, 0))[last]
    parts = values.split([place.shape[1] for place in reading.places])
    return [
        torch.zeros_like(logits).index_put_(tuple(place), part)
        for logits, place, part in zip(reading.objectness, reading.places, parts, strict=True)
    ]


class _Pick(torch.autograd.Function):
    """Read all the objectness, and every field of some distinct slots, from a map, as FP32.

    Plain indexing would fill one map-sized gradient for each of the two and then add them.
    """

    @staticmethod
    def forward(context: Any, raw: Tensor, anchors: int, place: Tensor) -> tuple[Tensor, Tensor]:
        context.save_for_backward(raw, place)
        context.anchors = anchors
        fields = _by_slot(raw, anchors)
        dense = fields[..., OBJECTNESS].to(torch.float32, copy=True)
        return dense, fields[tuple(place)].float()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        (raw, place), (dense, picked) = context.saved_tensors, gradients
        result = torch.zeros_like(raw)
        fields = _by_slot(result, context.anchors)
        fields[tuple(place)] = picked.to(raw.dtype)
        fields[..., OBJECTNESS] += dense
        return result, None, None


def _by_slot(raw: Tensor, anchors: int) -> Tensor:
    """View a map as (image, anchor, row, column, field)."""
    return raw.unflatten(1, (anchors, -1)).movedim(2, -1)
