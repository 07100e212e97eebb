import errno
import json
import os
import shutil
import signal
from pathlib import Path

import pytest
from filelock import FileLock

from densenas.training.tensor_files import load_checkpoint

from commands import TINY, snapshot, start, wait_for_a_checkpoint, write_pictures

CHECKPOINT = Path("search/checkpoint.safetensors")


def results(run):
    """Every file that does not say when or where the run was."""
    files = {path.relative_to(run): content for path, content in snapshot(run).items()}
    return {p: content for p, content in files.items() if p.name not in ("run.json", "config.yaml")}


def test_a_run_that_is_killed_interrupted_and_terminated_ends_as_an_unbroken_one(
    densenas, pictures
):
    command = ("run", "--preset", "smoke", "--set", "search.steps=900", "--set", "retrain.steps=4")
    command += ("--set", "data.batch=1", "--set", "search.validations=30", "--data", pictures)
    run, step = Path("broken"), 0
    process = start(*command, "--run", run)
    wait_for_a_checkpoint(process, run / CHECKPOINT)
    assert densenas(*command, "--run", run).refused("Another process")
    process.kill()
    process.communicate()
    for number, status in [(signal.SIGINT, 130), (signal.SIGTERM, 143)]:
        process = start(*command, "--run", run)
        next(line for line in process.stderr if "validation psnr" in line)
        step = load_checkpoint(run / CHECKPOINT)["step"]
        process.send_signal(number)
        assert "repeat the command with --run broken" in process.communicate()[1]
        assert process.returncode == status
        assert load_checkpoint(run / CHECKPOINT)["step"] > step
    assert "Resuming from" in densenas(*command, "--run", run).err
    assert densenas(*command, "--run", "whole").status == 0
    assert results(run) == results(Path("whole"))


def test_a_disk_that_fills_at_any_write_leaves_a_run_that_resumes(densenas, pictures, monkeypatch):
    command = ("run", *TINY, "--budget", "50%", "--data", pictures, "--run")
    assert densenas(*command, "whole").status == 0
    real, attempts = os.fsync, 0

    def fill_the_disk(descriptor):
        if next(writes) == 0:
            os.ftruncate(descriptor, 10)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real(descriptor)

    monkeypatch.setattr(os, "fsync", fill_the_disk)
    while attempts < 30:
        writes = iter(range(-attempts, 1000))
        result, attempts = densenas(*command, "full"), attempts + 1
        if result.status == 0:
            break
        assert (result.status, "No space left on device" in result.err) == (1, True)
    assert attempts > 4
    assert results(Path("full")) == results(Path("whole"))


def test_a_finished_run_only_repeats_its_result(densenas, run):
    before, again = results(run), densenas("run", "--run", run, "--crops", "--json")
    assert again.json["retrained"]["steps"] == 4
    assert "validation psnr" not in again.err
    assert results(run) == before


def test_data_is_known_by_its_content(densenas, pictures):
    first = shutil.copytree(pictures, "first")
    assert densenas("run", *TINY, "--data", first, "--run", "r", "--max-time", "0").status == 75
    assert Path("r/out-of-time").exists()
    Path(first).rename("moved")
    other = write_pictures(Path("other"), seed=9)
    assert densenas("run", "--data", other, "--run", "r").refused("the data has other content")
    assert densenas("run", "--data", "moved", "--device", "cpu", "--run", "r").status == 0
    assert not Path("r/out-of-time").exists()
    assert densenas("retrain", "--from-scratch", "--run", "r").status == 0


def test_an_unfinished_retraining_refuses_other_settings(densenas, run):
    assert densenas("retrain", "--steps", 6, "--max-time", "0").status == 75
    assert densenas("retrain", "--steps", 7).refused("retrain.steps is 7, but was 6")
    assert densenas("retrain", "--steps", 6, "--json").json["retrained"]["steps"] == 6


def test_a_run_in_progress_is_not_guessed_at(densenas, run):
    with FileLock(run / ".lock"):
        assert densenas("derive").refused("in progress", "--run")


@pytest.mark.parametrize("stage", ["search", "retrain"])
def test_divergence_makes_no_model(densenas, pictures, stage):
    options = ("--set", f"{stage}.lr=1e30", "--data", pictures, "--run", "r")
    result = densenas("run", *TINY, *options)
    assert (result.status, f"Lower {stage}.lr" in result.err) == (1, True)
    assert not list(Path("r").glob("*/retrained.safetensors"))
    assert (Path("r/search/supernet.safetensors").exists()) == (stage == "retrain")
    if stage == "retrain":
        assert densenas("retrain", "--run", "r", "--set", "retrain.lr=1e-3").status == 0


def test_a_damaged_checkpoint_is_named(densenas, pictures):
    densenas("search", *TINY, "--data", pictures, "--run", "r", "--max-time", "0")
    path = "r" / CHECKPOINT
    path.write_bytes(path.read_bytes()[:-20])
    assert densenas("search", "--run", "r").refused(str(path), "truncated")


def test_metrics_are_json_lines(run):
    lines = (run / "search" / "metrics.jsonl").read_text().splitlines()
    records = [json.loads(line) for line in lines]
    assert [record["step"] for record in records] == [0, 2, 4]
    assert sum(records[-1]["shares"]["blocks.0.layer4"].values()) == pytest.approx(1, abs=1e-3)
