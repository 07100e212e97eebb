"""A task that needs no labels: matching another model."""

import inspect
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from densenas.errors import DenseNASError
from densenas.graph.copying import copied
from densenas.graph.nested import map_tensors, tensors
from densenas.graph.running import call, placed_for_loss, placed_like
from densenas.quality.outputs import mismatch, outputs_of, paired
from densenas.tasks import loaders
from densenas.tasks.base import Batch, items
from densenas.tasks.loader_task import Keys, Task


class Distillation(Task):
    """Match what `teacher` makes of unlabelled inputs.

    Its metric, `error`, is the size of the difference as a share of the size of the teacher's
    output. Outputs are paired by name. Other arguments are `Task`'s; `inputs` defaults to the
    items of a batch that the teacher's `forward` names, or of a tuple as many as it requires.

    >>> import torch, densenas
    >>> teacher, data = torch.nn.Linear(4, 2), [torch.randn(32, 4)]
    >>> task = densenas.Distillation(teacher, data, data)
    >>> densenas.retrain(torch.nn.Linear(4, 2), task, steps=200, lr=0.1).metrics["error"] < 0.01
    True
    """

    def __init__(
        self,
        teacher: nn.Module,
        train: Iterable[Batch],
        val: Iterable[Batch],
        *,
        inputs: Keys | Mapping[str, int | str] | None = None,
        alpha: Iterable[Batch] | None = None,
        batch_dim: int | None = None,
    ) -> None:
        self.teacher = copied(teacher).eval().requires_grad_(False)
        if inputs is None and not isinstance(val, Iterator):
            inputs = inputs_of(teacher, next(loaders.epoch(val, 0, 0)))
        super().__init__(
            train,
            val,
            _mean_square,
            metrics={"error": _RelativeError()},
            minimize="error",
            inputs=inputs,
            targets=(),
            alpha=alpha,
            batch_dim=batch_dim,
        )

    def targets(self, batch: Batch) -> tuple[Any, ...]:
        inputs = map_tensors(Tensor.clone, self.inputs(batch))
        for tensor in list(tensors(inputs).values())[:1]:
            self.teacher.to(tensor.device)
        with torch.no_grad():
            output = call(self.teacher, placed_like(self.teacher, inputs))
        return (placed_for_loss(self.teacher, output),)


def inputs_of(model: nn.Module, batch: Batch) -> list[Any]:
    """The named items that `forward` takes, or as many of a tuple's as it requires."""
    keys, parameters = list(items(batch)), inspect.signature(model.forward).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if keys == list(range(len(keys))):
        return keys[: max(1, sum(p.default is p.empty for p in named))]
    keys = [key for key in keys if key not in ("label", "labels")]
    taken = [key for key in keys if key in [p.name for p in named]]
    if taken and not any(p.kind is p.VAR_KEYWORD for p in parameters):
        return taken
    if taken:
        return [*taken, *(key for key in keys if key not in taken and tensors(items(batch)[key]))]
    if len(keys) > 1 and named:
        raise DenseNASError(f"Batches have the items {keys}. Name the inputs=.")
    return keys


def _pairs(output: Any, target: Any) -> list[tuple[Tensor, Tensor]]:
    """In training a student may add outputs."""
    given, theirs = outputs_of(output), outputs_of(target)
    ours = paired(given, {path: x.shape for path, x in theirs.items()})
    if not ours or any(x.numel() != theirs[path].numel() for path, x in ours.items()):
        raise mismatch(given, theirs)
    return [(x.flatten(), theirs[path].flatten()) for path, x in ours.items()]


def _mean_square(output: Any, target: Any) -> Tensor:
    return torch.cat([ours - theirs for ours, theirs in _pairs(output, target)]).square().mean()


class _RelativeError:
    _error = _size = 0.0

    def update(self, output: Any, target: Any) -> None:
        for ours, theirs in _pairs(output, target):
            self._error += float((ours - theirs).square().sum())
            self._size += float(theirs.square().sum())

    def compute(self) -> float:
        return math.sqrt(self._error / max(self._size, 1e-60))
