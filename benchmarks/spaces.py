"""Sets `gated` beside `asdcb`, and its search beside a wiring by hand, at 39K parameters.

python benchmarks/spaces.py photos Set14
"""

import argparse
import time
from itertools import pairwise
from pathlib import Path
from statistics import median

import torch
from torch import nn

import densenas
from densenas.search_spaces.asdcn import ASDCN
from densenas.search_spaces.gated import GatedNet
from densenas.shrinking.controls import rule_of_thumb
from densenas.space.derived import untrained
from densenas.space.wiring import Wiring
from densenas.tasks.sr.data_settings import LossSettings
from densenas.tasks.sr.scoring.evaluation import ScoringSet

RECIPE = {"optimizer": "muon", "lr": 5e-3, "weight_decay": 0.1, "validations": 1, "device": "cpu"}


def asdcb() -> nn.Module:
    supernet = ASDCN(2, 3, 4, 16, "subpixel", centre_input=True, zero_start=True)
    return untrained(supernet, rule_of_thumb(Wiring(supernet)))


def gated_supernet() -> GatedNet:
    """That of the shipped `x2-tiny`."""
    return GatedNet(blocks=2, layers=5, channels=16, growth=16, gain=8)


def gated_by_hand() -> nn.Module:
    """Each value and gate reads the stream and the layer before."""
    wiring, junctions = Wiring(supernet := gated_supernet()), {}
    for name, junction in wiring.junctions.items():
        stream, *layers = junction.sources
        read = [stream, *layers[-1:]]
        junctions[name] = {s: "full" if s in read else "cut" for s in junction.sources}
    return untrained(supernet, wiring.genotype(junctions))


def parameters(network: nn.Module) -> int:
    return sum(weight.numel() for weight in network.parameters())


def step_seconds(network: nn.Module, task: densenas.SuperResolution) -> float:
    times: list[float] = []
    clock = [lambda _: times.append(time.process_time())]
    densenas.retrain(network, task, steps=60, callbacks=clock, **RECIPE)
    return median(later - earlier for earlier, later in pairwise(times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--seeds", type=int, default=1)
    args = parser.parse_args()
    torch.set_num_threads(1)
    data = densenas.DataSettings(train=args.train, patch=32, candidates=3)
    task = densenas.SuperResolution(2, data, loss=LossSettings(fourier=3))
    test = ScoringSet(args.test, 2)
    slower = step_seconds(gated_by_hand(), task) / step_seconds(asdcb(), task)
    search_steps = args.steps // 4

    def searched(seed: int) -> nn.Module:
        supernet, budget = gated_supernet(), parameters(gated_by_hand())
        densenas.search(supernet, task, steps=search_steps, patience=1, seed=seed, **RECIPE)
        return densenas.derive(supernet, task, budget=budget, moves=["connection"], seed=seed).model

    contenders = {
        "asdcb, rule of thumb": (lambda _: asdcb(), round(args.steps * slower)),
        "gated, by hand": (lambda _: gated_by_hand(), args.steps),
        "gated, searched": (searched, args.steps - search_steps),
    }
    for seed in range(args.seeds):
        for name, (make, steps) in contenders.items():
            torch.manual_seed(seed)
            started, network = time.process_time(), make(seed)
            outcome = densenas.retrain(network, task, steps=steps, **RECIPE)
            seconds = time.process_time() - started
            print(
                f"{name}: seed {seed}, {parameters(network):,} parameters, {steps} steps of "
                f"retraining, {seconds:.0f} s in all, validation {outcome.metrics['psnr']:.3f} dB, "
                f"test {test.score(network).psnr:.3f} dB",
                flush=True,
            )


if __name__ == "__main__":
    main()
