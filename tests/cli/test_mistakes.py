import json
import pickle
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from commands import TINY, snapshot

MODEL = "budget-50pct/retrained.safetensors"


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("run --data nowhere", ["nowhere"]),
        ("run --data empty", ["empty"]),
        ("run --preset smoke --test nowhere", ["nowhere"]),
        ("run --space asdbc", ["Did you mean 'asdcb'"]),
        ("run --preset quik", ["--preset", "Did you mean 'quick'"]),
        ("run --set space.block=4", ["--set", "Did you mean 'blocks'"]),
        ("run --set serch.lr=1", ["Did you mean 'search'"]),
        ("run --set search.lr=fast", ["search.lr", "'fast'"]),
        ("run --set search.steps=yes", ["search.steps"]),
        ("run --set search=5", ["search", "group"]),
        ("run --set blocks", ["key=value"]),
        ("run --set space.channels=100000", ["space.channels", "512"]),
        ("run --set space.channels=512 --set space.blocks=32", ["200,000,000 parameters"]),
        ("run --scale 5", ["--scale", "2, 3 or 4"]),
        ("run --steps -1", ["--steps"]),
        ("run --steps many", ["--steps", "valid int"]),
        ("run --order 3", ["--order"]),
        ("run --budget 20", ["smallest possible budget is"]),
        ("run --budget 33% --threshold 0.1", ["not both"]),
        ("run --device tpu", ["no device 'tpu'"]),
        ("run --task distill", ["--weights"]),
        ("run --config none.yaml", ["none.yaml"]),
        ("run --max-time soon", ["--max-time"]),
        ("run --run .", ["holds other files"]),
        ("run --bugdet 33%", ["--budget"]),
        ("derive", ["densenas search"]),
        ("derive --run empty", ["not a run folder"]),
        ("retrain", ["densenas search"]),
        ("retrain --space crdn --genotype none.json", ["none.json"]),
        ("upscale a.png --out b.png --model none", ["no model file"]),
    ],
)
def test_a_mistake_is_refused_before_any_work(densenas, command, words):
    Path("empty").mkdir()
    assert densenas(*command.split()).refused(*words)
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("evaluate --data . --scale 4", ["×2, not ×4"]),
        ("derive --set search.lr=0.1", ["search.lr is 0.1, but was 0.005"]),
        ("derive --front --budget 50%", ["--front"]),
        ("retrain --set space.blocks=3", ["space.blocks is 3, but was 1"]),
        ("run --run runs/first --seed 1", ["seed is 1, but was 0"]),
        ("search --run runs/first --threshold 0.2", ["densenas derive"]),
        ("compare --run runs/first --steps 5", ["steps is 5, but was 4"]),
        ("info --model runs/first --preset paper", ["--preset"]),
        ("plot --out graph.gif", [".svg"]),
        ("plot --block 9", ["block"]),
        ("export --out model.pt", [".onnx"]),
    ],
)
def test_a_command_that_does_not_fit_the_run_changes_nothing(densenas, run, command, words):
    before = snapshot(run)
    assert densenas(*command.split()).refused(*words)
    assert snapshot(run) == before


def test_derive_needs_the_search_to_have_finished(densenas, pictures):
    assert densenas("search", *TINY, "--data", pictures, "--max-time", "0").status == 75
    assert densenas("derive").refused("no finished search")
    assert densenas("plot").refused("no model yet")


def rewritten(run, change):
    with safe_open(run / MODEL, "pt") as file:
        metadata = json.loads(file.metadata()["densenas"])
    change(metadata)
    save_file(load_file(run / MODEL), "changed.safetensors", {"densenas": json.dumps(metadata)})
    return "changed.safetensors"


def test_a_file_that_is_no_model_says_what_it_is(densenas, run):
    whole = (run / MODEL).read_bytes()
    for name, size in [("header", 100), ("weights", len(whole) - 9), ("empty", 0)]:
        Path(name).write_bytes(whole[:size])
        assert densenas("info", "--model", name).refused("truncated")
    torch.save({"weight": torch.ones(1)}, "pickled.pth")
    save_file({"weight": torch.ones(1)}, "other.safetensors")
    for name in ("pickled.pth", "other.safetensors"):
        assert densenas("info", "--model", name).refused("another program made it")
    checkpoint = run / "search" / "checkpoint.safetensors"
    assert densenas("info", "--model", checkpoint).refused("a densenas checkpoint, not a model")
    newer = rewritten(run, lambda metadata: metadata.update(format=99))
    assert densenas("info", "--model", newer).refused("format 99", "Upgrade")


def test_absurd_sizes_in_a_model_file_are_refused(densenas, run):
    def enlarge(metadata):
        metadata["blueprint"]["options"].update(channels=512, blocks=32, layers=32)

    assert densenas("info", "--model", rewritten(run, enlarge)).refused("200,000,000 parameters")


def test_no_file_makes_densenas_run_code(densenas, run):
    Path("mine.py").write_text("open('ran', 'w')")
    Path("config.yaml").write_text("space: mine.py:Net")
    named = rewritten(run, lambda metadata: metadata["blueprint"].update(space="mine.py:Net"))
    assert densenas("info", "--model", named).refused("--space mine.py:Net")
    assert densenas("run", "--config", "config.yaml").refused("--space mine.py:Net")

    class Runs:
        def __reduce__(self):
            return open, ("ran", "w")

    Path("weights.pth").write_bytes(pickle.dumps(Runs(), protocol=2))
    assert densenas("run", "--weights", "weights.pth").refused("holds more than tensors")
    assert not Path("ran").exists()
