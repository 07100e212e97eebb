"""The batches on which a derivation measures a network."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from densenas.graph.running import Layout, mode, placed_like
from densenas.shrinking.features import MAX_COLUMNS
from densenas.space.junction import Junction
from densenas.tasks.base import BaseTask, Batch, batch_size

FEWEST_SAMPLES, MOST_SAMPLES = 96, 2048
FEWEST_BATCHES = 12
ROWS_PER_FEATURE = 8


class Calibration:
    """A dozen training batches, or more where they are small or a junction is wide."""

    def __init__(self, model: nn.Module, task: BaseTask, seed: int) -> None:
        self.task, self.seed = task, seed
        self._model = model
        batch = placed_like(model, next(task.representative_batches(seed)))
        first, size = task.inputs(batch), batch_size(batch)
        self._layout = Layout(model, first)
        wanted = [FEWEST_SAMPLES / size]

        def note(junction: Junction, _: object, output: torch.Tensor) -> None:
            weight = junction.layer.weight
            rows = ROWS_PER_FEATURE * min(weight[0].numel(), MAX_COLUMNS)
            wanted.append(rows * len(weight) / output.numel())

        junctions = [module for module in model.modules() if isinstance(module, Junction)]
        hooks = [junction.register_forward_hook(note) for junction in junctions]
        try:
            with mode(model, training=False), torch.no_grad():
                model(*self._layout(first))
        finally:
            for hook in hooks:
                hook.remove()
        self._count = max(math.ceil(min(max(wanted), MOST_SAMPLES / size)), FEWEST_BATCHES)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Batch]:
        batches = itertools.islice(self.task.representative_batches(self.seed), len(self))
        return (placed_like(self._model, batch) for batch in batches)

    def inputs(self, batch: Batch) -> tuple[Any, ...]:
        return self._layout(self.task.inputs(batch))
