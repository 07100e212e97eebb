import copy

import torch
from torch import nn

import densenas
from densenas.training.hyperparameters import TrainSettings
from densenas.training.rate_search import RATES, best_rate

from toys import assert_same_state


def test_the_rate_rises_with_the_damage():
    torch.manual_seed(0)
    original = nn.Sequential(*(layer for _ in range(3) for layer in (nn.Linear(8, 8), nn.Tanh())))
    data = [(x, original(x).detach()) for x in torch.randn(8, 64, 8)]
    task = densenas.Task(data, data, nn.functional.mse_loss)

    def rate_after(damage):
        model = copy.deepcopy(original)
        model[2].weight.data += damage * torch.randn(8, 8)
        before = copy.deepcopy(model.state_dict())
        rate = best_rate(model, task, TrainSettings(optimizer="muon"), 0, torch.device("cpu"))
        assert_same_state(model.state_dict(), before)
        return rate

    assert rate_after(1e-4) <= RATES[1]
    assert rate_after(0.3) == RATES[-1]
