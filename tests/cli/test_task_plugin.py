"""A task with its own settings, baseline and panel, all in one file of the user's."""

from pathlib import Path

import pytest
import torch

from commands import TINY

CODE = """
import densenas, torch

class Net(torch.nn.Module):
    def __init__(self, days: int):
        super().__init__()
        self.first = torch.nn.Linear(days, 4)
        self.last = densenas.Junction({"past": days, "first": 4}, torch.nn.Linear(days + 4, 1))
    def forward(self, x):
        return self.last([x, self.first(x).relu()])

class Yesterday(torch.nn.Module):
    def forward(self, x):
        return x[:, -1:]

class Weather(densenas.TaskPlugin):
    days: int = 3
    metrics = {"loss": densenas.Metric("Error", "K", ".1f")}

    def build(self, original, progress):
        series = torch.arange(self.days + 1.0).expand(4, 8, -1) * 2 + torch.rand(4, 8, 1)
        data = [(x[:, :-1], x[:, -1:]) for x in series]
        return densenas.Task(data, data, torch.nn.L1Loss())
    def space_options(self):
        return {"days": self.days}
    def baselines(self):
        return {"persistence": Yesterday()}
    def panels(self, model, task, tests):
        picture = densenas.Picture("rain.svg", "Rain <b>", b"<svg/>")
        size = sum(p.numel() for p in model.parameters())
        return [densenas.Panel("rain", "Rainfall", f"From {size} weights.", {"May": [picture]})]
"""
OWN = ("--space", "weather.py:Net", "--task", "weather.py:Weather")


def test_a_second_task_needs_only_its_own_file(densenas):
    import densenas as library

    Path("weather.py").write_text(CODE)
    assert densenas("run", *OWN, "--set", "day=5").refused("Did you mean 'days'")
    assert densenas("run", *OWN, "--scale", 3).refused("--scale")
    summary = densenas("run", *OWN, *TINY, "--set", "days=5", "--run", "r", "--json").json
    assert summary["persistence"]["loss"] == pytest.approx(2)
    assert "days: 5" in Path("r/config.yaml").read_text()
    assert library.load("r", OWN[1])(torch.rand(2, 5)).shape == (2, 1)
    assert densenas("run", *OWN, "--set", "days=4", "--run", "r").refused("days is 4, but was 5")
    page = Path("r/report.html").read_text()
    for text in ["than persistence", "Error (K)", "Rainfall", "Rain &lt;b&gt;"]:
        assert text in page
    assert f"From {summary['derived']['params']} weights." in page
    assert "persistence" in Path("r/report-figures/validation.svg").read_text()
    assert Path("r/report-figures/rain.svg").read_bytes() == b"<svg/>"
    assert "bicubic" not in page.lower()
    assert densenas("report", *OWN, "--run", "r").status == 0
    assert Path("r/report.html").read_text() == page
