import csv
import json
import subprocess
import sys
import time
import timeit
from functools import partial
from pathlib import Path

import onnxruntime
import pytest
import torch
from PIL import Image

import densenas as library
from densenas.cli.app import app

from commands import TINY, snapshot, write_pictures
from toys import parameter_count

SPACES = ["asdcb", "rsdb", "cascade", "crdn"]


@pytest.mark.parametrize("space", SPACES)
def test_search_derive_retrain_and_plot_as_typed(densenas, pictures, space):
    searched = densenas("search", "--space", space, "--threshold", 0.1, *TINY, "--data", pictures)
    assert "Kept by threshold 0.1" in searched.out
    derived = densenas("derive")
    (run,) = Path("runs").iterdir()
    assert f"Using the newest run, {run}" in derived.err
    assert "MACs" in derived.out
    assert densenas("retrain", "--json").json["retrained"]["steps"] == 4
    assert "<svg" in Path(densenas("plot", "--json").json["picture"]).read_text()
    assert densenas("info", "--json").json["params"] == parameter_count(library.load(run))


def test_a_run_on_the_embedded_photographs_beats_bicubic(densenas):
    summary = densenas("run", "--preset", "smoke", "--json").json
    assert summary["retrained"]["metrics"]["psnr"] > summary["bicubic"]["psnr"]


def test_quick_derives_to_a_third_and_shows_the_papers_rule_beside_it(densenas, pictures):
    summary = densenas("search", "--steps", 0, "--samples", 16, "--data", pictures, "--json")
    derived, paper = summary.json["derived"], summary.json["paper_rule"]
    assert 0.31 < derived["params"] / derived["dense_params"] <= 0.33
    assert (paper["rule"], paper["connections"]) == ("threshold 0.1", 42)


def test_another_rule_needs_no_search_and_overwrites_nothing(densenas, run):
    before = snapshot(run)
    loose = densenas("derive", "--threshold", 0.45, "--json").json["derived"]
    assert loose["connections"] < 10
    assert densenas("info", "--json").json["connections"] == loose["connections"]
    assert densenas("derive", "--json").json["derived"]["name"] == "budget-50pct"
    longer = densenas("retrain", "--steps", 6, "--json").json["retrained"]
    scratch = densenas("retrain", "--from-scratch", "--json").json["retrained"]
    assert longer["model"] == "budget-50pct/retrained-2.safetensors"
    assert scratch["model"] == "budget-50pct/scratch.safetensors"
    changed = {path.name for path, content in before.items() if path.read_bytes() != content}
    assert changed == {"current.json"}


def test_retraining_starts_from_the_inherited_weights_unless_from_scratch(densenas, run):
    inherited = densenas("retrain", "--steps", 0, "--json").json
    assert inherited["retrained"]["metrics"] == pytest.approx(inherited["derived"]["metrics"])
    densenas("retrain", "--steps", 0, "--from-scratch")
    x = torch.rand(1, 3, 5, 5)
    bilinear = torch.nn.functional.interpolate(x, scale_factor=2, mode="bilinear")
    torch.testing.assert_close(library.load(run)(x), bilinear)


def test_a_genotype_found_at_one_scale_retrains_at_another(densenas, run):
    assert densenas("retrain", "--scale", 4).status == 0
    assert library.load(run)(torch.rand(1, 3, 5, 6)).shape == (1, 3, 20, 24)


def test_a_genotype_edited_in_place_is_what_retrains(densenas, run):
    path = run / "budget-50pct" / "genotype.json"
    edited = json.loads(path.read_text())
    edited["junctions"]["blocks.0.layer2"] = {"layer1": "cut", "input": "pointwise"}
    path.write_text(json.dumps(edited), encoding="utf-8-sig")
    assert densenas("retrain", "--json").json["derived"]["junctions"] == edited["junctions"]
    assert not hasattr(library.load(run).get_submodule("blocks.0.layer2"), "full")


def test_a_dense_network_trains_with_no_search(densenas, pictures):
    options = ("--set", "space.cascade=false", "--set", "loss.beta=0.002", "--data", pictures)
    summary = densenas("retrain", "--space", "crdn", "--genotype", "dense", *TINY, *options).out
    (run,) = Path("runs").iterdir()
    assert "0 cut" in summary
    assert (run / "dense" / "scratch.safetensors").exists()
    assert not (run / "search").exists()


@pytest.mark.parametrize("space", SPACES)
def test_the_paper_preset_steps(densenas, pictures, space):
    small = ["data.batch=1", "data.patch=8", "data.retrain_patch=8", "search.warmup=0"]
    small += ["search.validations=1", "retrain.validations=1", "space.blocks=1"]
    options = [part for setting in small for part in ("--set", setting)]
    command = ("run", "--preset", "paper", "--space", space, "--steps", 1, "--data", pictures)
    summary = densenas(*command, *options, "--json").json
    assert summary["retrained"]["model"] == "threshold-0.1-unrepaired/scratch.safetensors"


def test_info_counts_a_space(densenas):
    size = densenas("info", "--space", "asdcb", "--preset", "paper", "--json").json
    assert (size["params"], size["connections"]) == (518_163, 210)
    assert size["dense_multi_adds"] == size["multi_adds"] > 518_163 * 360 * 640


def test_evaluate_gives_json_csv_and_latex(densenas, run, tmp_path):
    folder = write_pictures(Path("=a_b & [red]c"), count=2, seed=1)
    scores = densenas("evaluate", "--data", folder, "--json").json
    assert scores["images"] == 2
    assert 0 < scores["linf"] < scores["ssim"] < 1 < scores["psnr"]
    both = ("evaluate", "--data", folder, "--model", "bicubic", "--model", run)
    rows = list(csv.DictReader(densenas(*both, "--format", "csv").out.splitlines()))
    assert (rows[1]["data"], rows[1]["psnr"]) == ("'=a_b & [red]c", f"{scores['psnr']:.3f}")
    assert r"=a\_b \& {[}red]c & 2 & 2" in densenas(*both, "--format", "latex").out
    assert "=a_b & [red]c" in densenas(*both).out


def test_a_score_on_training_images_says_so(densenas, run, pictures):
    assert "the model was trained on" in densenas("evaluate", "--data", pictures).err


def test_upscale_does_the_rest_and_names_the_damaged_file(densenas, run):
    folder = write_pictures(Path("in"), count=2)
    (folder / "[red]bad.png").write_bytes((folder / "0.png").read_bytes()[:200])
    result = densenas("upscale", folder, "--out", "out")
    assert (result.status, "[red]bad.png" in result.err) == (1, True)
    assert [Image.open(path).size for path in Path("out").glob("*.png")] == [(144, 144)] * 2


def test_export_writes_what_the_model_computes(densenas, run):
    assert densenas("export", "--out", "model.onnx").status == 0
    x = torch.rand(1, 3, 17, 29)
    (output,) = onnxruntime.InferenceSession("model.onnx").run(None, {"input": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(output), library.load(run)(x), atol=1e-4, rtol=0)
    assert densenas("export", "--out", "model.onnx").refused("exists already")


def test_the_front_runs_from_the_smallest_to_dense(densenas, run):
    front = densenas("derive", "--front", "--json").json
    sizes = [point["params"] for point in front["points"]]
    assert (len(sizes), sizes[-1], sorted(sizes)) == (10, 7292, sizes)
    middle = front["points"][4]
    alone = densenas("derive", "--budget", middle["budget"], "--json").json["derived"]
    assert alone["params"] == pytest.approx(middle["params"], rel=0.03)
    assert alone["metrics"]["psnr"] == pytest.approx(middle["metrics"]["psnr"], abs=0.05)
    assert Image.open(run / "front" / "front.png").width > 300


def test_a_latency_budget_prints_the_measured_speed_up(densenas, run, monkeypatch):
    """On a clock by which a convolution takes as long as its MACs, and all else no time."""
    now, convolve = [0.0], torch.nn.functional.conv2d

    def timed(x, weight, *args, **kwargs):
        output = convolve(x, weight, *args, **kwargs)
        now[0] += 1e-7 * output.numel() * weight[0].numel()
        return output

    monkeypatch.setattr(torch.nn.functional, "conv2d", timed)
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(timeit, "repeat", partial(timeit.repeat, timer=time.perf_counter))
    monkeypatch.setenv("DENSENAS_CACHE", "cache")
    rule = ("--budget", "60%", "--cost", "latency", "--input-size", "16x16")
    derived = densenas("derive", *rule, "--json").json["derived"]
    speed_up = derived["dense_multi_adds"] / derived["multi_adds"]
    assert 1 / 0.6 <= speed_up < 2
    assert f"{speed_up:.2f} times as fast" in densenas("derive", *rule).out


def test_compare_trains_controls_of_equal_cost_and_resumes(densenas, run):
    test = write_pictures(Path("test"), count=1, seed=2)
    command = ("compare", "--seeds", 2, "--test", test, "--inherited", "--json")
    assert densenas(*command, "--max-time", "0s").status == 75
    comparison = densenas(*command).json
    rows = {row["name"]: row for row in comparison["contenders"]}
    assert rows["searched"]["params"] == rows["shuffled"]["params"] == rows["alpha"]["params"]
    for name in ("searched", "narrow", "thumb"):
        assert 0.35 < rows[name]["params"] / rows["dense"]["params"] <= 0.5
    model = run / "seeds" / "1" / "budget-50pct-narrow" / "scratch.safetensors"
    scored = densenas("evaluate", "--data", test, "--model", model, "--json").json
    assert scored["psnr"] == rows["narrow"]["scores"][1]
    assert json.loads((run / "control-dense/scratch-2/result.json").read_text())["steps"] == 8
    assert rows["thumb-longer"]["params"] == rows["thumb"]["params"]
    assert json.loads((run / "budget-50pct-thumb/scratch-2/result.json").read_text())["steps"] == 8
    before = snapshot(run)
    assert densenas(*command).json == comparison
    assert snapshot(run) == before
    assert comparison["verdict"] in densenas(*command[:-1]).out
    usual = {row["name"]: row for row in densenas(*command[:-2], "--json").json["contenders"]}
    assert rows.keys() - usual.keys() == {"repaired", "dense-longer"}
    lead = usual["inherited"]["mean"] - usual["thumb-longer"]["mean"]
    assert usual["thumb-longer"]["inherited_lead"]["mean"] == pytest.approx(lead)


@pytest.mark.parametrize("command", [c.callback.__name__ for c in app.registered_commands])
def test_help_has_an_example(densenas, command):
    assert f"Example: densenas {command}" in densenas(command, "--help").out


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "densenas", "run", "--help"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "typer" in imports
    assert not [name for name in ("torch", "numpy", "matplotlib") if f" {name}\n" in imports]
