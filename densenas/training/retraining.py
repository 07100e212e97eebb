"""Training a derived network, keeping the best of it."""

import copy
from collections.abc import Sequence
from os import PathLike
from typing import Any

import torch
from torch import Tensor, nn

from densenas.tasks.base import BaseTask
from densenas.training.loop import Loop, Outcome
from densenas.training.progress import Callback
from densenas.training.settings import TrainSettings


class Retraining(Loop):
    stage = "retrain"
    part = "all"

    _best: dict[str, Any] | None = None

    def validated(self, record: dict[str, Any]) -> None:
        merit = self.task.merit
        if self._best is None or merit(record["metrics"]) >= merit(self._best["metrics"]):
            weights: dict[str, Tensor] = copy.deepcopy(self.model.state_dict())
            self._best = {"metrics": record["metrics"], "model": weights}

    def finish(self) -> dict[str, float]:
        assert self._best is not None
        self.model.load_state_dict(self._best["model"])
        return self._best["metrics"]

    def state(self) -> dict[str, Any]:
        return super().state() | {"best": self._best}

    def load_state(self, state: dict[str, Any]) -> None:
        super().load_state(state)
        self._best = state["best"]


def retrain(
    model: nn.Module,
    task: BaseTask,
    *,
    seed: int = 0,
    device: str | torch.device = "auto",
    callbacks: Sequence[Callback] = (),
    checkpoint: str | PathLike[str] | None = None,
    **settings: Any,
) -> Outcome:
    """Trains `model` in place, and leaves it on `device` with the weights that validated best.

    Args:
        checkpoint: a file to save to as it goes, and to resume from if it exists.
        settings: the keys of a configuration's `retrain` group, such as `steps` and `lr`.

    >>> import torch, densenas
    >>> x = torch.randn(64, 4)
    >>> data = [(x, x.sum(1, keepdim=True))]
    >>> task = densenas.Task(data, data, torch.nn.functional.mse_loss)
    >>> densenas.retrain(torch.nn.Linear(4, 1), task, steps=200, lr=0.1).metrics["loss"] < 1e-3
    True
    """
    loop = Retraining(model, task, TrainSettings(**settings), seed, device)
    return loop.run(callbacks, checkpoint)
