import json
import subprocess
import sys
from pathlib import Path

import pytest

from densenas.cli.app import execute
from densenas.runs.folder import newest_run

RATES = "retrain.lr: {low: 1e-3, high: 0.3, log: true}\nspace.width: [3, 4]"


def test_the_best_config_repeats_its_trial_on_images(capfd):
    Path("ranges.yaml").write_text("derive.budget: {low: 50%, high: 90%}")
    flags = ["--preset", "smoke", "--steps", "4", "--ranges", "ranges.yaml", "--trials", "1"]
    assert execute(["tune", *flags]) == 0
    out, err = capfd.readouterr()
    (study,) = Path("runs").iterdir()
    assert "Trial 0 is recommended" in out
    assert "study created" not in out + err
    assert "Quality by trial" in (study / "history.svg").read_text()
    assert (study / "history.png").read_bytes().startswith(b"\x89PNG")
    assert newest_run() is None

    assert execute(["run", "--config", str(study / "best.yaml"), "--json"]) == 0
    again = json.loads(capfd.readouterr().out)
    trial = json.loads((study / "trials/0.json").read_text())
    assert again["retrained"]["metrics"]["psnr"] == trial["quality"]
    assert again["derived"]["params"] == trial["params"]


def test_a_front_has_a_config_for_each_unbeaten_trial(tune):
    tune("--trials", "2")
    found = tune("--trials", "6")
    complete = [t for t in found["trials"] if t["state"] == "complete"]
    unbeaten = {
        t["number"]
        for t in complete
        if not any(o["params"] <= t["params"] and o["quality"] < t["quality"] for o in complete)
    }
    assert len(found["trials"]) == 6
    assert found["best"] in unbeaten == set(found["front"])
    assert {f.name for f in Path("study/front").iterdir()} == {f"trial-{n}.yaml" for n in unbeaten}


def test_the_best_config_repeats_its_trial_on_a_task_of_ones_own(tune, own, capfd):
    (trial,) = tune("--trials", "1", "--max-params", "1K", ranges=RATES)["trials"]
    assert execute(["run", *own, "--config", "study/best.yaml", "--json"]) == 0
    assert json.loads(capfd.readouterr().out)["retrained"]["metrics"]["loss"] == trial["quality"]


def test_a_trial_over_the_limit_is_not_retrained(tune):
    flags = ["--trials", "2", "--budget", "100%", "--max-params", "40"]
    found = tune(*flags, ranges="space.width: [2, 12]")
    small, large = sorted(found["trials"], key=lambda trial: trial["params"])
    assert (found["best"], large["state"]) == (small["number"], "pruned")
    assert list(Path(f"study/trials/{small['number']}").glob("*/retrained"))
    assert not list(Path(f"study/trials/{large['number']}").glob("*/retrained"))


@pytest.mark.parametrize("limit", [[], ["--max-params", "1K"]])
def test_weak_trials_are_pruned(tune, limit):
    found = tune("--trials", "8", *limit, ranges="retrain.lr: {low: 1e-4, high: 0.1, log: true}")
    pruned = [trial for trial in found["trials"] if trial["state"] == "pruned"]
    assert pruned
    for trial in pruned:
        assert "rivals halfway" in trial["reason"]
        assert not list(Path(f"study/trials/{trial['number']}").glob("*/retrained.safetensors"))


@pytest.mark.parametrize(
    ("ranges", "reason"),
    [
        ("search.lr: [1e30, 1e-2]", "Lower search.lr"),
        ("derive.budget: [2, 100%]", "smallest possible budget"),
        ("space.width: [13, 4]", "unlucky"),
    ],
)
def test_a_failed_trial_does_not_end_the_study(tune, ranges, reason):
    trials = {trial["state"]: trial for trial in tune("--trials", "2", ranges=ranges)["trials"]}
    assert trials.keys() == {"complete", "failed"}
    assert reason in trials["failed"]["reason"]


def test_a_study_with_no_complete_trial_says_why(tune):
    error = tune("--trials", "1", ranges="space.width: [13]", status=2)
    assert "No trial in study is complete" in error
    assert not Path("study/best.yaml").exists()


def test_a_finished_study_repeats_its_result_and_refuses_changes(tune):
    def written():
        files = [*Path("study/trials").rglob("[!.]*.*"), Path("study/best.yaml")]
        return {file: file.stat().st_mtime_ns for file in files}

    first, before = tune("--trials", "2", ranges=RATES), written()
    assert tune("--trials", "2", ranges=RATES) == tune() == first
    assert "seed is 1, but was 0" in tune("--seed", "1", status=2)
    assert "the range of space.width is [3, 5]" in tune(ranges=RATES.replace("4", "5"), status=2)
    assert "--max-params is 50000, but was not set" in tune("--max-params", "50K", status=2)
    assert "has 2 trials already" in tune("--trials", "1", status=2)
    assert "holds other files" in tune(run="study/trials/0", status=2)
    assert written() == before


def test_help_has_an_example_and_needs_no_torch():
    code = (
        "import sys; from densenas.cli.app import execute; execute(['tune', '--help']);"
        "assert not {'torch', 'optuna'} & sys.modules.keys()"
    )
    shown = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "Example: densenas tune" in shown.stdout
