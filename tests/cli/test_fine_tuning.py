"""`retrain --model`."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import densenas as library
from densenas import models

from commands import TINY, snapshot, write_pictures
from toys import parameter_count

TABULAR = ("--space", "toys:Tabular", "--task", "toys:tabular_task")


@pytest.fixture(autouse=True)
def _no_pictures(monkeypatch):
    """Drawing takes longer than these trainings, and is tested elsewhere."""
    monkeypatch.setattr("densenas.runs.stages.derivation.plot", lambda *_: None)


@pytest.fixture
def model(run, tmp_path):
    return shutil.copy(run / "budget-50pct" / "retrained.safetensors", tmp_path / "m.safetensors")


def made(summary):
    return Path(summary["run"], summary["retrained"]["model"])


def recipe(summary):
    settings = made(summary).with_suffix("") / "settings.json"
    identity = json.loads(settings.read_text())["identity"]
    return identity["retrain.optimizer"], identity["retrain.lr"]


def test_it_starts_a_new_run_where_the_model_left_off(densenas, run, pictures):
    before = snapshot(run)
    ended = json.loads((run / "budget-50pct/retrained/result.json").read_text())["metrics"]
    # The default preset has another space.blocks than the model.
    summary = densenas("retrain", "--model", run, "--data", pictures, "--steps", 2, "--json").json
    assert summary["retrained"]["metrics_at_start"] == pytest.approx(ended)
    assert recipe(summary) == ("muon", "auto")
    assert Path(summary["run"]).parent == Path("runs") and snapshot(run) == before


def test_at_another_scale_only_the_tail_is_new(densenas, model, pictures):
    options = ("--data", pictures, "--steps", 0, "--run", "r", "--json")
    summary = densenas("retrain", "--model", model, "--scale", 3, *options).json
    old, new = load_file(model), load_file(made(summary))
    changed = [name for name in old if not old[name].equal(new[name])]
    assert sorted(changed) == ["tail.detail.0.bias", "tail.detail.0.weight"]
    assert library.load("r")(torch.rand(1, 3, 4, 5)).shape == (1, 3, 12, 15)
    assert recipe(summary) == ("muon", 2e-3)
    assert recipe(densenas("retrain", "--scale", 2, *options).json) == ("muon", "auto")


def test_settings_beat_the_defaults_and_a_preset_keeps_the_weights(densenas, model, pictures):
    Path("c.yaml").write_text("retrain: {lr: 0.003}\ndata: {retrain_patch: 16, patch: 16}")
    options = ("--model", model, "--data", pictures, "--steps", 0, "--json")
    summary = densenas("retrain", *options, "--preset", "paper", "--config", "c.yaml").json
    assert recipe(summary) == ("adam", 0.003)
    torch.testing.assert_close(load_file(made(summary)), load_file(model), rtol=0, atol=0)


def test_the_run_outlives_its_source(densenas, model, pictures):
    command = ("retrain", "--model", model, "--data", pictures, *TINY, "--json", "--run")
    unbroken = made(densenas(*command, "unbroken").json).read_bytes()
    assert densenas(*command, "r", "--max-time", 0).status == 75
    shutil.copy("unbroken/start/retrained.safetensors", model)
    assert densenas(*command, "r").refused("did not start from this model", "drop --model")
    longer = densenas("retrain", "--run", "unbroken", "--steps", 6, "--json").json
    assert longer["retrained"]["steps"] == 6
    model.unlink()
    assert made(densenas(*command, "r").json).read_bytes() == unbroken
    assert densenas("info", "--run", "r", "--json").json["params"] == longer["derived"]["params"]


def test_training_images_are_remembered_unless_the_weights_are_dropped(densenas, model, pictures):
    other = write_pictures(Path("other"), seed=5)

    def seen(*flags):
        densenas("retrain", "--model", model, "--data", other, "--steps", 0, *flags)
        scores = densenas("evaluate", "--data", pictures, "--data", other, "--json").json
        return [len(row["seen"]) for row in scores["results"]]

    assert seen() == [4, 4]
    assert seen("--from-scratch") == [0, 4]


def test_it_says_when_the_start_was_best(densenas, model, pictures):
    command = ("retrain", "--model", model, "--data", pictures, "--steps", 2)
    assert "never beat" in densenas(*command, "--set", "retrain.lr=0.5", "--run", "r").err
    torch.testing.assert_close(load_file("r/start/retrained.safetensors"), load_file(model))
    assert "never beat" not in densenas(*command).err
    densenas(*command, "--set", "retrain.lr=0.5", "--set", "retrain.keep=last", "--run", "last")
    last, start = load_file("last/start/retrained.safetensors"), load_file(model)
    assert not any(last[name].equal(start[name]) for name in start)


def test_run_takes_a_model_to_any_size_with_no_search(densenas, model, pictures):
    command = ("run", "--model", model, "--data", pictures, "--steps", 4, "--samples", 16)
    command += ("--run", "r", "--json", "--budget")
    stopped = densenas(*command, "70%", "--max-time", 0)
    done = densenas(*command, "70%")
    assert stopped.status == 75 and "trials chose" in stopped.err and "trials" not in done.err
    assert (done.json["search"], done.json["retrained"]["steps"]) == (None, 4)
    assert Path(done.json["report"]).exists()
    Path(model).unlink()
    smaller = densenas(*command, "50%").json
    for summary, share in ((done.json, 0.7), (smaller, 0.5)):
        kept = parameter_count(library.load(made(summary))) / summary["derived"]["dense_params"]
        assert share - 0.15 < kept <= share


def test_run_takes_a_finished_search_to_another_size(densenas, run):
    before = snapshot(run / "search")
    summary = densenas("run", "--run", run, "--budget", "70%", "--json").json
    assert made(summary) == run / "budget-70pct/retrained.safetensors"
    assert snapshot(run / "search") == before
    first = densenas("run", "--run", run, "--budget", "50%", "--json").json
    assert json.loads((run / "current.json").read_text())["model"] == first["retrained"]["model"]


def test_a_run_goes_on_when_its_shipped_model_has_been_replaced(densenas, pictures, monkeypatch):
    command = ("retrain", "--model", "x2-tiny", "--data", pictures, "--steps", 0, "--run", "r")
    first = densenas(*command, "--json").json
    shutil.copy(models.file_of("x2"), "x2-tiny.safetensors")
    monkeypatch.setattr(models, "FOLDER", Path.cwd())
    assert densenas(*command, "--json").json == first


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("retrain --model m.safetensors --genotype dense", ["Drop --genotype"]),
        ("retrain --model m.safetensors --weights m.safetensors", ["Drop --weights"]),
        ("retrain --model m.safetensors --space crdn", ["asdcb, not crdn"]),
        ("retrain --model m.safetensors --space toys:Tabular", ["asdcb, not toys:Tabular"]),
        ("retrain --model m.safetensors --set space.blocks=2", ["space.blocks = 1, not 2"]),
        ("retrain --model m.safetensors --set search.lr=1", ["no bearing"]),
        ("retrain --model m.safetensors --scale 5", ["2, 3 or 4"]),
        ("retrain --model m.safetensors --run runs/first", ["another --run"]),
        ("run --model m.safetensors", ["--budget", "densenas retrain"]),
        ("run --model m.safetensors --budget 50% --weights m.safetensors", ["Drop --weights"]),
        ("run --model m.safetensors --budget 50% --scale 3", ["made for", "densenas retrain"]),
        ("retrain --model m.safetensors --set retrain.lr=Auto", ["retrain.lr: ", "or auto"]),
        ("search --set model=m.safetensors", ["densenas retrain"]),
        ("tune --set model=m.safetensors", ["densenas retrain"]),
    ],
)
def test_a_contradiction_is_refused_before_any_work(densenas, model, command, words):
    before = snapshot(Path("runs"))
    assert densenas(*command.split()).refused(*words)
    assert snapshot(Path("runs")) == before


def test_its_run_has_no_search_and_one_genotype(densenas, model, pictures):
    densenas("retrain", "--model", model, "--data", pictures, "--steps", 0, "--run", "r")
    for command in ("derive", "derive --front", "compare", "run"):
        assert densenas(*command.split(), "--run", "r").refused("no search")
    assert densenas("retrain", "--run", "r", "--genotype", "dense").refused("--genotype")
    genotype = Path("r/start/genotype.json")
    genotype.write_text(genotype.read_text().replace('"full"', '"pointwise"'))
    assert densenas("retrain", "--run", "r").refused("was edited")


def test_ones_own_code_is_named_again(densenas):
    options = ("--genotype", "dense", "--set", "space.width=4", "--steps", 4, "--run", "first")
    first = densenas("retrain", *TABULAR, *options, "--json").json
    command = ("retrain", "--model", "first", "--steps", 2)
    assert densenas(*command).refused("--space toys:Tabular")
    assert densenas(*command, *TABULAR[:2]).refused("--task")
    tuned = densenas(*command, *TABULAR, "--json").json
    assert tuned["retrained"]["metrics_at_start"] == pytest.approx(first["retrained"]["metrics"])


def test_an_upscaler_stays_one_under_ones_own_task(densenas, model, pictures):
    densenas("retrain", "--model", model, "--task", "toys:upscaling_task", "--steps", 2)
    assert densenas("evaluate", "--data", pictures, "--json").json["model"] != "runs/first"


def test_it_says_when_it_leaves_the_models_own_images(densenas, run, pictures):
    note, command = "embedded data", ("retrain", "--model", run, *TINY)
    assert note in densenas(*command).err
    assert note not in densenas(*command, "--data", pictures).err
