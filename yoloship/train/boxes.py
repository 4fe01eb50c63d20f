"""Differentiable box arithmetic. Boxes are (4, ...): centre x, y, width, height, or corners."""

import math

import torch
from torch import Tensor

from yoloship.artefact.manifest import Level

EPSILON = 1e-7
# exp(8) is 2,981 anchors: no real box is larger, and areas and their gradients stay finite.
MAX_SIZE_LOGIT = 8.0


def decode_boxes(logits: Tensor, anchors: Tensor, level: Level) -> Tensor:
    """(4, N) logits to boxes in cells, relative to each slot's cell; `anchors` is (2, N) cells."""
    centre = logits[:2].sigmoid() * level.scale_xy - (level.scale_xy - 1) / 2
    if level.size_rule == "squared":
        size = (logits[2:].sigmoid() * 2).square()
    else:
        # The bound passes the gradient through, so that an oversized box still shrinks.
        size = (logits[2:] - (logits[2:].detach() - MAX_SIZE_LOGIT).relu()).exp()
    return torch.cat([centre, size * anchors])


def corners(boxes: Tensor) -> Tensor:
    half = boxes[2:] / 2
    return torch.cat([boxes[:2] - half, boxes[:2] + half])


def intersection(a: Tensor, b: Tensor) -> Tensor:
    """The area that boxes given as corners share."""
    width, height = (torch.minimum(a[2:], b[2:]) - torch.maximum(a[:2], b[:2])).clamp(min=0)
    return width * height


def complete_iou(predicted: Tensor, wanted: Tensor) -> Tensor:
    """CIoU of (4, N) boxes, pair by pair (Zheng et al., "Distance-IoU Loss", 2020)."""
    a, b = corners(predicted), corners(wanted)
    width, height = predicted[2], predicted[3] + EPSILON
    wanted_width, wanted_height = wanted[2], wanted[3] + EPSILON
    shared = intersection(a, b)
    iou = shared / (width * height + wanted_width * wanted_height - shared + EPSILON)
    hull = torch.maximum(a[2:], b[2:]) - torch.minimum(a[:2], b[:2])
    distance = (predicted[:2] - wanted[:2]).square().sum(0) / (hull.square().sum(0) + EPSILON)
    turn = torch.atan(wanted_width / wanted_height) - torch.atan(width / height)
    aspect = 4 / math.pi**2 * turn.square()
    weight = (aspect / (aspect + (1 - iou).clamp(min=0) + EPSILON)).detach()
    return iou - distance - weight * aspect
