"""SimOTA for a whole batch at once (Ge et al., "YOLOX", 2021, in YOLOv7's form).

A row is a target; its columns are the entries of that target's image.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from yoloship.train.boxes import corners, intersection
from yoloship.train.candidates import Candidates, Indices, Targets

MAX_PAIRS = 1 << 21  # target-entry pairs held at once: about 250 MB, and a whole ordinary batch
IOU_COST = 3.0
_LOW_BITS = (1 << 32) - 1


class Matches(NamedTuple):
    target: Tensor  # (E,) the target of each entry; meaningless where it is not positive
    positive: Tensor  # (E,) bool
    quota: Tensor  # (T,) how many entries each target claimed


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy to the device without waiting for it."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


@torch.no_grad()
def simota(
    targets: Targets,
    wanted: Tensor,
    candidates: Candidates,
    predicted: Tensor,
    scores: Tensor,
    top: int,
) -> Matches:
    """Give each target its cheapest entries, as many as its `top` best IoUs add up to.

    `wanted` (4, T) and `predicted` (4, S) are boxes in pixels; `scores` is (S, 1 + classes)
    logits. Ties go to the earlier entry and the earlier target.
    """
    device, entry_count = predicted.device, len(candidates.slot)
    entry_images, images = candidates.slots[1, candidates.slot], targets[:, 0].astype(np.int64)
    starts = np.searchsorted(entry_images, images)
    counts = np.searchsorted(entry_images, images, "right") - starts
    slot_of_entry = upload(candidates.slot, device)
    wanted, predicted = _corners_and_area(wanted), _corners_and_area(predicted)
    class_costs = _class_costs(scores)

    quota = torch.ones(len(targets), dtype=torch.int64, device=device)
    claims, claimant = torch.zeros((2, entry_count), dtype=torch.int64, device=device)
    cheapest = torch.full_like(claims, torch.iinfo(torch.int64).max)
    for rows in _row_blocks(counts):
        block = np.stack([rows, starts[rows], counts[rows], targets[rows, 1].astype(np.int64)])
        row, start, count, class_id = upload(block, device)[:, :, None]
        column = torch.arange(int(counts[rows].max()), device=device)
        padding = column >= count
        entry = (start + column).clamp_(max=entry_count - 1)
        slot = slot_of_entry.take(entry)

        ours = wanted[:, row]
        theirs = predicted.index_select(1, slot.flatten()).view(5, *slot.shape)
        shared = intersection(ours[:4], theirs[:4])
        iou = (shared / (ours[4] + theirs[4] - shared)).nan_to_num_(0).masked_fill_(padding, 0)
        depth = min(top, len(column))
        wants = iou.topk(depth).values.sum(1, keepdim=True).long().clamp_(min=1)
        cost = class_costs.take(slot * class_costs.shape[1] + class_id)
        cost = cost.sub_(iou.add_(1e-8).log_(), alpha=IOU_COST).clamp_(min=0)
        # Non-negative floats order like their bits, so one integer holds the cost and a tie-break.
        order = cost.masked_fill_(padding, torch.inf).view(torch.int32).long() << 32

        chosen = (order | column).topk(depth, largest=False).indices
        claimed = ((column[:depth] < wants) & (chosen < count)).long()
        chosen = entry.gather(1, chosen).flatten()
        claims.index_add_(0, chosen, claimed.flatten())
        claimant.index_add_(0, chosen, (claimed * row).flatten())
        cheapest.scatter_reduce_(0, entry.flatten(), (order | row).flatten(), "amin")
        quota.index_copy_(0, row[:, 0], wants[:, 0])
    # A contested entry goes to the target that it suits best, whether that one claimed it or not.
    return Matches(torch.where(claims > 1, cheapest & _LOW_BITS, claimant), claims > 0, quota)


def _corners_and_area(boxes: Tensor) -> Tensor:
    return torch.cat([corners(boxes), boxes[2:3] * boxes[3:]])


def _class_costs(scores: Tensor) -> Tensor:
    """(S, classes): the cross-entropy of sqrt(objectness * class) against each one-hot label."""
    logs = F.logsigmoid(scores)
    log_yes = (logs[:, 1:] + logs[:, :1]).mul_(0.5).clamp_(max=-1e-12)
    log_no = log_yes.expm1().neg_().log_()
    return (log_no - log_yes).sub_(log_no.sum(1, keepdim=True))


def _row_blocks(counts: Indices) -> Iterator[Indices]:
    """Group rows, widest first, so that a crowded image neither pads others nor fills memory."""
    rows = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    while len(rows):
        size = max(1, MAX_PAIRS // counts[rows[0]])
        yield rows[:size]
        rows = rows[size:]
