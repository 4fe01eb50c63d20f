"""The device of this process, and its place among those that `torchrun` started."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from yoloship.errors import DeviceError, YoloshipError


@dataclass(frozen=True)
class Team:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        """Only the leader validates and writes files."""
        return self.rank == 0

    def share(self, batch: int) -> slice:
        """This process's part of a batch."""
        if batch % self.size:
            raise YoloshipError(
                f"--batch {batch} counts all processes, so it must be a multiple of {self.size}."
            )
        return slice(self.rank * batch // self.size, (self.rank + 1) * batch // self.size)

    def average(self, values: Tensor) -> Tensor:
        if self.size == 1:
            return values
        shared = values / self.size
        dist.all_reduce(shared)
        return shared

    def anyone(self, flag: bool) -> bool:
        """Whether any process raises the flag. Every process must ask."""
        return bool(self.average(torch.tensor(float(flag))) > 0)


@contextmanager
def join_team(device: str) -> Iterator[Team]:
    size = int(os.environ.get("WORLD_SIZE", "1"))
    chosen = _choose_device(device, int(os.environ.get("LOCAL_RANK", "0")) if size > 1 else None)
    if chosen.type == "cuda":
        torch.cuda.set_device(chosen)
    if size == 1:
        yield Team(chosen)
        return
    dist.init_process_group("cpu:gloo,cuda:nccl" if chosen.type == "cuda" else "gloo")
    try:
        yield Team(chosen, dist.get_rank(), size)
    finally:
        dist.destroy_process_group()


def _choose_device(name: str, local_rank: int | None) -> torch.device:
    match = re.fullmatch(r"(auto|cpu|cuda)|cuda:(\d+)", name.strip().lower())
    if not match:
        raise DeviceError(f"Device '{name}': write auto, cpu, cuda or cuda:N.")
    if match[1] == "cpu" or (match[1] == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if match[2] and local_rank is not None:
        raise DeviceError("Under torchrun each process takes its own GPU: use --device cuda.")
    index, count = int(match[2] or local_rank or 0), torch.cuda.device_count()
    if index >= count:
        raise DeviceError(f"Device cuda:{index}: PyTorch sees {count} CUDA device(s).")
    return torch.device("cuda", index)


def compute_type(precision: str, device: torch.device) -> torch.dtype:
    """`auto` is mixed precision only where the hardware computes in it; emulation is slower."""
    if precision != "auto":
        return {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        return torch.bfloat16 if major >= 8 else torch.float16 if major == 7 else torch.float32
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
