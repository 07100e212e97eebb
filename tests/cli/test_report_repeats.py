"""The page's command, as a real shell reads it, makes the same model again."""

import json
import subprocess
from contextlib import chdir
from pathlib import Path

import pytest

from densenas.report import report
from densenas.report.contents import Contents
from densenas.report.repeat import repeat
from densenas.runs.folder import current_model
from densenas.runs.session import Session
from densenas.runs.stages import derivation

from commands import TINY, write_pictures

PHOTOS = 'it\'s $(touch x) "my" `photos`; ☃'
SMALL = (*TINY, "--data", PHOTOS, "--set", "space.layers=2", "--set", "space.channels=4")
TABULAR = ("--space", "toys:Tabular", "--task", "toys:tabular_task")
HISTORIES = {
    "one go": [("run", *SMALL, "--budget", "80%", "--no-repair", "--seed", 3, "--order", 2)],
    "another threshold and scale": [
        ("search", *SMALL, "--budget", "80%", "--cost", "multi-adds"),
        ("derive", "--threshold", 0.49),
        ("retrain", "--scale", 3, "--seed", 1, "--from-scratch", "--set", "retrain.lr=1e-5"),
    ],
    "other images": [
        ("search", *SMALL, "--val", "others"),
        ("retrain", "--data", "others", "--set", "data.val=null"),
    ],
    "a genotype": [("search", *SMALL), ("retrain", "--genotype", "dense", "--steps", 2)],
    "no search": [("retrain", "--space", "asdcb", "--genotype", "dense", *SMALL)],
    "own code": [("search", *TABULAR, *TINY), ("derive", *TABULAR, "--budget", "70%")],
}


@pytest.fixture(autouse=True)
def _photos_and_no_pictures(densenas, monkeypatch):
    write_pictures(Path(PHOTOS))
    write_pictures(Path("others"), seed=1)
    monkeypatch.setattr(report, "report_after_run", lambda *_: None)
    monkeypatch.setattr(derivation, "plot", lambda *_: None)


def repeated(densenas, run):
    """The run that the command makes. The shell only prints the words that densenas would get."""
    script, _ = repeat(Contents(Path(run), {}, Session()))
    printer = 'densenas() { printf "%s\\0" "$@"; echo; }\n'
    lines = subprocess.run(["sh", "-ec", printer + script], capture_output=True, check=True).stdout
    for line in lines.decode().splitlines():
        with chdir(run):
            result = densenas(*line.split("\0")[:-1])
        assert result.status == 0, (script, result.err)
    return Path(run, "repeat")


def weights(run):
    return current_model(Path(run)).read_bytes()


@pytest.mark.parametrize("history", HISTORIES)
def test_the_model_is_the_same_bit_for_bit(densenas, history):
    for command in HISTORIES[history]:
        assert densenas(*command, "--run", "first").status == 0
    assert weights(repeated(densenas, "first")) == weights("first")
    assert not Path("x").exists()


def test_a_fine_tuning_is_repeated(densenas, run):
    model = run.rename("earlier")
    options = (*TINY, "--data", PHOTOS, "--scale", 3, "--run", "first")
    assert densenas("retrain", "--model", model, *options).status == 0
    assert weights(repeated(densenas, "first")) == weights("first")


def test_a_comparison_is_repeated(densenas):
    densenas("compare", *TABULAR, *TINY, "--budget", "70%", "--seeds", 1, "--run", "first")
    densenas("retrain", *TABULAR, "--steps", 2, "--run", "first")
    runs = Path("first"), repeated(densenas, "first")
    ours, theirs = (json.loads(next(run.glob("compare/*.json")).read_text()) for run in runs)
    assert ours["contenders"] == theirs["contenders"]
    assert weights(runs[0]) == weights(runs[1])


def test_a_stage_with_no_config_is_named(densenas, run):
    (run / "budget-50pct/retrained/config.yaml").unlink()
    assert repeat(Contents(run, {}, Session()))[1] == [
        "budget-50pct/retrained has no config.yaml: add the flags that it was given."
    ]


def test_a_shrunk_model_is_repeated(densenas, run):
    options = ("--budget", "80%", "--samples", 8, "--moves", "width,rank", "--run", "first")
    assert densenas("derive", "--model", run, "--data", PHOTOS, *options).status == 0
    assert densenas("retrain", "--steps", 2, "--run", "first").status == 0
    assert weights(repeated(densenas, "first")) == weights("first")
