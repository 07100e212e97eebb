"""A run that is worked on again and again stays truthful."""

import errno
import json
import shutil
from pathlib import Path

import filelock
import pytest

from commands import TINY, write_pictures

OWN = ("--space", f"{Path(__file__).parents[2]}/examples/new_space.py:Pyramid")


def current(run):
    return json.loads(Path(run, "current.json").read_text())["model"]


def test_a_retraining_at_another_scale_reports_its_own_size(densenas, run):
    summary = densenas("retrain", "--scale", 4, "--json").json
    size = densenas("info", "--json").json
    assert {key: summary["derived"][key] for key in size} == size
    assert summary["derived"]["metrics"] == summary["retrained"]["metrics_at_start"]


def test_inherited_weights_remember_the_images_of_the_search(densenas, run, pictures):
    other = write_pictures(Path("other"), seed=5)
    retrained = densenas("retrain", "--genotype", "dense", "--data", other, "--val", pictures)
    assert "the search saw" in retrained.err
    assert len(densenas("evaluate", "--data", pictures, "--json").json["seen"]) == 4


def test_repeating_ones_own_space_means_the_newest_run(densenas, run, pictures):
    derived = densenas("search", *OWN, *TINY, "--data", pictures, "--budget", "50%", "--json").json
    assert densenas("info", *OWN, "--json").json["params"] == derived["derived"]["params"]
    dense = densenas("retrain", *OWN, "--genotype", "dense", "--json").json
    assert (dense["run"], dense["retrained"]["model"]) == (
        derived["run"],
        "dense/retrained.safetensors",
    )
    both = ("--model", dense["run"], "--model", run, "--data", pictures, "--json")
    assert len(densenas("evaluate", *OWN, *both).json["results"]) == 2
    assert densenas("evaluate", *OWN, *both[2:]).refused("Drop --space")


def test_compare_never_drops_the_newest_runs_settings(densenas, run):
    assert densenas("compare", "--steps", 2).refused("other settings")


def test_derive_moves_an_edit_aside_and_restores_the_rules_genotype(densenas, run):
    path = run / "budget-50pct" / "genotype.json"
    original = path.read_text()
    path.write_text(original.replace('"full"', '"pointwise"'))
    assert "Your edit" in densenas("derive").err
    assert path.read_text() == original
    assert '"full"' not in next(path.parent.glob("edited-*.json")).read_text()


def test_the_run_stands_for_what_was_made_last(densenas, pictures):
    options = (
        "--space",
        "asdcb",
        *TINY,
        "--set",
        "search.steps=4",
        "--data",
        pictures,
        "--run",
        "r",
    )
    options += ("--set", "derive.budget=50%")
    densenas("retrain", "--genotype", "dense", *options)
    assert densenas("search", *options).status == 0
    assert current("r") == "budget-50pct/inherited.safetensors"
    densenas("run", *options)
    densenas("retrain", "--genotype", "dense", "--run", "r")
    assert densenas("run", *options).status == 0
    assert current("r") == "dense/retrained.safetensors"


def test_deleted_models_are_made_again(densenas, run):
    names = ["search/supernet", "budget-50pct/inherited", "budget-50pct/retrained"]
    models = {path: path.read_bytes() for path in (run / f"{name}.safetensors" for name in names)}
    for path in models:
        path.unlink()
    assert densenas("run", "--run", run).status == 0
    assert {path: path.read_bytes() for path in models} == models


def test_moved_data_is_remembered_and_a_device_is_not(densenas, run, pictures):
    moved = shutil.copytree(pictures, Path("moved").absolute())
    assert densenas("derive", "--budget", "60%", "--data", moved, "--device", "cpu").status == 0
    settings = json.loads((run / "run.json").read_text())["settings"]
    assert (settings["data.train"], settings["device"]) == ([str(moved)], "auto")
    assert settings["derive.budget"] == "50%"


def test_options_that_would_do_nothing_are_refused(densenas, run):
    assert densenas("run", "--config", run / "config.yaml", "--preset", "paper").refused("whole")
    assert densenas("info", "--space", "asdcb", "--set", "search.lr=1").refused("no bearing")
    patches = ("--set", "data.patch=8", "--set", "data.retrain_patch=12")
    assert densenas("retrain", *patches).refused("data.retrain_patch")
    assert densenas("run", "--set", "blocks=4").refused("'space.blocks'")
    assert densenas("plot", "--out", run / "run.json" / "a.svg").refused("another path")


def test_plot_replaces_a_picture_only_when_told_to(densenas, run):
    model = shutil.copy(run / current(run), "model.safetensors")
    assert densenas("plot", "--model", model).status == 0
    assert densenas("plot", "--model", model).refused("--overwrite")
    assert densenas("plot", "--model", model, "--overwrite").status == 0


def test_derive_never_points_back_at_untrained_weights(densenas, run):
    trained = "budget-50pct/retrained.safetensors"
    assert trained in densenas("derive").out and current(run) == trained
    densenas("derive", "--threshold", 0.45)
    assert current(run) == "threshold-0.45/inherited.safetensors"
    densenas("derive", "--budget", "50%")
    assert current(run) == trained
    densenas("retrain", "--genotype", "dense")
    densenas("derive")
    assert current(run) == "dense/retrained.safetensors"


def test_every_hand_edit_is_what_retrains(densenas, run):
    def edit(path, state):
        content = json.loads(path.read_text())
        content["junctions"]["blocks.0.layer2"] = dict(zip(["input", "layer1"], state, strict=True))
        path.write_text(json.dumps(content))
        return content["junctions"]

    def retrained():
        return densenas("retrain", "--steps", 0, "--json").json["derived"]["junctions"]

    first = run / "budget-50pct/genotype.json"
    for state in [("pointwise", "cut"), ("full", "cut")]:
        assert edit(first, state) == retrained()
    own = (run / current(run)).with_name("genotype.json")
    assert edit(own, ("full", "full")) == retrained() == retrained()
    assert edit(first, ("cut", "full")) == retrained()
    edit(first, ("full", "cut")), edit(own, ("pointwise", "full"))
    assert densenas("retrain").refused("--genotype")


@pytest.mark.parametrize("copy", ["a-backup", "z-backup"])
def test_a_copy_is_not_the_newest_run(densenas, run, copy):
    shutil.copytree(run, run.with_name(copy))
    assert "newest run, runs/first" in densenas("info").err


def test_runs_that_cannot_be_locked_can_be_read(densenas, run, monkeypatch):
    def read_only(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(filelock.BaseFileLock, "acquire", read_only)
    assert densenas("info").status == 0
