"""Choosing a device, and putting batches on it in the layout that runs fastest."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils._pytree import tree_map_only

from densenas.errors import DenseNASError
from densenas.space.tracing import mode, quiet_trial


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
            if gpu.type == "cuda":
                torch.cuda.default_generators[gpu.index].manual_seed(seed)
            else:
                torch.mps.manual_seed(seed)
        yield


class Layout:
    """Lays a model's inputs out channels-last, unless it calls `view` on its activations."""

    def __init__(self, model: nn.Module, example: tuple[Any, ...]) -> None:
        self._format = torch.channels_last
        for training in (False, True):
            if _runs(model, self(example), training):
                continue
            if _runs(model, tree_map_only(Tensor, Tensor.contiguous, example), training):
                self._format = torch.contiguous_format

    def __call__(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        def lay_out(x: Tensor) -> Tensor:
            is_picture = x.ndim == 4 and x.is_floating_point()
            return x.contiguous(memory_format=self._format) if is_picture else x

        return tree_map_only(Tensor, lay_out, inputs)


def _runs(model: nn.Module, inputs: tuple[Any, ...], training: bool) -> bool:
    """Leaves the model's statistics, the inputs and the random state as they were."""
    buffers, inputs = tree_map_only(Tensor, Tensor.clone, (dict(model.named_buffers()), inputs))
    device = next(model.parameters()).device
    try:
        with mode(model, training=training), torch.no_grad(), seeded(0, device), quiet_trial():
            functional_call(model, buffers, inputs)
    except (RuntimeError, ValueError):
        return False
    return True
