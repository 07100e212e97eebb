"""A task that needs no labels: matching another model."""

import inspect
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from densenas.errors import DenseNASError
from densenas.graph.copying import copied
from densenas.graph.nested import map_tensors, tensors
from densenas.graph.other_paths import unreached_weights
from densenas.graph.running import call, placed_for_loss, placed_like
from densenas.graph.tape import record
from densenas.graph.trials import attempt
from densenas.quality.outputs import mismatch, outputs_of, paired
from densenas.tasks import loaders
from densenas.tasks.base import Batch, items
from densenas.tasks.loader_task import Keys, Task

_LABELS = re.compile(r"label|target|^gt|truth")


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
    """The named items that `forward` takes, or those of a tuple that are not labels."""
    keys, parameters = list(items(batch)), inspect.signature(model.forward).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if keys == list(range(len(keys))):
        count = max(1, sum(p.default is p.empty for p in named))
        given = tuple(items(batch).values())
        while count < min(len(keys), len(named)) and _takes(model, given, count, named[count]):
            count += 1
        return keys[:count]
    keys = [key for key in keys if key not in ("label", "labels")]
    taken = [key for key in keys if key in [p.name for p in named]]
    if taken and not any(p.kind is p.VAR_KEYWORD for p in parameters):
        return taken
    if taken:
        return [*taken, *(key for key in keys if key not in taken and tensors(items(batch)[key]))]
    if len(keys) > 1 and named:
        raise DenseNASError(f"Batches have the items {keys}. Name the inputs=.")
    return keys


def _takes(model: nn.Module, given: tuple[Any, ...], at: int, parameter: inspect.Parameter) -> bool:
    """Whether the item `at` is this optional argument, such as a mask or a condition."""
    held = list(tensors(given[at]).values())
    if parameter.default is not None or not held or _LABELS.search(parameter.name):
        return False
    tapes = {}
    for count in (at, at + 1):
        with attempt():
            tapes[count] = record(model, placed_like(model, given[:count]), training=False)
    if len(tapes) < 2:
        return at + 1 in tapes
    without, with_it = ([value.shape for value in tape.results] for tape in tapes.values())
    if without != with_it:  # it returns a loss
        return False
    if len(unreached_weights([tapes[at + 1]])) < len(unreached_weights([tapes[at]])):
        return True
    if held[0].is_floating_point():
        return True
    # Integers at the end are labels, though they would pass for positions or for a mask.
    return (
        bool(held[0].long().abs().max() <= 1) if "mask" in parameter.name else at + 1 < len(given)
    )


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
