"""Each part of the method earns its place: without it, the same shrink ends further off."""

import torch
from torch import nn

from densenas import shrink
from densenas.graph import surroundings
from densenas.shrinking import engine
from densenas.shrinking.reconstruct import least_squares


def gain(model, data, fresh, switch_off, **rule):
    """The error without a part of the method, over the error with it."""

    @torch.no_grad()
    def error():
        small = shrink(model.eval(), data, moves="width", **rule).model
        return float((small(fresh) - model(fresh)).norm())

    whole = error()
    switch_off()
    return error() / whole


class PooledEarlyAndLate(nn.Module):
    def __init__(self):
        super().__init__()
        self.late, self.early = (
            nn.Sequential(nn.Conv2d(12, 30, 1), nn.Tanh(), nn.Conv2d(30, 12, 1)) for _ in range(2)
        )

    def forward(self, x):
        return torch.cat([self.late(x).mean((2, 3), True), self.early(x.mean((2, 3), True))], 1)


def test_trial_cuts_find_errors_that_add_up_in_a_pooling(monkeypatch):
    flat = torch.randn(768, 12, 1, 1).repeat(1, 1, 8, 8)

    def switch_off():
        monkeypatch.setattr(engine, "correct", lambda *_: None)

    assert gain(PooledEarlyAndLate(), flat[:512], flat[512:], switch_off, budget="50%") > 1.2


def test_what_a_relu_hides_is_not_fitted(monkeypatch):
    model = nn.Sequential(
        nn.Linear(8, 30), nn.ReLU(), nn.Linear(30, 64), nn.ReLU(), nn.Linear(64, 4)
    )
    x = torch.randn(3000, 8)
    model[2].bias.data -= model[:3](x).detach().quantile(0.85, 0)

    def switch_off():
        monkeypatch.setattr(least_squares, "relu_slack", lambda *_: None)

    rule = {"budget": "45%", "protect": "4", "samples": 2000}
    assert gain(model, x[:2000], x[2000:], switch_off, **rule) > 1.05


def test_a_head_is_fitted_to_the_positions_before_its_pooling(monkeypatch):
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10)
    model = nn.Sequential(nn.Conv2d(32, 128, 1), nn.Tanh(), *head)
    x = torch.randn(272, 32, 1, 1) + torch.randn(272, 32, 8, 8)

    def switch_off():
        monkeypatch.setattr(surroundings, "global_average", lambda *_: None)

    assert gain(model, x[:16], x[16:], switch_off, budget="50%") > 1.2
