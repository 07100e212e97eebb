"""Choosing a device."""

import os

import torch

from densenas.errors import DenseNASError


def pick_device(name: str | torch.device = "auto") -> torch.device:
    """`auto` is CUDA, else Apple's GPU, else the CPU. Under torchrun each rank has its own."""
    counts = {"cuda": torch.cuda.device_count(), "mps": torch.mps.device_count(), "cpu": 1}
    present = [kind for kind, count in counts.items() if count]
    kind, _, index = (present[0] if name == "auto" else str(name)).partition(":")
    if kind == "cuda" and not index:
        index = os.environ.get("LOCAL_RANK", "0")
    if not (index or "0").isdecimal() or int(index or 0) >= counts.get(kind, 0):
        raise DenseNASError(
            f"This machine has no device '{name}'. Use auto or {' or '.join(present)}."
        )
    return torch.device(kind, int(index)) if kind == "cuda" else torch.device(kind)
