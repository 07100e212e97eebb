"""Does the figure that `shrink` prints with no labels rank its results as the labelled score does?

    python benchmarks/ranking.py [resnet18 minilm distilgpt2 yolov5n:90,70]

Each network is measured once, for all its budgets of MACs. It needs the data of `published.py`.
"""

import argparse

from scipy.stats import kendalltau

from densenas.shrinking.config import Rule
from densenas.shrinking.pipeline import Shrinker

from published import NETWORKS

BUDGETS = {
    "resnet18": "90,80,70,55,40",
    "minilm": "85,70,55,40,25",
    "distilgpt2": "97,94,90,85,75",
    "yolov5n": "95,90,80,70,55",
}


def rank(name: str, percents: list[int], samples: int, device: str) -> None:
    network = NETWORKS[name]()
    shrinker = Shrinker(network.model, network.batches, device=device, keep_class=True)
    dense, drops, losses, unwarned = network.score(network.model), [], [], 0
    print(f"{name}: dense {dense:.2f}")
    for percent in percents:
        found = shrinker.derive(Rule(budget=f"{percent}%", cost="macs", samples=samples))
        score, fidelity = network.score(found.model), found.fidelity
        lost = score / dense - 1 if fidelity.kind == "next-token" else 1 - score / dense
        drops.append(fidelity.drop)
        losses.append(lost)
        unwarned += lost >= 0.1 and not fidelity.ruined
        print(f"  {percent}%: {score:.2f}, {lost:.1%} worse. {fidelity}", flush=True)
    if len(percents) > 1:
        tau = kendalltau(drops, losses).statistic
        print(f"  Kendall's tau {tau:.2f}; {unwarned} lost a tenth with no warning")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("cases", nargs="*", default=list(BUDGETS))
    parser.add_argument("--samples", type=int, default=512)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    for name, _, budgets in (case.partition(":") for case in options.cases):
        percents = [int(percent) for percent in (budgets or BUDGETS[name]).split(",")]
        rank(name, percents, options.samples, options.device)
