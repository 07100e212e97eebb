"""Choosing a device, and putting batches on it in the layout that runs fastest."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from densenas.errors import DenseNASError
from densenas.space.tracing import mode
from densenas.training.task import Batch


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


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seeds torch's generators for the CPU and `device`, and restores them afterwards."""
    gpus = [] if device is None or device.type == "cpu" else [device]
    with torch.random.fork_rng(gpus, device_type=gpus[0].type if gpus else "cuda"):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.get_device_module(gpu).manual_seed(seed)
        yield


class Placement:
    """Moves batches to a model: to its device and precision, and channels-last if it can.

    Args:
        example: arguments with which to try the model.
    """

    def __init__(self, model: nn.Module, example: tuple[Any, ...]) -> None:
        like = next(model.parameters())
        self.device, self.dtype = like.device, like.dtype
        self._layout = torch.channels_last
        try:
            with mode(model, training=False), torch.no_grad():
                model(*self(tree_map_only(Tensor, Tensor.clone, example)))
        except RuntimeError:  # it calls view() on activations; any other fault will come again
            self._layout = torch.contiguous_format

    def __call__(self, batch: Batch) -> Any:
        return tree_map_only(Tensor, self._place, batch)

    def _place(self, tensor: Tensor) -> Tensor:
        to_cuda = self.device.type == "cuda"
        if to_cuda and tensor.is_cpu:
            tensor = tensor.pin_memory()
        if not tensor.is_floating_point():
            return tensor.to(self.device, non_blocking=to_cuda)
        tensor = tensor.to(self.device, self.dtype, non_blocking=to_cuda)
        return tensor.contiguous(memory_format=self._layout) if tensor.ndim == 4 else tensor
