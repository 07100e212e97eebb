"""densenas beside Torch-Pruning, from the same trained network, at equal size and fine-tuning.

pip install torch-pruning==1.6.1
python benchmarks/torch_pruning_duel.py digits
python benchmarks/torch_pruning_duel.py asdcb --data DIR --test DIR

Torch-Pruning gets its best importance measure, local or global: all are ranked on validation
samples after a short fine-tuning. densenas then gets the number of parameters that it ended with.
"""

import argparse
import copy
import itertools
import runpy
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import torch
import torch_pruning as tp
from torch import nn

import densenas
from densenas.deploy.latency import Stopwatch
from densenas.search_spaces.asdcn import ASDCN
from densenas.space.wiring import Wiring
from densenas.tasks.base import BaseTask
from densenas.tasks.sr.evaluation import ScoringSet
from densenas.tasks.sr.settings import DataSettings

MEASURES = {
    "L1": lambda: tp.importance.GroupMagnitudeImportance(p=1),
    "L2": lambda: tp.importance.GroupMagnitudeImportance(p=2),
    "LAMP": tp.importance.LAMPImportance,
    "FPGM": tp.importance.FPGMImportance,
    "Taylor": tp.importance.GroupTaylorImportance,
    "Hessian": tp.importance.GroupHessianImportance,
}
TRIAL_SHARE = 0.1


@dataclass
class Duel:
    dense: nn.Module
    supernet: nn.Module
    task: BaseTask
    last_layer: str
    share: float
    recipe: dict
    score: Callable[[nn.Module], float]
    timed_at: tuple


def digits(seed: int, _: argparse.Namespace) -> Duel:
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "digits.py"))
    dense, task = example["trained"](seed, 600).cpu(), example["task"](seed)
    test = example["task"](seed, test=True)
    return Duel(
        dense,
        densenas.relax(dense, task.example()),
        task,
        last_layer="9",
        share=0.5,
        recipe={"steps": 300, "lr": 2e-3},
        score=lambda model: densenas.validate(model, test)["accuracy"],
        timed_at=(torch.rand(256, 1, 8, 8),),
    )


def asdcb(seed: int, arguments: argparse.Namespace) -> Duel:
    torch.manual_seed(seed)
    task = densenas.SuperResolution(2, DataSettings(train=arguments.data))
    supernet = ASDCN(blocks=2, tail="subpixel", centre_input=True, zero_start=True)
    recipe = {"steps": 1500, "optimizer": "muon", "lr": 5e-3}
    densenas.retrain(supernet, task, seed=seed, device="cpu", **recipe)  # α stays where it starts
    sets = [ScoringSet(folder, 2) for folder in arguments.test]
    return Duel(
        densenas.extract(supernet, Wiring(supernet).dense()),
        supernet,
        task,
        last_layer="tail.detail.0",
        share=0.33,
        recipe=recipe,
        score=lambda model: fmean(images.score(model.eval()).psnr for images in sets),
        timed_at=task.example(),
    )


def size(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def pruned(duel: Duel, measure: str, globally: bool) -> nn.Module:
    """Prunes in small steps until the network is within its share."""
    model, importance, task = copy.deepcopy(duel.dense).eval(), MEASURES[measure](), duel.task
    batches = list(itertools.islice(task.batches("all", 0), 12))
    pruner = tp.pruner.BasePruner(
        model,
        task.inputs(batches[0]),
        importance,
        global_pruning=globally,
        pruning_ratio=0.9,
        max_pruning_ratio=0.9,
        iterative_steps=45,
        ignored_layers=[model.get_submodule(duel.last_layer)],
    )
    for _ in range(45):
        model.zero_grad()
        if measure == "Hessian":
            importance.zero_grad()
        for batch in batches if measure in ("Taylor", "Hessian") else ():
            task.batch_loss(model, batch).backward()
            if measure == "Hessian":
                importance.accumulate_grad(model)
        pruner.step()
        if size(model) <= duel.share * size(duel.dense):
            break
    model.zero_grad()
    return model


def tuned(duel: Duel, model: nn.Module, seed: int, share: float = 1) -> tuple[nn.Module, float]:
    model, recipe = copy.deepcopy(model), duel.recipe | {"steps": int(share * duel.recipe["steps"])}
    outcome = densenas.retrain(model, duel.task, seed=seed, device="cpu", **recipe)
    return model, duel.task.merit(outcome.metrics)


def main(arguments: argparse.Namespace) -> None:
    rows = defaultdict(list)
    for seed in range(arguments.seeds):
        duel = {"digits": digits, "asdcb": asdcb}[arguments.network](seed, arguments)
        entrants = {way: pruned(duel, *way) for way in itertools.product(MEASURES, (False, True))}
        best = max(entrants, key=lambda way: tuned(duel, entrants[way], seed, TRIAL_SHARE)[1])
        print(f"Seed {seed}: Torch-Pruning's best is {best[0]}, {'global' if best[1] else 'local'}")
        ours = densenas.derive(duel.supernet, duel.task, budget=size(entrants[best])).model
        watch = Stopwatch(duel.dense, duel.timed_at, "torch")
        rows["dense"].append([size(duel.dense), duel.score(duel.dense), duel.score(duel.dense), 1])
        for name, model in [("Torch-Pruning", entrants[best]), ("densenas", ours)]:
            after = duel.score(tuned(duel, model, seed)[0])
            rows[name].append([size(model), duel.score(model), after, watch.time(model).speed_up])
    print(f"{'':14}{'Parameters':>12}{'Before':>9}{'After':>9}{'Speed-up':>10}")
    for name, seeds in rows.items():
        means = map(fmean, zip(*seeds, strict=True))
        print("{:14}{:12,.0f}{:9.2f}{:9.2f}{:10.2f}".format(name, *means))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("network", choices=["digits", "asdcb"])
    parser.add_argument("--data", type=Path, action="append", default=[])
    parser.add_argument("--test", type=Path, action="append", default=[])
    parser.add_argument("--seeds", type=int, default=3)
    given = parser.parse_args()
    if (given.network == "asdcb") != bool(given.test):
        parser.error("--test goes with asdcb, which needs it")
    main(given)
