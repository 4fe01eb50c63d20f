"""SimOTA for a whole batch at once (Ge et al., "YOLOX", 2021, in YOLOv7's form).

A row is a target; its columns are the entries of that target's image. On a CPU, the targets of a
crowded image are compared only with the slots near them, to the same result. A GPU compares every
pair, since choosing among them would make the host wait for it.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from yoloship.train.boxes import corners, intersection
from yoloship.train.candidates import Candidates, Indices, Targets
from yoloship.train.neighbours import neighbourhoods

MAX_PAIRS = 1 << 21  # target-entry pairs held at once: about 250 MB, and a whole ordinary batch
CROWDED_PAIRS = 1 << 18  # in one image, which is some 150 targets
IOU_COST = 3.0
_LOW_BITS = (1 << 32) - 1
_NEVER = ((1 << 31) - 1) << 32  # the price of padding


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
    entry_images, images = candidates.slots[1, candidates.slot], targets[:, 0].astype(np.int64)
    starts = np.searchsorted(entry_images, images)
    counts = np.searchsorted(entry_images, images, "right") - starts
    auction = _Auction(targets, wanted, candidates, predicted, scores, top)
    crowded = (np.bincount(images)[images] * counts > CROWDED_PAIRS) & predicted.is_cpu
    for rows in _row_blocks(np.where(crowded, 0, counts)):
        auction.bid_on_all(rows, starts[rows], counts[rows])
    for image in np.unique(images[crowded]):
        rows = np.flatnonzero(images == image)
        auction.bid_nearby(rows, starts[rows[0]], counts[rows[0]])
    return auction.result()


class _Auction:
    """Targets claim entries, some rows at a time.

    A price is a cost in the high half of an integer, which leaves the low half for a tie-break.
    """

    def __init__(
        self,
        targets: Targets,
        wanted: Tensor,
        candidates: Candidates,
        predicted: Tensor,
        scores: Tensor,
        top: int,
    ) -> None:
        self._device, self._top, self._slot = predicted.device, top, candidates.slot
        self._class_id = targets[:, 1].astype(np.int64)
        self._wanted, self._predicted = _corners_and_area(wanted), _corners_and_area(predicted)
        self._class_costs = _class_costs(scores)
        self._slot_of_entry = slot = upload(candidates.slot, self._device)
        self._quota = slot.new_ones(len(targets))
        self._claims, self._claimant = slot.new_zeros((2, len(slot)))
        self._cheapest = torch.full_like(slot, torch.iinfo(torch.int64).max)  # price and row

    def bid_on_all(self, rows: Indices, starts: Indices, counts: Indices) -> None:
        """Compare each row with every entry of its image."""
        block = np.stack([rows, starts, counts, self._class_id[rows]])
        row, start, count, class_id = upload(block, self._device)[:, :, None]
        column = torch.arange(int(counts.max()), device=self._device)
        padding = column >= count
        entry = (start + column).clamp_(max=len(self._slot) - 1)
        slot = self._slot_of_entry.take(entry)
        iou = self._iou(row, slot).masked_fill_(padding, 0)
        price = self._price(class_id, slot, iou).masked_fill_(padding, _NEVER)
        self._claim(row, iou, price | entry)
        self._cheapest.scatter_reduce_(0, entry.flatten(), (price | row).flatten(), "amin")

    def bid_nearby(self, rows: Indices, start: int, count: int) -> None:
        """Compare one image's rows with the slots that they may overlap, and with few others.

        A slot's entries all cost the same, so it is priced once. Without any overlap its cost
        depends on the class alone, so only a class's `top` cheapest slots can be claimed that way.
        """
        own = slice(start, start + count)
        distinct, of_entry = np.unique(self._slot[own], return_inverse=True)
        slots, members = torch.from_numpy(distinct), _first_entries(of_entry, start, self._top)
        classes, first, class_of = np.unique(
            self._class_id[rows], return_index=True, return_inverse=True
        )
        depth, earliest = min(self._top, len(slots)), members[:, 0].contiguous()
        cheapest = torch.full_like(slots, torch.iinfo(torch.int64).max)

        cheap_slots, step = [], max(1, MAX_PAIRS // len(slots))
        for part in torch.from_numpy(np.stack([classes, rows[first]])).split(step, dim=1):
            class_id, row = part[:, :, None]
            price = self._price(class_id, slots[None], self._wanted.new_zeros(1, len(slots)))
            cheap_slots.append((price | earliest).topk(depth, largest=False).indices)
            cheapest = cheapest.minimum((price | row).amin(0))
        far = torch.cat(cheap_slots).numpy()

        boxes = self._wanted[:4, rows].numpy(), self._predicted[:4, slots].numpy()
        for group, near in neighbourhoods(*boxes):
            column = torch.from_numpy(np.union1d(near, far[class_of[group]]))
            block = np.stack([rows[group], classes[class_of[group]]])
            row, class_id = torch.from_numpy(block)[:, :, None]
            slot = slots[column][None]
            iou = self._iou(row, slot)
            price = self._price(class_id, slot, iou)
            cheapest[column] = cheapest[column].minimum((price | row).amin(0))
            # The best entries are among those of the best slots.
            best = iou.topk(depth)
            ious = best.values[..., None] * (members[column[best.indices]] >= 0)
            chosen = (price | earliest[column]).topk(depth, largest=False).indices
            entry = members[column[chosen]]
            offers = torch.where(entry >= 0, price.gather(1, chosen)[..., None] | entry, _NEVER)
            self._claim(row, ious.flatten(1), offers.flatten(1))
        self._cheapest[own] = cheapest[of_entry]

    def result(self) -> Matches:
        # A contested entry goes to the target that it suits best, whether that claimed it or not.
        target = torch.where(self._claims > 1, self._cheapest & _LOW_BITS, self._claimant)
        return Matches(target, self._claims > 0, self._quota)

    def _iou(self, row: Tensor, slot: Tensor) -> Tensor:
        ours = self._wanted[:, row]
        theirs = self._predicted.index_select(1, slot.flatten()).view(5, *slot.shape)
        shared = intersection(ours[:4], theirs[:4])
        return (shared / (ours[4] + theirs[4] - shared)).nan_to_num_(0)

    def _price(self, class_id: Tensor, slot: Tensor, iou: Tensor) -> Tensor:
        cost = self._class_costs.take(slot * self._class_costs.shape[1] + class_id)
        cost = cost.sub_((iou + 1e-8).log_(), alpha=IOU_COST).clamp_(min=0)
        return cost.view(torch.int32).long() << 32  # non-negative floats order like their bits

    def _claim(self, row: Tensor, iou: Tensor, offers: Tensor) -> None:
        """`offers` are prices with their entries. No quota exceeds a row's real entries."""
        depth = min(self._top, iou.shape[1])
        wants = iou.topk(depth).values.sum(1, keepdim=True).long().clamp_(min=1)
        chosen = (offers.topk(depth, largest=False).values & _LOW_BITS).flatten()
        claimed = (torch.arange(depth, device=self._device) < wants).long()
        self._claims.index_add_(0, chosen, claimed.flatten())
        self._claimant.index_add_(0, chosen, (claimed * row).flatten())
        self._quota.index_copy_(0, row[:, 0], wants[:, 0])


def _first_entries(slot: Indices, start: int, count: int) -> Tensor:
    """(slots, count): each slot's earliest entries, numbered from `start`, and then -1."""
    order = np.argsort(slot, kind="stable")
    slot = slot[order]
    rank = np.arange(len(slot)) - np.searchsorted(slot, slot)
    entries, kept = np.full((slot[-1] + 1, count), -1, np.int64), rank < count
    entries[slot[kept], rank[kept]] = start + order[kept]
    return torch.from_numpy(entries)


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
