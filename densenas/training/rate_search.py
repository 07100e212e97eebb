"""Chooses the learning rate for a network that is already trained, by short trials."""

import math
from functools import cache

import torch
from torch import nn

from densenas.errors import Diverged
from densenas.graph.copying import copied
from densenas.tasks.base import BaseTask
from densenas.training import ranks
from densenas.training.hyperparameters import TrainSettings
from densenas.training.retraining import Retraining

RATES = (3e-5, 1e-4, 3e-4, 1e-3, 3e-3)
"""For a slight cut up to a deep one. Their trials cost about a tenth of the steps."""
TRIAL_SHARE, FEWEST_TRIAL_STEPS, MOST_TRIAL_STEPS = 0.03, 6, 50


def best_rate(
    model: nn.Module, task: BaseTask, settings: TrainSettings, seed: int, device: torch.device
) -> float:
    """Climbs from the middle of `RATES` to the one that does best. `model` stays as it is."""
    steps = min(max(round(TRIAL_SHARE * settings.steps), FEWEST_TRIAL_STEPS), MOST_TRIAL_STEPS)
    short = settings.but(steps=steps, validations=1, compile=False)

    @cache
    def merit(at: int) -> float:
        if not 0 <= at < len(RATES):
            return -math.inf
        try:
            trial = Retraining(copied(model), task, short.but(lr=RATES[at]), seed, device)
            last = trial.run().history[-1]["metrics"]
        except Diverged:
            return -math.inf
        return ranks.from_first(-last["loss"] if "loss" in last else task.merit(last))

    at = len(RATES) // 2
    for direction in (1, -1):
        while merit(at + direction) > merit(at):
            at += direction
    return RATES[at]
