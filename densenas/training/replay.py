"""A whole step as one CUDA graph. Small convolutions are bound by launches, and this has one."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

from densenas.training.task import BaseTask, Batch

REHEARSALS = 3
"""Plain steps before the recording, in which optimisers make their state and kernels are chosen."""


def surely_repeats(model: nn.Module, task: BaseTask) -> bool:
    """A replay runs no Python, so it would freeze a choice or a counter in the user's own code."""
    packages = {type(part).__module__.partition(".")[0] for part in (task, *model.modules())}
    hooked = any(part._forward_hooks or part._forward_pre_hooks for part in model.modules())
    return task.replayable and packages <= {"torch", "densenas"} and not hooked


class Replay:
    """Calls `step` on a batch that is on the device, and after a few calls replays it instead.

    A step that waits for the device, and a batch of another shape, run plainly.
    """

    def __init__(self, step: Callable[[Batch], Any], optimizers: Sequence[Optimizer]) -> None:
        self._step, self._optimizers = step, optimizers
        self._stream = torch.cuda.Stream(optimizers[0].param_groups[0]["params"][0].device)
        self._rehearsed, self._waits = 0, False
        self._shape: Any = None
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, batch: Batch) -> Any:
        """A replay's result is overwritten by the next."""
        self._shape = self._shape or _shape_of(batch)
        if self._waits or _shape_of(batch) != self._shape:
            return self._step(batch)
        with torch.cuda.device(self._stream.device):
            if self._rehearsed < REHEARSALS:
                return self._rehearse(batch)
            self.graph = self.graph or self._record(batch)
            for slot, new in zip(tree_leaves(self._batch), tree_leaves(batch), strict=True):
                if isinstance(slot, Tensor):
                    slot.copy_(new)
            self.graph.replay()
        return self._result

    def _rehearse(self, batch: Batch) -> Any:
        self._rehearsed += 1
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream), _waits_for_device() as waits:
            result = self._step(batch)
        torch.cuda.current_stream().wait_stream(self._stream)
        self._waits = self._rehearsed == REHEARSALS and bool(waits)
        return result

    def _record(self, batch: Batch) -> torch.cuda.CUDAGraph:
        graph, self._batch = torch.cuda.CUDAGraph(), tree_map_only(Tensor, Tensor.clone, batch)
        for optimizer in self._optimizers:
            optimizer.param_groups[0]["capturable"] = True
        # A data loader's thread may pin memory meanwhile.
        with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
            self._result = self._step(self._batch)
        return graph


def _shape_of(batch: Batch) -> Any:
    leaves, nesting = tree_flatten(batch)
    return nesting, [(x.shape, x.dtype) if isinstance(x, Tensor) else repr(x) for x in leaves]


@contextmanager
def _waits_for_device() -> Iterator[list[warnings.WarningMessage]]:
    """The list is filled on leaving."""
    waits: list[warnings.WarningMessage] = []
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode(before)
    waits += (each for each in caught if "called a synchronizing" in str(each.message))
