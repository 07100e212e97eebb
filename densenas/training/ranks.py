"""Several processes under torchrun. With one process, each function here does nothing."""

import atexit
import os
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from densenas.tasks.base import Batch, batch_size, take_samples
from densenas.training.devices import pick_device


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def join() -> None:
    """Joins the process group that torchrun has set up, if it has."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or dist.is_initialized():
        return
    device = pick_device()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())


def shard(batch: Batch, axis: int = 0) -> tuple[Batch, float]:
    """This rank's samples, and the factor on their loss that makes the ranks' mean the batch's."""
    ranks = world_size()
    if ranks == 1:
        return batch, 1.0
    size = batch_size(batch, axis)
    count = len(range(rank(), size, ranks))
    # A rank with no sample still takes part in the reductions, with no weight.
    rows = slice(rank(), None, ranks) if count else slice(None)
    return take_samples(batch, rows, axis), count * ranks / size


def mean(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Each tensor's mean over the ranks, in one exchange."""
    if world_size() == 1 or not tensors:
        return list(tensors)
    flat = torch.cat([tensor.flatten() for tensor in tensors])
    dist.all_reduce(flat)
    parts = flat.div_(world_size()).split([tensor.numel() for tensor in tensors])
    return [part.view(t.shape).to(t.dtype) for part, t in zip(parts, tensors, strict=True)]


def anyone(flag: bool) -> bool:
    if world_size() == 1:
        return flag
    votes = torch.tensor([int(flag)], device="cuda" if dist.get_backend() == "nccl" else "cpu")
    dist.all_reduce(votes)
    return bool(votes)


def copy_first(tensors: Sequence[Tensor]) -> None:
    """Overwrites `tensors` with rank 0's."""
    if world_size() > 1:
        for tensor in tensors:
            dist.broadcast(tensor.detach(), 0)


def from_first(value: Any) -> Any:
    """Every rank gets rank 0's `value`, which must pickle."""
    held = [value]
    if world_size() > 1:
        dist.broadcast_object_list(held, 0, device=torch.device("cpu"))
    return held[0]
