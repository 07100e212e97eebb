"""The Pareto front of a study's trials, and their chart."""

import math
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from densenas.tune.study import Trial
from densenas.viz.figure import REFERENCE, chart, describe, note
from densenas.viz.style import BLUE, INK, MUTED, ORANGE, RULE, short_number

_STRIP = 0.06
_MARKS: dict[str, dict[str, Any]] = {
    "complete": {"marker": "o", "color": BLUE, "mec": "white", "ms": 7.5},
    "over the limit": {"marker": "o", "color": BLUE, "mfc": "white", "ms": 6},
    "pruned": {"marker": "v", "color": "#a3abb8", "ms": 5.5},
    "failed": {"marker": "x", "color": MUTED, "ms": 5.5, "mew": 1.4},
}


def pareto_front(trials: Sequence[Trial], higher_is_better: bool) -> list[tuple[int, float]]:
    """The size and quality of each complete trial that no other beats on both, smallest first."""
    sign = 1 if higher_is_better else -1
    scores = [trial.scores for trial in trials if trial.state == "complete"]
    front: list[tuple[int, float]] = []
    points = [(size, quality) for quality, size in scores if math.isfinite(quality)]
    for size, quality in sorted(points, key=lambda point: (point[0], -sign * point[1])):
        if not front or sign * quality > sign * front[-1][1]:
            front.append((size, quality))
    return front


def history_chart(
    out: Path,
    trials: Sequence[Trial],
    *,
    metric_label: str,
    higher_is_better: bool,
    size_limit: int | None,
) -> None:
    """Draws quality by trial and quality against size, as .svg, .png or .pdf."""
    trials = [trial for trial in trials if trial.state != "running"]
    with chart(out, 11, 4.8) as figure:
        by_trial, by_size = figure.subplots(1, 2, sharey=True)
        _draw_trials(by_trial, by_size, trials, size_limit)
        _draw_best(by_trial, trials, higher_is_better, size_limit)
        if front := pareto_front(trials, higher_is_better):
            look: dict[str, Any] = {"where": "post", "color": INK, "lw": 1.3, "gid": "pareto"}
            by_size.step(*zip(*front, strict=True), label="Pareto front", **look)
        if size_limit is not None:
            label = f"limit, {short_number(size_limit)}"
            by_size.axvline(size_limit, label=label, gid="limit", **REFERENCE)
        by_trial.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        by_trial.margins(y=0.14)
        by_size.xaxis.set_major_formatter(lambda value, _: short_number(value))
        describe(by_trial, "Quality by trial", "Trial", metric_label)
        describe(by_size, "Quality against size", "Parameters", "")
        if trials:
            figure.legend(loc="outside lower center", ncols=8, columnspacing=1.6)


def _draw_trials(
    by_trial: Axes, by_size: Axes, trials: Sequence[Trial], size_limit: int | None
) -> None:
    for kind, mark in _MARKS.items():
        group = [trial for trial in trials if _kind(trial, size_limit) == kind]
        if not group:
            continue
        gid = kind.replace(" ", "-")
        look, scored = {"ls": "", "zorder": 3, **mark}, _qualities(group)
        sizes = [math.nan if t.params is None else t.params for t in group if t.number in scored]
        by_trial.plot(list(scored), list(scored.values()), label=kind, gid=gid, **look)
        by_size.plot(sizes, list(scored.values()), **look)
        if unscored := [trial.number for trial in group if trial.number not in scored]:
            heights, foot = [_STRIP / 2] * len(unscored), by_trial.get_xaxis_transform()
            by_trial.plot(unscored, heights, transform=foot, gid=f"unscored-{gid}", **look)
    if len(_qualities(trials)) < len(trials):
        _draw_strip(by_trial)


def _draw_best(
    axes: Axes, trials: Sequence[Trial], higher_is_better: bool, size_limit: int | None
) -> None:
    """The best so far among the complete trials within the limit."""
    scored = _qualities([trial for trial in trials if _kind(trial, size_limit) == "complete"])
    if not scored:
        return
    numbers, qualities = zip(*sorted(scored.items()), strict=True)
    best = list(accumulate(qualities, max if higher_is_better else min))
    last = max(trial.number for trial in trials)
    look: dict[str, Any] = {"where": "post", "color": ORANGE, "lw": 2, "gid": "best"}
    axes.step([*numbers, last], [*best, best[-1]], label="best so far", **look)
    winner = numbers[qualities.index(best[-1])]
    text = f"trial {winner}: {best[-1]:.4g}"
    note(axes, text, (winner, best[-1]), (0, 13 if higher_is_better else -13), INK)


def _draw_strip(axes: Axes) -> None:
    """Sets the foot of the chart apart, so that trials there do not seem to have a quality."""
    axes.add_artist(Rectangle((0, 0), 1, _STRIP, transform=axes.transAxes, fc=RULE, zorder=2))
    axes.text(
        1.01, _STRIP / 2, "no score", transform=axes.transAxes, va="center", size=8, color=MUTED
    )


def _kind(trial: Trial, size_limit: int | None) -> str:
    over = size_limit is not None and trial.params is not None and trial.params > size_limit
    return "over the limit" if over and trial.state == "complete" else trial.state


def _qualities(trials: Sequence[Trial]) -> dict[int, float]:
    """Those that are finite, by the trial's number."""
    known = {trial.number: trial.quality for trial in trials if trial.quality is not None}
    return {number: quality for number, quality in known.items() if math.isfinite(quality)}
