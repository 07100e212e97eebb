import json
import shutil
from pathlib import Path

import onnxruntime
import pytest
import torch

import densenas as library

from commands import TINY

EXAMPLES = Path(__file__).parents[2] / "examples"
DIGITS = ("--space", f"{EXAMPLES}/digits.py:DenseNet")
TASK = ("--task", f"{EXAMPLES}/digits.py:task")
TABULAR = ("--space", "toys:Tabular", "--task", "toys:tabular_task")


def test_a_task_without_images_goes_through_every_command(densenas):
    space = TABULAR[:2]
    assert "accuracy" in densenas("search", *TABULAR, *TINY, "--order", 2, "--budget", "70%").out
    assert densenas("derive").refused("--space toys:Tabular")
    assert densenas("derive", *space).refused("--task toys:tabular_task")
    assert densenas("derive", *TABULAR, "--front", "--json").json["metric"] == "accuracy"
    assert densenas("retrain", *TABULAR, "--data", ".").refused("--data", "its own data")
    derived = densenas("retrain", *TABULAR, "--json").json["derived"]
    assert (
        densenas("info", *space, "--model", "runs/" + next(Path("runs").iterdir()).name).status == 0
    )
    assert densenas("plot", *space, "--out", "graph.dot").status == 0
    assert densenas("evaluate", *space, "--data", ".").refused("not a super-resolution model")
    assert densenas("export", *space, "--out", "model.onnx", "--free-batch").status == 0
    network, x = library.load(next(Path("runs").iterdir()), space[1]), torch.randn(5, 8)
    assert sum(p.numel() for p in network.parameters()) == derived["params"]
    (output,) = onnxruntime.InferenceSession("model.onnx").run(None, {"input": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(output), network(x))
    assert densenas("compare", *TABULAR, "--seeds", 1, "--json").json["metric"] == "accuracy"


def test_controls_that_do_not_apply_are_skipped_by_name(densenas):
    Path("fixed.py").write_text("from toys import Tabular\nnetwork = Tabular()\nprint('noise')")
    options = ("--space", "fixed.py:network", *TABULAR[2:], *TINY, "--budget", "70%")
    comparison = densenas("compare", *options, "--seeds", 1, "--json").json
    assert list(comparison["skipped"]) == ["narrow", "thumb"]
    assert "did not win" in comparison["verdict"]


def test_an_ordinary_model_is_relaxed(densenas):
    summary = densenas("run", *DIGITS, *TASK, *TINY, "--set", "space.layers=2", "--budget", "60%")
    assert "accuracy" in summary.out
    (model,) = Path("runs").glob("*/*/retrained.safetensors")
    assert str(EXAMPLES).encode() not in model.read_bytes()
    assert library.load(model, DIGITS[1])(torch.rand(3, 1, 8, 8)).shape == (3, 10)


@pytest.mark.parametrize("wrap", [dict, lambda state: {"params_ema": state}])
def test_a_trained_model_goes_from_its_weights_to_a_budget(densenas, pictures, wrap):
    from densenas.runs.user_code import load

    space = f"{EXAMPLES}/upscalers.py:RRDBNet"
    teacher = load(space)(blocks=1, channels=8, growth=4)
    torch.save(wrap(teacher.state_dict()), "teacher.pth")
    Path("c.yaml").write_text("space: {blocks: 1, channels: 8, growth: 4}")
    options = (
        "--space",
        space,
        "--weights",
        "teacher.pth",
        "--task",
        "distill",
        "--data",
        pictures,
    )
    assert densenas("derive", *options, "--budget", "70%").refused("do not fit")
    options += ("--config", "c.yaml", "--budget", "70%")
    assert densenas("derive", *options).refused("under bicubic", "range=[0, 1]")
    assert not Path("runs").exists()
    derived = densenas("derive", *options, "--set", "range=[0, 1]", "--json").json
    assert derived["search"] is None and not list(Path("runs").glob("*/search"))
    x, (run,) = torch.rand(1, 3, 8, 8), Path("runs").iterdir()
    assert (library.load(run, space)(x) - teacher(x)).norm() < 0.05 * teacher(x).norm()
    retrained = densenas("retrain", "--space", space, "--steps", 2)
    assert (retrained.status, "Traceback" in retrained.err) == (0, False)
    assert json.loads((run / "run.json").read_text())["settings"]["retrain.lr"] == "auto"


def test_a_space_of_ones_own_may_move(densenas, pictures):
    space = f"{EXAMPLES}/new_space.py:Pyramid"
    options = ("--set", "space.layers=2", "--data", pictures, "--run", "r")
    assert densenas("run", "--space", space, *TINY, *options).status == 0
    shutil.copy(EXAMPLES / "new_space.py", ".")
    assert densenas("info", "--model", "r", "--space", "new_space.py:Pyramid").status == 0
    assert densenas("run", "--space", "new_space.py:Pyramids").refused("Did you mean 'Pyramid'")


def test_a_space_arrives_by_entry_point(densenas, monkeypatch, tmp_path):
    shutil.copy(EXAMPLES / "new_space.py", "pyramids.py")
    package = Path("pyramids-1.dist-info")
    package.mkdir()
    (package / "METADATA").write_text("Name: pyramids\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[densenas.spaces]\npyramid = pyramids:Pyramid\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert densenas("spaces", "--json").json["pyramid"]["options"] == {"layers": 5, "channels": 24}
    assert densenas("info", "--space", "pyramid", "--json").json["connections"] == 15


def test_from_scratch_forgets_weights_that_the_code_brings(densenas):
    code = "import toys\nnetwork = toys.Tabular()\nnetwork.first.weight.data.fill_(7)"
    Path("loaded.py").write_text(code)
    options = ("--space", "loaded.py:network", *TABULAR[2:], "--steps", 0, "--run", "r")
    assert densenas("retrain", *options, "--genotype", "dense", "--from-scratch").status == 0
    assert library.load("r", "loaded.py:network").first.weight.abs().max() < 1
