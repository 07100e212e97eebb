"""What the page says, for each kind of run, against what other commands and files say."""

import html
import json
import re
import shutil
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from densenas.report import page, run_charts
from densenas.report.contents import Contents
from densenas.runs.session import Session
from densenas.runs.stages.verdict import Comparison, Entry, contenders
from densenas.stored import write_json
from densenas.tasks.sr.bicubic import reduce
from densenas.viz import render

from commands import TINY, snapshot, write_pictures

STORED = Path(__file__).parents[1] / "fixtures" / "format-1"
OWN_TASK = """
import pathlib, densenas, toys, torch
pathlib.Path("was-run").touch()
network = toys.Tabular
def task():
    data = [(torch.randn(8, 8), torch.randn(8, 2)) for _ in range(4)]
    metrics = {"mse": torch.nn.MSELoss(), "mae": torch.nn.L1Loss()}
    return densenas.Task(data, data, torch.nn.HuberLoss(), metrics=metrics, minimize="mae")
"""


@pytest.fixture
def no_charts(monkeypatch):
    """They take most of a page's time."""
    for name in ("curves_chart", "shares_chart", "size_chart", "leads_chart"):
        monkeypatch.setattr(run_charts, name, lambda *_: {"svg": b"<svg/>"})


def words(path, part="header"):
    found = re.search(rf"<{part}[^>]*>(.*?)</(header|section)>", Path(path).read_text(), re.DOTALL)
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", found[1])).split())


def sections(path):
    return re.findall(r'<section id="(\w+)"', Path(path).read_text())


def test_run_writes_a_page_that_says_what_it_printed(densenas, run):
    summary = densenas("run", "--run", "runs/first", "--crops", "--json").json
    first, derived = words(summary["report"]), summary["derived"]
    ours, dense = (round(summary[k]["metrics"]["psnr"], 2) for k in ("retrained", "search"))
    assert f"{1 - derived['params'] / derived['dense_params']:.0%} fewer parameters" in first
    assert f"On 1 validation image, the model's PSNR is {ours:.2f} dB" in first
    assert f"Dense {dense:.2f} Bicubic {summary['bicubic']['psnr']:.2f}" in first
    assert "dense network, which trained for fewer steps" in first
    assert (
        " ".join(sections(run / "report.html"))
        == "scores curves shares layers blocks size crops repeat"
    )
    for name in ("validation", "loss", "shares", "size", "crops"):
        pdf = (run / "report-figures" / f"{name}.pdf").read_bytes()
        assert b"/FontFile2" in pdf and b"/Type3" not in pdf


def test_test_images_are_scored_and_cropped(densenas, run, no_charts):
    flat = np.full((300, 300, 3), 128, np.uint8)
    flat[144:216, 72:144] = np.random.default_rng(0).integers(0, 256, (72, 72, 3))
    Path("secret/tests").mkdir(parents=True)
    Image.fromarray(flat).save("secret/tests/one.png")
    made = densenas("report", "--data", Path("secret/tests").absolute(), "--crops", "--json").json
    psnr = densenas("evaluate", "--data", "secret/tests", "--json").json["psnr"]
    assert f"On tests (1 image), the model's PSNR is {psnr:.2f} dB" in words(made["report"])
    assert "secret" not in Path(made["report"]).read_text()
    assert sorted(map(Path, made["figures"])) == sorted(Path("runs/first/report-figures").iterdir())

    def panel(name):
        return np.array(Image.open(run / f"report-figures/crop-1-{name}.png"))[::5, ::5]

    np.testing.assert_array_equal(panel("truth"), flat[144:216, 72:144])
    Image.fromarray(reduce(flat, 2)).save("small.png")
    assert densenas("upscale", "small.png", "--out", "made.png", "--run", run).status == 0
    whole = np.array(Image.open("made.png"))[144:216, 72:144]
    np.testing.assert_allclose(panel("model"), whole, atol=1)
    error = np.abs((whole.astype(float) - panel("truth")) @ [0.299, 0.587, 0.114])
    assert np.corrcoef(error.ravel(), panel("model-error").sum(2).ravel())[0, 1] > 0.95


def test_a_score_on_training_images_is_flagged(densenas, run, pictures, no_charts):
    first = words(densenas("report", "--data", pictures, "--json").json["report"])
    assert "The score on pictures (5 images) is too high: the model trained on 4." in first


def test_another_scale_has_its_own_size_and_no_dense_score(densenas, run, no_charts):
    summary = densenas("retrain", "--scale", 3, "--json").json
    made = densenas("report", "--json").json
    first = words(made["report"])
    assert "×3" in first and "do not compare" in first and "Dense 3" not in first
    assert f"Parameters {summary['derived']['params']:,}" in first
    assert f"Bicubic {summary['bicubic']['psnr']:.2f}" in first
    assert (run / "report-figures/search.svg").exists()


def test_a_later_training_finds_its_own_images(densenas, run, no_charts):
    def report():
        return densenas("report", "--crops", "--json").json["report"]

    others = write_pictures(Path("others"), seed=1)
    summary = densenas("retrain", "--data", others, "--json").json
    made = report()
    assert f"Bicubic {summary['bicubic']['psnr']:.2f}" in words(made) and "crops" in sections(made)
    moved = others.rename("moved")
    assert "crops" not in sections(report())
    assert densenas("retrain", "--data", moved, "--json").json == summary
    assert "crops" in sections(report())


def test_a_report_uses_the_runs_cache_and_makes_no_training_images(densenas, monkeypatch):
    monkeypatch.setenv("DENSENAS_CACHE", "usual")
    options = ("--data", write_pictures(Path("photos")), "--set", "data.cache=mine")
    densenas("search", *TINY, *options, "--set", "data.zooms=[0.9]", "--run", "r")
    assert not Path("usual").exists()
    data = Contents(Path("r"), {}, Session()).run.config.data
    assert (data.cache, data.zooms) == (Path("mine").absolute(), ())
    shutil.rmtree("mine")
    assert Contents(Path("r"), {}, Session()).run.config.data.cache is None


def test_a_comparison_is_not_said_to_be_of_this_model(densenas, run, no_charts):
    entries = {"searched": (30, 31), "dense": (31, 32)}
    rows = contenders(
        {name: [Entry(1, 1, score, {}) for score in own] for name, own in entries.items()},
        higher_is_better=True,
    )
    comparison = Comparison("r", "budget 50%", "psnr", ["validation"], [0, 1], rows, {}, "")
    write_json(run / "compare/budget-50pct-0.json", "comparison", asdict(comparison))
    densenas("retrain", "--scale", 3)
    assert (
        "at the search's scale and on its data, the wirings that this rule finds are on average "
        "1.00 dB worse than dense (2 seeds"
    ) in words(densenas("report", "--json").json["report"])


def test_fine_tuning_is_set_against_its_start(densenas, run, pictures, no_charts):
    summary = densenas("retrain", "--model", run, *TINY, "--data", pictures, "--json").json
    first = words(densenas("report", "--run", summary["run"], "--json").json["report"])
    assert "before fine-tuning" in first
    assert f"Before {summary['retrained']['metrics_at_start']['psnr']:.2f}" in first


def test_stored_runs_make_whole_and_partial_pages(densenas, no_charts):
    shutil.copytree(STORED, "stored")
    before = snapshot(Path("stored"))
    assert densenas("report", "--run", "stored/run", "--out", "a/b.html").status == 0
    assert "is 30.01 dB: 0.79 dB worse than bicubic, and 0.18 dB better than" in words("a/b.html")
    assert snapshot(Path("stored")) == before
    unfinished = ("report", "--run", "stored/unfinished")
    assert "at step 0 of 4" in words(densenas(*unfinished, "--json").json["report"])
    assert densenas(*unfinished, "--data", "a").refused("no model yet")
    shutil.rmtree("stored/unfinished/search")
    assert densenas(*unfinished).refused("nothing to report yet")


def test_images_that_are_gone_or_changed_are_left_out(densenas, no_charts):
    photos = write_pictures(Path("photos"))
    densenas("retrain", "--space", "asdcb", "--genotype", "dense", *TINY, "--data", photos)
    (photos / "0.png").unlink()
    for _ in range(2):
        made = densenas("report", "--json").json
        assert made["left_out"][0] in words(made["report"])
        assert sections(made["report"]) == ["scores", "curves", "blocks", "repeat"]
        shutil.rmtree(photos, ignore_errors=True)


def test_a_task_of_ones_own_leads_with_its_metric_and_runs_only_if_named(densenas, no_charts):
    Path("own.py").write_text(OWN_TASK)
    code = ("--space", "own.py:network", "--task", "own.py:task")
    summary = densenas("run", *code, *TINY, "--budget", "70%", "--run", "r", "--json").json
    ours, dense = (summary[stage]["metrics"]["mae"] for stage in ("retrained", "search"))
    first = words(summary["report"])
    assert f"mae is {ours:.4g}" in first and "lower is better" in first
    assert f"{'better' if ours < dense else 'worse'} than the dense network" in first
    assert "crops" not in sections(summary["report"])
    assert densenas("report", "--run", "r", *code, "--data", ".").refused("its own data")
    assert densenas("report", "--run", "r", "--task", "other.py:task").refused("own.py:task")
    Path("elsewhere").mkdir()  # Python has not yet loaded this copy.
    shutil.copy("own.py", "elsewhere")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir("elsewhere")
        assert "add --space own.py:network --task" in densenas("report", "--run", "../r").err
    assert not Path("elsewhere/was-run").exists()
    assert "better" not in words("r/report.html")


def test_a_fault_in_drawing_costs_a_run_nothing(densenas, run, monkeypatch, no_charts):
    monkeypatch.setattr(render, "_PROGRAM", "raise SystemExit('no Graphviz')")
    made = densenas("report", "--no-crops", "--json").json
    assert made["left_out"] == [
        f"Left out: the {part}, which could not be drawn." for part in ("layers", "graphs")
    ]
    junctions = json.loads((run / "budget-50pct/genotype.json").read_text())["junctions"]
    listed = re.findall(r'<p class="versus (\w+)"', Path(made["report"]).read_text())
    assert listed == [state for states in junctions.values() for state in states.values()]
    monkeypatch.setattr(page, "Charts", lambda *_: 1 / 0)
    again = densenas("run", "--run", run, "--json")
    assert (again.json["report"], again.json["retrained"]["steps"]) == (None, 4)
    assert "No report: division by zero" in again.err


def test_other_files_are_replaced_only_on_request(densenas, run, no_charts):
    Path("page.html").write_text("mine")
    assert densenas("report", "--out", "page.html").refused("--overwrite")
    assert densenas("report", "--out", "page.pdf").refused(".html")
    assert densenas("report", "--out", "runs").refused("is a folder")
    assert densenas("report", "--run", "nowhere").refused("not a run folder")
    Path("page-figures").mkdir()
    mine, stale = Path("page-figures/notes.svg"), Path("page-figures/block-9.svg")
    mine.touch(), stale.touch()
    assert "page.html" in densenas("report", "--out", "page.html", "--overwrite").out
    assert (mine.exists(), stale.exists(), "blocks" in sections("page.html")) == (True, False, True)
