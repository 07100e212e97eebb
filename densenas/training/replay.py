"""A whole step as one CUDA graph. Small convolutions are bound by launches, and this has one."""

import gc
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from densenas.graph.nested import leaves, map_tensors, tensors
from densenas.tasks.base import BaseTask, Batch, batch_size

REHEARSALS = 3
"""Plain steps before the recording, in which optimisers make their state and kernels are chosen."""


def surely_repeats(model: nn.Module, task: BaseTask) -> bool:
    """A replay runs no Python, so it would freeze a choice or a counter in the user's own code."""
    packages = {type(part).__module__.partition(".")[0] for part in (task, *model.modules())}
    hooked = any(part._forward_hooks or part._forward_pre_hooks for part in model.modules())
    return task.replayable and packages <= {"torch", "densenas"} and not hooked


class Replay:
    """Calls `step` on a batch that is on the device, and after a few calls replays it instead.

    It calls it plainly if it waits for the device or cannot be recorded, and on other shapes.
    """

    def __init__(self, step: Callable[[Batch], Any], optimizers: Sequence[Optimizer]) -> None:
        self._step, self._optimizers = step, optimizers
        self._stream = torch.cuda.Stream(optimizers[0].param_groups[0]["params"][0].device)
        self._rehearsed, self._possible = 0, True
        self._shape: Any = None
        self._size = 0
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, batch: Batch) -> Any:
        """A replay's result is overwritten by the next."""
        with torch.cuda.device(self._stream.device):
            if self._rehearsed < REHEARSALS:
                return self._rehearse(batch)
            fits = _shape_of(batch) == self._shape
            if self._possible and fits and self._graph is None:
                self._record(batch)
            if self._graph is None or not fits:
                return self._step(batch)
            for slot, new in zip(self._slots, tensors(batch).values(), strict=True):
                slot.copy_(new)
            self._graph.replay()
        return self._result

    def _rehearse(self, batch: Batch) -> Any:
        self._rehearsed += 1
        watch: AbstractContextManager[list[Any]]
        watch = _waits() if self._rehearsed == REHEARSALS else nullcontext([])
        if batch_size(batch) >= self._size:  # an epoch may end short
            self._shape, self._size = _shape_of(batch), batch_size(batch)
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream), watch as waits:
            result = self._step(batch)
        torch.cuda.current_stream().wait_stream(self._stream)
        self._possible = not waits
        return result

    def _record(self, batch: Batch) -> None:
        graph, self._batch = torch.cuda.CUDAGraph(), map_tensors(Tensor.clone, batch)
        self._slots = list(tensors(self._batch).values())
        # Other threads, such as a loader's, may use the device meanwhile.
        recording = torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local")
        try:
            with self._ready_to_record(), recording:
                self._result = self._step(self._batch)
        except RuntimeError as error:
            self._possible = False
            # Only a recording that ends well hands the random generator back.
            with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
                torch.zeros(1, device=self._stream.device)
            warnings.warn(f"Training without CUDA graphs: {error!s:.200}", stacklevel=1)
        else:
            self._graph = graph

    @contextmanager
    def _ready_to_record(self) -> Iterator[None]:
        with ExitStack() as undo:
            undo.callback(torch.cuda.set_stream, torch.cuda.current_stream())
            gc.collect()  # Freeing an earlier training's graph would spoil the recording.
            for group in (optimizer.param_groups[0] for optimizer in self._optimizers):
                group["capturable"] = True
                undo.callback(group.update, capturable=False)
            yield


def _shape_of(batch: Batch) -> Any:
    found = leaves(batch).items()
    return [(at, (x.shape, x.dtype) if isinstance(x, Tensor) else repr(x)) for at, x in found]


@contextmanager
def _waits() -> Iterator[list[warnings.WarningMessage]]:
    """On leaving, the list has an item for each time that the host waited for the device."""
    waits: list[warnings.WarningMessage] = []
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode(before)
    waits += (each for each in caught if "called a synchronizing" in str(each.message))
