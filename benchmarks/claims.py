"""The ablations of the ASDCN and CRDN papers, over several seeds. docs/claims.md has the results.

python benchmarks/claims.py asdcn --data DIR --test DIR --out claims/asdcn
python benchmarks/claims.py crdn --data DIR --test DIR --out claims/crdn --preset paper

Each network is an ordinary run under --out, so repeating the command goes on where it stopped.
"""

import argparse
import io
import json
import sys
from collections.abc import Iterable, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, stdev

from densenas.cli.app import execute
from densenas.files import write_text
from densenas.runs.stages.verdict import Lead, lead

METRICS = {"psnr": ("PSNR", 3), "ssim": ("SSIM", 4), "linf": ("L∞", 4)}
"""The heading of each, and its decimals."""

Figures = dict[str, list[dict]]
"""For each network, what `measure` gave for each seed."""


@dataclass(frozen=True)
class Network:
    settings: dict[str, object] = field(default_factory=dict)
    against: tuple[str, ...] = ()
    """Its references. It differs from the first in one thing."""
    searched: bool = False


@dataclass(frozen=True)
class Study:
    space: str
    networks: dict[str, Network]
    small_recipe: dict[str, object]
    """Goes on top of every preset but `paper`."""
    in_per_cent: bool
    """Whether the paper gives its differences as shares of the reference."""


def searched(order: int, *against: str, **search: object) -> Network:
    settings = {f"search.{key}": value for key, value in {"order": order, **search}.items()}
    return Network(settings, against, searched=True)


def crdn(cascade: bool, residual_scale: float, beta: float, *against: str) -> Network:
    settings = {"space.cascade": cascade, "space.residual_scale": residual_scale, "loss.beta": beta}
    return Network(settings, against)


STUDIES = {
    "asdcn": Study(
        space="asdcb",
        networks={
            "dense": Network(),
            "second-order": searched(2, "dense"),
            "first-order": searched(1, "second-order", "dense"),
            "no-warm-up": searched(1, "first-order", "dense", warmup=0),
        },
        small_recipe={
            # At the preset's rate the rule cuts far more than the paper's third of the connections.
            "search.alpha_lr": 0.02,
            # An early stop would give the searches unequal steps.
            "search.patience": 1,
        },
        in_per_cent=False,
    ),
    "crdn": Study(
        space="crdn",
        networks={
            "rdn": crdn(False, 1, 0),
            "cascade": crdn(True, 1, 0, "rdn"),
            "scaling": crdn(True, 0.1, 0, "cascade", "rdn"),
            "beta-0.002": crdn(True, 0.1, 0.002, "scaling"),
            "beta-0.01": crdn(True, 0.1, 0.01, "scaling"),
            "beta-0.03": crdn(True, 0.1, 0.03, "scaling", "beta-0.01"),
        },
        # The paper's optimiser and start: Muon and a zero start may do residual scaling's job.
        small_recipe={
            "retrain.optimizer": "adam",
            "retrain.lr": 0.001,
            "space.zero_start": False,
            "space.centre_input": False,
            # Keeps the last weights. Picking the best by PSNR would work against the hybrid loss.
            "retrain.validations": 1,
        },
        in_per_cent=True,
    ),
}


def densenas(*arguments: object) -> dict:
    """What a command prints with --json. If it fails or is stopped, so is this script."""
    with redirect_stdout(io.StringIO()) as printed:
        status = execute([*map(str, arguments), "--json"])
    if status:
        raise SystemExit(status)
    return json.loads(printed.getvalue())


def repeated(flag: str, values: Iterable[object]) -> list[object]:
    return [word for value in values for word in (flag, value)]


def training_command(name: str, seed: int, options: argparse.Namespace) -> list[object]:
    study = STUDIES[options.paper]
    network = study.networks[name]
    recipe = {} if options.preset == "paper" or options.preset_recipe else study.small_recipe
    settings = recipe | dict(options.set) | network.settings
    if network.searched:
        command = ["run", "--threshold", 0.1, "--no-repair"]
    else:
        command = ["retrain", "--genotype", "dense"]
        settings = {key: value for key, value in settings.items() if not key.startswith("search.")}
    return [
        *(*command, "--from-scratch", "--space", study.space, "--preset", options.preset),
        *("--seed", seed, "--device", options.device, "--run", options.out / f"{name}-seed{seed}"),
        *repeated("--data", options.data),
        *(("--steps", options.steps) if options.steps else ()),
        *repeated("--set", (f"{key}={value}" for key, value in settings.items())),
    ]


def scores_on(folder: Path, model: Path, device: str) -> dict[str, float]:
    """Kept beside the model, so that a resumed study does not score it again."""
    file, key = model.with_name(f"{model.stem}-scores.json"), str(folder.resolve())
    kept = json.loads(file.read_text(encoding="utf-8")) if file.exists() else {}
    if key not in kept:
        scores = densenas("evaluate", "--model", model, "--data", folder, "--device", device)
        for note in scores["notes"]:
            print(note, file=sys.stderr)
        kept[key] = {metric: scores[metric] for metric in METRICS}
        write_text(file, json.dumps(kept))
    return kept[key]


def measure(name: str, seed: int, options: argparse.Namespace) -> dict:
    print(f"Seed {seed}: {name}", file=sys.stderr)
    summary = densenas(*training_command(name, seed, options))
    model = Path(summary["run"]) / summary["retrained"]["model"]
    return {
        "seed": seed,
        "params": summary["derived"]["params"],
        "connections": summary["derived"]["connections"],
        "search_steps": summary["search"]["steps"] if summary["search"] else 0,
        "steps": summary["retrained"]["steps"],
        "sets": {test.name: scores_on(test, model, options.device) for test in options.test},
    }


def by_seed(runs: Sequence[dict], metric: str) -> list[float]:
    """Every test set counts alike, whatever its size."""
    return [fmean(scores[metric] for scores in run["sets"].values()) for run in runs]


def difference(ours: Sequence[float], reference: Sequence[float], in_per_cent: bool) -> Lead:
    """Ours less the reference, seed by seed."""
    if in_per_cent:
        ours = [100 * own / other for own, other in zip(ours, reference, strict=True)]
        reference = [100] * len(ours)
    return lead(ours, reference, higher_is_better=True)


def with_spread(values: Sequence[float], decimals: int) -> str:
    spread = f" ± {stdev(values):.{decimals}f}" if len(values) > 1 else ""
    return f"{fmean(values):.{decimals}f}{spread}"


def with_range(counts: Sequence[int]) -> str:
    low, high = min(counts), max(counts)
    return f"{low:,}" if low == high else f"{fmean(counts):,.0f} ({low:,}–{high:,})"


def with_interval(found: Lead, decimals: int) -> str:
    mean, *ends = (f"{value:+.{decimals}f}" for value in (found.mean, *(found.interval or ())))
    return (f"{mean} [{', '.join(ends)}]" if ends else mean).replace("-", "−")


def markdown(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    heading, *body = (f"| {' | '.join(cells)} |" for cells in (headings, *rows))
    return "\n".join([heading, "|---" * len(headings) + "|", *body])


def scores_table(figures: Figures) -> str:
    """Means and standard deviations over the seeds, then each set's PSNR."""
    sets = list(next(iter(figures.values()))[0]["sets"])
    rows = [
        [
            f"`{name}`",
            *(with_range([run[count] for run in runs]) for count in ("params", "connections")),
            *(with_spread(by_seed(runs, key), decimals) for key, (_, decimals) in METRICS.items()),
            *(f"{fmean(run['sets'][test]['psnr'] for run in runs):.2f}" for test in sets),
        ]
        for name, runs in figures.items()
    ]
    metrics = [heading for heading, _ in METRICS.values()]
    return markdown(["Network", "Parameters", "Connections", *metrics, *sets], rows)


def differences_table(figures: Figures, study: Study) -> str:
    def cell(name: str, reference: str, metric: str) -> str:
        ours, theirs = by_seed(figures[name], metric), by_seed(figures[reference], metric)
        decimals = 2 if study.in_per_cent else METRICS[metric][1]
        return with_interval(difference(ours, theirs, study.in_per_cent), decimals)

    rows = [
        [f"`{name}`", f"`{reference}`", *(cell(name, reference, metric) for metric in METRICS)]
        for name in figures
        for reference in study.networks[name].against
        if reference in figures
    ]
    unit = ", %" if study.in_per_cent else ""
    metrics = [f"Δ {heading}{unit} [95%]" for heading, _ in METRICS.values()]
    return markdown(["Network", "Against", *metrics], rows)


def assignment(text: str) -> tuple[str, str]:
    key, value = text.split("=", 1)
    return key.strip(), value


def count(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    folders = {"type": Path, "action": "append", "required": True, "metavar": "DIR"}
    add("paper", choices=STUDIES)
    add("--data", **folders, help="training images; repeatable")
    add("--test", **folders, help="images to score on; repeatable")
    add("--out", type=Path, required=True, metavar="DIR", help="for the runs and figures.json")
    add("--preset", choices=["smoke", "quick", "paper"], default="quick")
    add("--preset-recipe", action="store_true", help="train just as the preset does")
    add("--seeds", type=count, default=3, metavar="N")
    add("--steps", type=count, metavar="N", help="of each stage")
    add("--set", type=assignment, action="append", default=[], metavar="KEY=VALUE")
    add("--only", action="append", metavar="NETWORK", help="train only this row; repeatable")
    add("--device", default="auto")
    options = parser.parse_args(arguments)

    networks = STUDIES[options.paper].networks
    for name in set(options.only or ()) - networks.keys():
        parser.error(f"there is no network {name}. Choose from {', '.join(networks)}.")
    for key, _ in options.set:
        if any(key in network.settings for network in networks.values()):
            parser.error(f"the networks differ in {key}, so it cannot be set.")
    for folder in options.test:
        if not folder.is_dir():  # or it would be found out only after a training
            parser.error(f"there is no folder {folder}.")
    if len({folder.name for folder in options.test}) < len(options.test):
        parser.error("the folders of --test need different names.")
    return options


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(arguments)
    study = STUDIES[options.paper]
    figures: Figures = {name: [] for name in study.networks if name in (options.only or [name])}
    for seed in range(options.seeds):
        for name, runs in figures.items():
            runs.append(measure(name, seed, options))
    document = {"options": vars(options), "networks": figures}
    write_text(options.out / "figures.json", json.dumps(document, indent=2, default=str) + "\n")
    print(scores_table(figures), differences_table(figures, study), sep="\n\n")


if __name__ == "__main__":
    main()
