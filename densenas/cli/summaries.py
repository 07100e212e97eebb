"""Results in words and tables."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from densenas.cli.command import Output
from densenas.cli.score_tables import show_scores
from densenas.cli.terminal import say, show_table
from densenas.text import counted

if TYPE_CHECKING:
    from densenas.models.cards import Card
    from densenas.runs.commands import Summary
    from densenas.runs.results import DerivationResult, Front, NetworkSize
    from densenas.runs.stages.verdict import Comparison, Lead
    from densenas.tune.findings import Findings

LISTED_JUNCTIONS = 24


def of_run(summary: Summary, against: str) -> Output:
    document = summary.document() | {"against_teacher": bool(against)}
    return document, lambda: _show_run(summary, against)


def show_size(size: NetworkSize) -> None:
    pairs = [
        ("Connections", size.dense_connections, size.connections),
        ("Parameters", size.dense_params, size.params),
        ("MACs", size.dense_multi_adds, size.multi_adds),
    ]
    show_table(
        ["", "Dense", "Kept", "Share"],
        [(*row, f"{row[2] / row[1]:.0%}") for row in pairs if row[1]],
    )


def _show_run(summary: Summary, against: str) -> None:
    derived, retrained = summary.derived, summary.retrained
    say(f"\nKept by {derived.rule}{f': {_states(derived)}' if derived.junctions else ''}", "bold")
    if summary.search or not retrained:
        _show_junctions(derived)
    say()
    show_size(derived)
    for note in derived.notes:
        say(note)
    if derived.seconds and derived.dense_seconds:
        say(
            f"Measured: {derived.seconds * 1000:.3g} ms against {derived.dense_seconds * 1000:.3g}"
            f" ms dense, {derived.dense_seconds / derived.seconds:.2f} times as fast."
        )
    dense = summary.search.metrics if summary.search else derived.dense_metrics
    first = "The model" if retrained and not summary.search and not derived.notes else "Derived"
    rows: list[tuple[str, int | None, dict[str, float] | None]] = [
        *((name.capitalize(), None, metrics) for name, metrics in summary.baselines.items()),
        ("Supernet" if summary.search else "As given", derived.dense_params, dense),
        (f"{first}, before retraining", derived.params, derived.metrics),
        ("Retrained", derived.params, retrained.metrics if retrained else None),
    ]
    if paper := summary.paper_rule:
        cut = f"{paper.dense_connections - paper.connections} of {paper.dense_connections} cut"
        rows.insert(-2, (f"The paper's rule, {paper.rule}: {cut}", paper.params, paper.metrics))
    known = [(name, params, metrics) for name, params, metrics in rows if metrics]
    say()
    head = [f"On the validation samples{against}", "Parameters", *known[0][2]]
    show_table(head, [(name, params, *metrics.values()) for name, params, metrics in known])
    if summary.tests:
        say()
        show_scores(summary.tests, "table")
    say(f"\nModel:    {summary.run / summary.model}")
    say(f"Genotype: {summary.run / derived.name / 'genotype.json'}")
    for name in ("blocks.png", "layers.svg"):
        if (picture := summary.run / derived.name / name).exists():
            say(f"Picture:  {picture}")
    if summary.report:
        say(f"Report:   {summary.report}")


def show_front(front: Front, run: Path | None, against: str) -> None:
    timed, keys = front.cost == "latency", ("budget", "params", "multi_adds", "connections")
    rows = [
        [*map(p.get, keys), p["metrics"][front.metric], *([p["seconds"] * 1000] if timed else [])]
        for p in front.points
    ]
    head = ["Budget", "Parameters", "MACs", "Connections", front.metric, *["ms"] * timed]
    show_table(head, rows)
    say(f"\nOn the validation samples{against}, with no retraining.")
    say(f"Chart and JSON: {Path(run or '', front.folder)}")


def show_comparison(comparison: Comparison, against: str) -> None:
    from densenas.runs.stages.verdict import CONTENDERS

    say(f"\n{comparison.rule.capitalize()}, {counted(len(comparison.seeds), 'seed')}.", "bold")
    against *= comparison.scored_on == ["validation"]
    say(f"Mean {comparison.metric}{against} on {', '.join(comparison.scored_on)}.\n")
    rows = [
        (row.name, CONTENDERS[row.name], row.params, row.mean, row.spread, _lead(row.lead))
        for row in comparison.contenders
    ]
    show_table(["Network", "", "Parameters", "Mean", "Spread", "Lead of searched [95%]"], rows, 2)
    for row in (row for row in comparison.contenders if row.inherited_lead):
        say(f"Lead of inherited, which run gives, over {row.name}: {_lead(row.inherited_lead)}.")
    for name, reason in comparison.skipped.items():
        say(f"Skipped {name}: {reason}.")
    say(f"\n{comparison.verdict}", "bold")


def show_findings(findings: Findings, folder: Path, against: str) -> None:
    trials = findings.trials
    standing = dict.fromkeys(findings.front, "front") | {findings.best: "best"}
    rows = [(t.number, t.state, standing.get(t.number), t.params, t.quality) for t in trials]
    say()
    show_table(["Trial", "State", "", "Parameters", findings.metric + against], rows, labels=3)
    for trial in findings.trials:
        if trial.state == "failed":
            say(f"Trial {trial.number} failed: {trial.reason}")
    say(f"\nTrial {findings.best} is recommended: {findings.picked_as}.", "bold")
    for key, value in findings.trials[findings.best or 0].values.items():
        say(f"  {key}: {value}")
    say(f"\nConfig: {folder / 'best.yaml'}")
    if findings.front:
        say(f"Front:  {folder / 'front'}")
    say(f"Run:    {folder / 'trials' / str(findings.best)}")
    say(f"Chart:  {folder / findings.charts[-1]}")


def show_cards(cards: list[Card]) -> None:
    sets = list(cards[0].psnr)
    rows = [
        [card.name, f"×{card.scale}", card.params, card.multi_adds]
        + [f"{card.psnr[name]:.2f}" for name in sets]
        for card in cards
    ]
    show_table(["Model", "Scale", "Parameters", "MACs", *sets], rows)
    say("\nMACs are for a 720p picture, and scores are PSNR in dB on clean input.")
    say("The -photo models are for JPEG and other lossy files, and upscale picks them for those.")
    for data in dict.fromkeys(card.data for card in cards):
        say(f"Data of {', '.join(card.name for card in cards if card.data == data)}: {data}")


def _states(derived: DerivationResult) -> str:
    cut, removed = derived.dense_connections - derived.connections, len(derived.removed_layers)
    layers = f", {counted(removed, 'layer')} removed" if removed else ""
    return f"{derived.full} full, {derived.pointwise} pointwise, {cut} cut{layers}"


def _show_junctions(derived: DerivationResult) -> None:
    alive = {n: s for n, s in derived.junctions.items() if n not in derived.removed_layers}
    width = max(map(len, alive), default=0)
    for name, states in list(alive.items())[:LISTED_JUNCTIONS]:
        marks = {"full": "", "pointwise": " (pointwise)"}
        kept = [source + marks[state] for source, state in states.items() if state != "cut"]
        say(f"  {name:{width}}  <- {', '.join(kept)}")
    if len(alive) > LISTED_JUNCTIONS:
        say(f"  and {len(alive) - LISTED_JUNCTIONS} more in the genotype")


def _lead(lead: Lead | None) -> str:
    interval = " [{:+.3g}, {:+.3g}]".format(*lead.interval) if lead and lead.interval else ""
    return f"{lead.mean:+.3g}{interval}" if lead else ""
