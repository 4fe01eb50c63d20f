"""YOLOv7's SimOTA loss in the obvious way: image by image and target by target.

It is the baseline of `loss.py` and the reference that the tests hold the batched loss to.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from yoloship.artefact.manifest import Level
from yoloship.train.boxes import complete_iou, corners, decode_boxes, intersection
from yoloship.train.loss import LossSettings


def looped_loss(
    maps: Sequence[Tensor], targets: Tensor, levels: Sequence[Level], settings: LossSettings
) -> Tensor:
    """Box, objectness and class terms, for (T, 6) targets on the maps' device."""
    fields = [
        raw.unflatten(1, (len(level.anchors), -1)).movedim(2, -1)
        for raw, level in zip(maps, levels, strict=True)
    ]
    anchors = [targets.new_tensor(level.anchors) / level.stride for level in levels]
    entries = [
        _candidates(targets, part, sizes, settings.anchor_ratio)
        for part, sizes in zip(fields, anchors, strict=True)
    ]
    canvas = targets.new_tensor([maps[0].shape[3], maps[0].shape[2]] * 2) * levels[0].stride
    wanted = (targets[:, 2:] * canvas).T

    positives: list[list[Tensor]] = [[entry.new_zeros(5, 0)] for entry in entries]
    with torch.no_grad():
        for image in range(len(maps[0])):
            own = [entry[:, entry[0] == image] for entry in entries]
            if not any(entry.shape[1] for entry in own):
                continue
            rows = torch.nonzero(targets[:, 0] == image)[:, 0]
            logits, boxes = [], []
            for part, sizes, level, entry in zip(fields, anchors, levels, own, strict=True):
                logits.append(part[tuple(entry)])
                box = decode_boxes(logits[-1][:, :4].T, sizes[entry[1]].T, level)
                boxes.append(torch.cat([box[:2] + entry[2:].flip(0), box[2:]]) * level.stride)
            classes = targets[rows, 1].long()
            owner = _simota(
                wanted[:, rows], classes, torch.cat(boxes, 1), torch.cat(logits), settings.top
            )
            owners = owner.split([entry.shape[1] for entry in own])
            for found, entry, mine in zip(positives, own, owners, strict=True):
                found.append(torch.cat([entry, rows[mine][None]])[:, mine >= 0])

    box, objectness, classes = targets.new_zeros(3)
    for part, sizes, level, found, balance in zip(
        fields, anchors, levels, positives, settings.balance, strict=True
    ):
        chosen = torch.cat(found, 1)
        goal = torch.zeros_like(part[..., 4])
        if chosen.shape[1]:
            picked, target = part[tuple(chosen[:4])], wanted[:, chosen[4]] / level.stride
            target[:2] -= chosen[2:4].flip(0)
            overlap = complete_iou(decode_boxes(picked[:, :4].T, sizes[chosen[1]].T, level), target)
            box = box + (1 - overlap).mean()
            goal[tuple(chosen[:4])] = overlap.detach().clamp(min=0)
            one_hot = F.one_hot(targets[chosen[4], 1].long(), picked.shape[1] - 5).float()
            classes = classes + F.binary_cross_entropy_with_logits(picked[:, 5:], one_hot)
        objectness = objectness + balance * F.binary_cross_entropy_with_logits(part[..., 4], goal)
    return torch.stack([box, objectness, classes]) * targets.new_tensor(settings.gains)


def _candidates(targets: Tensor, fields: Tensor, anchors: Tensor, limit: float) -> Tensor:
    """(4, entries) image, anchor, row and column on one level."""
    size = targets.new_tensor([fields.shape[3], fields.shape[2]])
    ratio = (targets[:, 4:] * size)[None] / anchors[:, None]
    anchor, row = torch.nonzero(torch.maximum(ratio, 1 / ratio).amax(2) < limit).T
    centre = targets[row, 2:4] * size
    to_edges = torch.cat([centre, size - centre], 1).T
    near = torch.cat(
        [torch.ones_like(row, dtype=torch.bool)[None], (to_edges % 1 < 0.5) & (to_edges > 1)]
    )
    direction, pair = torch.nonzero(near).T
    steps = targets.new_tensor([(0, 0), (-0.5, 0), (0, -0.5), (0.5, 0), (0, 0.5)])
    cell = (centre[pair] + steps[direction]).floor().clamp(size * 0, size - 1).long()
    return torch.stack([targets[row[pair], 0].long(), anchor[pair], cell[:, 1], cell[:, 0]])


def _simota(wanted: Tensor, classes: Tensor, boxes: Tensor, logits: Tensor, top: int) -> Tensor:
    """The target of each of one image's entries, or -1."""
    shared = intersection(corners(wanted)[:, :, None], corners(boxes)[:, None])
    iou = shared / ((wanted[2] * wanted[3])[:, None] + boxes[2] * boxes[3] - shared)
    quota = iou.topk(min(top, iou.shape[1])).values.sum(1).long().clamp(min=1)
    score = (logits[:, 5:].sigmoid() * logits[:, 4:5].sigmoid()).sqrt()
    one_hot = F.one_hot(classes, score.shape[1]).float()
    score, one_hot = torch.broadcast_tensors(score[None], one_hot[:, None])  # (T, E, classes)
    cost = F.binary_cross_entropy(score, one_hot, reduction="none").sum(2) - 3 * (iou + 1e-8).log()
    claimed = torch.zeros_like(cost, dtype=torch.bool)
    for row in range(len(cost)):
        claimed[row, cost[row].argsort(stable=True)[: int(quota[row])]] = True
    claims = claimed.sum(0)
    owner = torch.where(claims > 1, cost.argmin(0), claimed.long().argmax(0))
    return torch.where(claims > 0, owner, -1)
