"""The batches on which a derivation measures a network."""

import itertools
import math
from collections.abc import Iterator

import torch
from torch import nn

from densenas.space.junction import Junction
from densenas.space.tracing import mode
from densenas.training.devices import Placement
from densenas.training.task import BaseTask, Batch

FEWEST_BATCHES, MOST_BATCHES = 12, 64
ROWS_PER_FEATURE = 8


class Calibration:
    """A dozen training batches, or more where a junction is wide and has few positions."""

    def __init__(self, model: nn.Module, task: BaseTask, seed: int) -> None:
        self.task, self.seed = task, seed
        first = task.inputs(next(task.batches("all", seed)))
        self._place = Placement(model, first)
        wanted = [float(FEWEST_BATCHES)]

        def note(junction: Junction, _: object, output: torch.Tensor) -> None:
            weight = junction.layer.weight
            wanted.append(ROWS_PER_FEATURE * weight.numel() / output.numel())

        junctions = [module for module in model.modules() if isinstance(module, Junction)]
        hooks = [junction.register_forward_hook(note) for junction in junctions]
        try:
            with mode(model, training=False), torch.no_grad():
                model(*self._place(first))
        finally:
            for hook in hooks:
                hook.remove()
        self._count = min(math.ceil(max(wanted)), MOST_BATCHES)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Batch]:
        return map(self._place, itertools.islice(self.task.batches("all", self.seed), len(self)))
