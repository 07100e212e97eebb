"""Results in words and tables."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from densenas.cli.score_tables import show_scores
from densenas.cli.terminal import say, show_table
from densenas.runs.words import CONTENDERS, amount

if TYPE_CHECKING:
    from densenas.runs.commands import Summary
    from densenas.runs.front import Front
    from densenas.runs.results import Derived, Size
    from densenas.runs.verdict import Comparison, Lead

LISTED_JUNCTIONS = 24


def figure(name: str, value: float) -> str:
    return f"{value:.3f}" if name == "psnr" else f"{value:.4g}"


def show_size(size: Size) -> None:
    pairs = [
        ("Connections", size.dense_connections, size.connections),
        ("Parameters", size.dense_params, size.params),
        ("Multiply-adds", size.dense_multi_adds, size.multi_adds),
    ]
    exact = {"Multiply-adds": amount}
    show_table(
        ["", "Dense", "Kept", "Share"],
        [
            (name, *map(exact.get(name, "{:,}".format), (dense, kept)), f"{kept / dense:.0%}")
            for name, dense, kept in pairs
        ],
    )


def show_run(summary: Summary) -> None:
    derived, retrained = summary.derived, summary.retrained
    say(f"\nKept by {derived.rule}: {_states(derived)}", "bold")
    if summary.search is not None:
        _show_junctions(derived)
    say()
    show_size(derived)
    if derived.seconds and derived.dense_seconds:
        say(
            f"Measured: {derived.seconds * 1000:.3g} ms against {derived.dense_seconds * 1000:.3g}"
            f" ms dense, {derived.dense_seconds / derived.seconds:.2f} times as fast."
        )
    rows = [
        ("Bicubic", None, summary.bicubic),
        ("Supernet", derived.dense_params, summary.search and summary.search.metrics),
        (
            f"{'Derived' if summary.search else 'The model'}, before retraining",
            derived.params,
            derived.metrics,
        ),
        ("Retrained", derived.params, retrained and retrained.metrics),
    ]
    if paper := summary.paper_rule:
        cut = f"{paper.dense_connections - paper.connections} of {paper.dense_connections} cut"
        rows.insert(2, (f"The paper's rule, {paper.rule}: {cut}", paper.params, paper.metrics))
    known = [(name, params, metrics) for name, params, metrics in rows if metrics]
    say()
    show_table(
        ["On the validation samples", "Parameters", *known[0][2]],
        [
            (name, f"{params:,}" if params else "", *(figure(*item) for item in metrics.items()))
            for name, params, metrics in known
        ],
    )
    if summary.tests:
        say()
        show_scores(summary.tests, "table")
    say(f"\nModel:    {summary.run / str(retrained.model if retrained else derived.model)}")
    say(f"Genotype: {summary.run / derived.name / 'genotype.json'}")
    if (picture := summary.run / derived.name / "blocks.png").exists():
        say(f"Picture:  {picture}")
    if summary.report:
        say(f"Report:   {summary.report}")


def show_front(front: Front, run: Path | None) -> None:
    timed = front.cost == "latency"
    show_table(
        ["Budget", "Parameters", "Multiply-adds", "Connections", front.metric, *["ms"] * timed],
        [
            (
                point["budget"],
                f"{point['params']:,}",
                amount(point["multi_adds"]),
                point["connections"],
                figure(front.metric, point["metrics"][front.metric]),
                *([f"{point['seconds'] * 1000:.3g}"] if timed else []),
            )
            for point in front.points
        ],
    )
    say("\nOn the validation samples, with no retraining.")
    say(f"Chart and JSON: {Path(run or '', front.folder)}")


def show_comparison(comparison: Comparison) -> None:
    metric, seeds = comparison.metric, len(comparison.seeds)
    say(f"\n{comparison.rule.capitalize()}, {seeds} seed{'s' * (seeds > 1)}.", "bold")
    say(f"Mean {metric} on {', '.join(comparison.scored_on)}.\n")
    show_table(
        ["Network", "", "Parameters", "Mean", "Spread", "Lead of searched [95%]"],
        [
            (
                row.name,
                CONTENDERS[row.name],
                f"{row.params:,}",
                figure(metric, row.mean),
                "" if row.spread is None else figure(metric, row.spread),
                _lead(row.lead, metric),
            )
            for row in comparison.contenders
        ],
        labels=2,
    )
    for name, reason in comparison.skipped.items():
        say(f"Skipped {name}: {reason}.")
    say(f"\n{comparison.verdict}", "bold")


def _states(derived: Derived) -> str:
    cut, removed = derived.dense_connections - derived.connections, len(derived.removed_layers)
    layers = f", {removed} layer{'s' * (removed > 1)} removed" if removed else ""
    return f"{derived.full} full, {derived.pointwise} pointwise, {cut} cut{layers}"


def _show_junctions(derived: Derived) -> None:
    alive = {n: s for n, s in derived.junctions.items() if n not in derived.removed_layers}
    width = max(map(len, alive), default=0)
    for name, states in list(alive.items())[:LISTED_JUNCTIONS]:
        marks = {"full": "", "pointwise": " (pointwise)"}
        kept = [source + marks[state] for source, state in states.items() if state != "cut"]
        say(f"  {name:{width}}  <- {', '.join(kept)}")
    if len(alive) > LISTED_JUNCTIONS:
        say(f"  and {len(alive) - LISTED_JUNCTIONS} more in the genotype")


def _lead(lead: Lead | None, metric: str) -> str:
    if lead is None:
        return ""
    style = "+.3f" if metric == "psnr" else "+.3g"
    interval = " [{:{s}}, {:{s}}]".format(*lead.interval, s=style) if lead.interval else ""
    return f"{lead.mean:{style}}{interval}"
