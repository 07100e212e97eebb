"""The marks and lines of a tuning study's chart."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Literal

from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from densenas.viz.figure import note
from densenas.viz.style import BLUE, INK, MUTED, ORANGE, RULE


@dataclass(frozen=True)
class TrialPoint:
    number: int
    state: Literal["complete", "pruned", "failed"]
    quality: float | None
    params: int | None


_STRIP = 0.06
_MARKS: dict[str, dict[str, Any]] = {
    "complete": {"marker": "o", "color": BLUE, "mec": "white", "ms": 7.5},
    "over the limit": {"marker": "o", "color": BLUE, "mfc": "white", "ms": 6},
    "pruned": {"marker": "v", "color": "#a3abb8", "ms": 5.5},
    "failed": {"marker": "x", "color": MUTED, "ms": 5.5, "mew": 1.4},
}


def draw_trials(
    by_trial: Axes, by_size: Axes, trials: Sequence[TrialPoint], size_limit: int | None
) -> None:
    for kind, mark in _MARKS.items():
        group = [trial for trial in trials if _kind(trial, size_limit) == kind]
        if not group:
            continue
        gid = kind.replace(" ", "-")
        look, scored = {"ls": "", "zorder": 3, **mark}, _scored(group)
        numbers, qualities = [t.number for t, _ in scored], [quality for _, quality in scored]
        by_trial.plot(numbers, qualities, label=kind, gid=gid, **look)
        by_size.plot(
            [math.nan if t.params is None else t.params for t, _ in scored], qualities, **look
        )
        if unscored := [trial.number for trial in group if trial.number not in numbers]:
            heights, foot = [_STRIP / 2] * len(unscored), by_trial.get_xaxis_transform()
            by_trial.plot(unscored, heights, transform=foot, gid=f"unscored-{gid}", **look)
    if len(_scored(trials)) < len(trials):
        _draw_strip(by_trial)


def draw_best(
    axes: Axes, trials: Sequence[TrialPoint], higher_is_better: bool, size_limit: int | None
) -> None:
    """The best so far among the complete trials within the limit."""
    within = [trial for trial in trials if _kind(trial, size_limit) == "complete"]
    scored = _scored(sorted(within, key=lambda trial: trial.number))
    if not scored:
        return
    numbers, qualities = [t.number for t, _ in scored], [quality for _, quality in scored]
    best = list(accumulate(qualities, max if higher_is_better else min))
    last = max(trial.number for trial in trials)
    look: dict[str, Any] = {"where": "post", "color": ORANGE, "lw": 2, "gid": "best"}
    axes.step([*numbers, last], [*best, best[-1]], label="best so far", **look)
    winner = numbers[qualities.index(best[-1])]
    text = f"trial {winner}: {best[-1]:.4g}"
    note(axes, text, (winner, best[-1]), (0, 13 if higher_is_better else -13), INK)


def draw_pareto(axes: Axes, trials: Sequence[TrialPoint], higher_is_better: bool) -> None:
    if front := pareto_front(trials, higher_is_better):
        sizes, qualities = zip(*front, strict=True)
        axes.step(
            sizes, qualities, where="post", color=INK, lw=1.3, label="Pareto front", gid="pareto"
        )


def pareto_front(trials: Sequence[TrialPoint], higher_is_better: bool) -> list[tuple[int, float]]:
    """The size and quality of each complete trial that no other beats on both, smallest first."""
    sign = 1 if higher_is_better else -1
    complete = _scored([trial for trial in trials if trial.state == "complete"])
    points = [(trial.params, quality) for trial, quality in complete if trial.params is not None]
    front: list[tuple[int, float]] = []
    for size, quality in sorted(points, key=lambda point: (point[0], -sign * point[1])):
        if not front or sign * quality > sign * front[-1][1]:
            front.append((size, quality))
    return front


def _draw_strip(axes: Axes) -> None:
    """Sets the foot of the chart apart, so that trials there do not seem to have a quality."""
    axes.add_artist(Rectangle((0, 0), 1, _STRIP, transform=axes.transAxes, fc=RULE, zorder=2))
    axes.text(
        1.01, _STRIP / 2, "no score", transform=axes.transAxes, va="center", size=8, color=MUTED
    )


def _kind(trial: TrialPoint, size_limit: int | None) -> str:
    over = size_limit is not None and trial.params is not None and trial.params > size_limit
    return "over the limit" if over and trial.state == "complete" else trial.state


def _scored(trials: Sequence[TrialPoint]) -> list[tuple[TrialPoint, float]]:
    return [(t, t.quality) for t in trials if t.quality is not None and math.isfinite(t.quality)]
