"""Networks derived from the shipped `x2`, beside the rule of thumb from scratch in the same time.

python benchmarks/sizes.py --data DIR --test DIR [--test DIR] --out DIR [20K 33K 60K]

Run it on one thread: the times are the process's. Both networks get the loss that `x2` carries.
"""

import argparse
import time
from itertools import count, takewhile
from pathlib import Path
from statistics import fmean

import torch
from claims import densenas as command
from claims import markdown, repeated
from torch import nn

import densenas
from densenas import models
from densenas.runs.model_files.model_file import ModelFile
from densenas.search_spaces.asdcn import ASDCN
from densenas.shrinking.budget import Budget
from densenas.shrinking.controls import rule_of_thumb
from densenas.space.derived import untrained
from densenas.space.wiring import Wiring
from densenas.tasks.sr.data_settings import DataSettings, LossSettings
from densenas.tasks.sr.scoring.evaluation import ScoringSet

RECIPE = {"optimizer": "muon", "lr": 5e-3, "seed": 0}
"""That of the `quick` preset."""
TIMED_STEPS = 100


def thumb(channels: int) -> nn.Module:
    """The `quick` preset's `asdcb`: full from the layer before, and pointwise from the rest."""
    torch.manual_seed(0)
    options = {"tail": "subpixel", "centre_input": True, "zero_start": True}
    supernet = ASDCN(blocks=2, channels=channels, **options)
    return untrained(supernet, rule_of_thumb(Wiring(supernet)))


def parameters(network: nn.Module) -> int:
    return sum(parameter.numel() for parameter in network.parameters())


def task_like(model: ModelFile, data: list[Path]) -> densenas.SuperResolution:
    carried = model.blueprint.data_settings
    loss = {key: carried[f"loss.{key}"] for key in LossSettings.model_fields}
    patches = DataSettings(train=data, candidates=carried["data.candidates"])
    return densenas.SuperResolution(2, patches, LossSettings(**loss))


def row(budget: str, options: argparse.Namespace) -> list[str]:
    def score(network: nn.Module) -> str:
        return f"{fmean(ScoringSet(test, 2).score(network).psnr for test in options.test):.2f}"

    started, run = time.process_time(), options.out / budget
    data = repeated("--data", options.data)
    derived = command("run", "--model", "x2", "--budget", budget, *data, "--run", run)["derived"]
    seconds = time.process_time() - started
    x2 = ModelFile.open(models.file_of("x2"))
    limit, task = Budget.parse(budget).limit(parameters(x2.network)), task_like(x2, options.data)
    *_, channels = takewhile(lambda width: parameters(thumb(width)) <= limit, count(1))
    started = time.process_time()
    densenas.retrain(thumb(channels), task, steps=TIMED_STEPS, validations=1, **RECIPE)
    steps = round(TIMED_STEPS * seconds / (time.process_time() - started))
    started = time.process_time()
    densenas.retrain(rival := thumb(channels), task, steps=steps, **RECIPE)
    rival_seconds = time.process_time() - started
    return [
        f"{derived['params']:,}",
        score(densenas.load(run / derived["model"])),
        f"{score(densenas.load(run))} in {seconds:.0f} s",
        f"{score(rival)} in {rival_seconds:.0f} s, {steps:,} steps, {parameters(rival):,}",
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("budgets", nargs="*", default=["20K", "33K", "60K"])
    parser.add_argument("--data", type=Path, action="append", required=True)
    parser.add_argument("--test", type=Path, action="append", required=True)
    parser.add_argument("--out", type=Path, required=True, help="a new folder, for the runs")
    options = parser.parse_args()
    if options.out.exists():
        parser.error("finished runs would take no time. Give a new --out.")
    rows = [row(budget, options) for budget in options.budgets]
    print(markdown(["Parameters", "No training", "`run`", "The rule of thumb"], rows))
