import json
from pathlib import Path

import pytest

from densenas.cli.app import execute
from densenas.runs.configuration.overrides import from_flags
from densenas.runs.session import Session
from densenas.tune.study_spec import StudySpec

OWN_CODE = """
import os, time
from pathlib import Path
import torch, densenas

class Net(torch.nn.Module):
    def __init__(self, width: int = 4):
        super().__init__()
        assert width != 13, "unlucky"
        self.first = torch.nn.Linear(4, width)
        self.last = densenas.Junction({"x": 4, "first": width}, torch.nn.Linear(4 + width, 1))

    def forward(self, x):
        return self.last([x, self.first(x).relu()])

steps = 0

def loss(output, target):
    global steps
    steps += torch.is_grad_enabled()
    if steps == 3 and os.environ.get("ROLE") == "victim":
        Path("hanging").touch()
        time.sleep(600)
    while steps and os.environ.get("ROLE") == "other" and not Path("hanging").exists():
        time.sleep(0.1)
    return torch.nn.functional.mse_loss(output, target)

def task():
    data = [(x, x.abs().sum(1, keepdim=True)) for x in torch.randn(4, 16, 4)]
    return densenas.Task(data, data, loss)
"""


@pytest.fixture(autouse=True)
def _in_a_folder_with_own_code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("own.py").write_text(OWN_CODE)


@pytest.fixture
def own():
    """The flags of a tiny network and a task that has no images."""
    code = ["--space", "own.py:Net", "--task", "own.py:task"]
    return [*code, "--preset", "smoke", "--steps", "4"]


@pytest.fixture
def tune(own, capfd, monkeypatch):
    """Runs a study of that network: gives its JSON, or the error if another status is expected."""
    # Drawing takes longer than these trials.
    monkeypatch.setattr("densenas.tune.findings.history_chart", lambda out, *_, **__: out.touch())

    def run(*flags, ranges=None, run="study", status=0):
        if ranges is not None:
            Path("ranges.yaml").write_text(ranges)
            flags = (*flags, "--ranges", "ranges.yaml")
        found = execute(["tune", *own, "--run", run, "--json", *flags])
        out, err = capfd.readouterr()
        assert found == status, err
        return err if status else json.loads(out)

    return run


@pytest.fixture
def plan():
    def make(ranges=None, *assignments, max_params=None):
        file = Path("ranges.yaml")
        file.write_text(ranges or "")
        code = ["space=own.py:Net", "task=own.py:task", "preset=smoke"]
        given = from_flags({}, [*code, *assignments])
        return StudySpec(given, None if ranges is None else file, max_params, {}, Session())

    return make
