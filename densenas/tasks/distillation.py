"""A task that needs no labels: matching another model."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from densenas.tasks.base import Batch
from densenas.tasks.loader_task import Keys, Task


class Distillation(Task):
    """Match what `teacher` makes of unlabelled inputs.

    Its metric, `error`, is the size of the difference as a share of the size of the teacher's
    output. Other arguments are `Task`'s; `inputs` defaults to a batch's first item.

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
        inputs: Keys = 0,
        alpha: Iterable[Batch] | None = None,
    ) -> None:
        self._teacher = copy.deepcopy(teacher).eval().requires_grad_(False)
        super().__init__(
            train,
            val,
            lambda output, target: _difference(output, target).square().mean(),
            metrics={"error": _relative_error},
            minimize="error",
            inputs=inputs,
            targets=(),
            alpha=alpha,
        )

    def targets(self, batch: Batch) -> tuple[Any, ...]:
        inputs = tree_map_only(Tensor, Tensor.clone, self.inputs(batch))
        device = next(leaf.device for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor))
        with torch.no_grad():
            return (self._teacher.to(device)(*inputs),)


def _floats(output: Any) -> list[Tensor]:
    leaves = tree_leaves(output)
    return [x.flatten() for x in leaves if isinstance(x, Tensor) and x.is_floating_point()]


def _difference(output: Any, target: Any) -> Tensor:
    # In training mode a student may add auxiliary outputs, which its teacher lacks.
    return torch.cat([a - b for a, b in zip(_floats(output), _floats(target), strict=False)])


def _relative_error(output: Any, target: Any) -> Tensor:
    return _difference(output, target).norm() / torch.cat(_floats(target)).norm().clamp_min(1e-30)
