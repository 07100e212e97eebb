import json
import os
import signal
import subprocess
import sys
import time
from itertools import count
from pathlib import Path

import pytest
import torch

from densenas.cli.terminal import TerminalSession
from densenas.darts.search import Search
from densenas.runs.configuration.spaces import Space
from densenas.tune.study import Study

RANGES = "retrain.lr: {low: 1e-3, high: 0.3, log: true}\nsearch.warmup: {low: 0, high: 0.5}"


def models(study):
    files = Path(study).glob("trials/*/*/retrained.safetensors")
    return {file.relative_to(study): file.read_bytes() for file in files}


def test_a_study_that_is_stopped_again_and_again_equals_an_unbroken_one(tune, monkeypatch):
    whole = tune("--trials", "7", ranges=RANGES, run="whole")
    # A trial asks nine times: these stop it between trials, in a search, and on each side of the
    # halfway check.
    for asks in (9, 3, 5, 3, 26, 9):
        asked = count()
        monkeypatch.setattr(TerminalSession, "should_stop", lambda _: next(asked) >= asks)  # noqa: B023
        assert "--run study" in tune("--trials", "7", ranges=RANGES, status=75)
    monkeypatch.setattr(TerminalSession, "should_stop", lambda _: False)
    assert tune("--trials", "7", ranges=RANGES) == whole | {"run": "study"}
    assert models("study") == models("whole") != {}


def test_a_signal_inside_the_users_code_does_not_fail_the_trial(tune, monkeypatch):
    build = Space.build

    def interrupted(space, options):
        if options["width"] == 5:
            space.factory = lambda width: signal.raise_signal(signal.SIGTERM)
        return build(space, options)

    with monkeypatch.context() as patch:
        patch.setattr(Space, "build", interrupted)
        tune("--trials", "1", ranges="space.width: [5]", status=128 + signal.SIGTERM)
    assert [trial["state"] for trial in tune()["trials"]] == ["complete"]


@pytest.fixture
def start(own):
    """Starts a real process on the study. The victim hangs in its first trial."""
    Path("ranges.yaml").write_text(RANGES)
    flags = [*own, "--ranges", "ranges.yaml", "--trials", "3", "--run", "study", "--json"]
    processes = []

    def process(name):
        with Path(f"{name}.json").open("w") as out, Path(f"{name}.log").open("w") as log:
            command = [sys.executable, "-m", "densenas", "tune", *flags]
            env = os.environ | {"ROLE": name}
            processes.append(subprocess.Popen(command, stdout=out, stderr=log, env=env))
        return processes[-1]

    yield process
    for started in processes:
        started.kill()
        started.wait()


def test_two_processes_share_a_study_and_one_is_killed_and_restarted(start):
    def log(name):
        return Path(f"{name}.log").read_text()

    victim, other = start("victim"), start("other")
    while not (Path("hanging").exists() and "Waiting for" in log("other")):
        assert victim.poll() is None and other.poll() is None, log("victim") + log("other")
        time.sleep(0.1)
    before = Study(Path("study")).trials()
    victim.kill()
    restarted = start("restarted")
    assert (other.wait(), restarted.wait()) == (0, 0)

    found = json.loads(Path("restarted.json").read_text())
    assert found == json.loads(Path("other.json").read_text())
    assert [trial["state"] for trial in found["trials"]] == ["complete"] * 3
    assert [trial["values"] for trial in found["trials"]] == [trial.values for trial in before]
    logs = log("victim") + log("other") + log("restarted")
    for trial in before:
        assert logs.count(f"Trial {trial.number} complete") == 1
        assert logs.count(f"Trial {trial.number}: ") == (2 if trial.state == "running" else 1)


@pytest.mark.parametrize("fault", ["signal", "memory"])
def test_a_fault_of_the_machine_does_not_fail_the_trial(tune, monkeypatch, fault):
    def step(_):
        if fault == "memory":
            raise torch.OutOfMemoryError("CUDA out of memory.")
        signal.raise_signal(signal.SIGTERM)  # It also ends a loader's worker.
        raise EOFError

    with monkeypatch.context() as patch:
        patch.setattr(Search, "advance", step)
        tune("--trials", "5", ranges=RANGES, status=1 if fault == "memory" else 143)
    assert {trial.state for trial in Study(Path("study")).trials()} == {"running"}
    assert "failed" not in [trial["state"] for trial in tune()["trials"]]
