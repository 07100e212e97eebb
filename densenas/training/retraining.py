"""Training a derived network, keeping the best of it."""

from collections.abc import Sequence
from os import PathLike
from typing import Any

import torch
from torch import nn

from densenas.tasks.base import BaseTask
from densenas.training.hyperparameters import TrainSettings
from densenas.training.loop import Loop, Outcome
from densenas.training.progress import Callback


class Retraining(Loop):
    stage = "retrain"
    part = "all"
    keeps_best = True


def retrain(
    model: nn.Module,
    task: BaseTask,
    *,
    seed: int | None = None,
    device: str | torch.device = "auto",
    callbacks: Sequence[Callback] = (),
    checkpoint: str | PathLike[str] | None = None,
    **settings: Any,
) -> Outcome:
    """Trains `model` in place, and leaves it on `device` with the weights that validated best.

    An error or Ctrl-C also leaves the best weights. A later call goes on with new batches.

    Args:
        seed: of the batches and of dropout. The default follows from the model's weights.
        checkpoint: a file to save to as it goes, and to resume from if it is of the same work.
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
