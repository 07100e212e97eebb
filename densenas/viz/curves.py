"""Charts over training steps: learning curves, and the shares of a search."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle

from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.ticker import MaxNLocator

from densenas.viz.canvas import printable
from densenas.viz.figure import COLUMN, DASHED, Files, describe, encoded, legend_below, styled
from densenas.viz.style import BLUE, INK, MUTED, ORANGE, OTHERS, short_number

Shares = Mapping[str, Mapping[str, float]]

_STATES = {"cut": "#a3abb8", "pointwise": ORANGE, "full": BLUE, "undecided": BLUE}


@dataclass(frozen=True)
class Curve:
    label: str
    points: Sequence[tuple[int, float]]
    """A step and a value each."""
    role: str = "other"
    """`search`, `chosen` for the training that the chart is about, or `other`."""


def curves_chart(
    curves: Sequence[Curve], label: str, baseline: tuple[str, float] | None = None
) -> Files:
    others = cycle(OTHERS)
    with styled(*COLUMN) as figure:
        axes = figure.subplots()
        for curve in curves:
            colour = {"search": "#8b95a5", "chosen": BLUE}.get(curve.role) or next(others)
            marker = "o" if len(curve.points) <= 25 else ""
            steps, values = zip(*curve.points, strict=True)
            name = printable(curve.label)
            (line,) = axes.plot(steps, values, color=colour, marker=marker, ms=3.5, label=name)
            line.set(linewidth=1.7, zorder=3 if curve.role == "chosen" else 2)
        if baseline is not None:
            axes.axhline(baseline[1], color=MUTED, lw=1, ls=DASHED, label=printable(baseline[0]))
        _leave_out_wild_starts(axes, curves, [] if baseline is None else [baseline[1]])
        _over_steps(axes, label)
        legend_below(figure)
        return encoded(figure)


def shares_chart(
    history: Sequence[tuple[int, Shares]], states: Mapping[str, Mapping[str, str]]
) -> Files:
    """Every connection's share over an even one, which puts junctions of any width on one axis."""
    lines: dict[str, list[list[tuple[int, float]]]] = {state: [] for state in _STATES}
    for junction, sources in history[-1][1].items():
        for source in sources if len(sources) > 1 else ():
            line = [(step, shares[junction][source] * len(sources)) for step, shares in history]
            lines[states.get(junction, {}).get(source, "undecided")].append(line)
    few = sum(map(len, lines.values())) <= 60
    with styled(*COLUMN) as figure:
        axes = figure.subplots()
        for state, colour in _STATES.items():
            if segments := lines[state]:
                look = {"linewidth": 1.3 if few else 0.7, "alpha": 0.85 if few else 0.6}
                group = LineCollection(segments, color=colour, label=state, gid=state)
                group.set(**look, linestyle="--" if state == "pointwise" else "-")
                axes.add_collection(group)
        axes.axhline(1, color=INK, lw=0.8)
        axes.autoscale()
        _over_steps(axes, "Share ÷ even share")
        legend_below(figure, columns=3)
        return encoded(figure)


def _over_steps(axes: Axes, label: str) -> None:
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(lambda value, _: short_number(value))
    axes.locator_params("y", nbins=5)
    describe(axes, "", "Step", label)


def _leave_out_wild_starts(axes: Axes, curves: Sequence[Curve], marks: list[float]) -> None:
    """An untrained network can score so badly that all the rest would be one flat line."""
    later = [value for c in curves for step, value in c.points if step and math.isfinite(value)]
    if len(later) < 4:
        return
    low, high = min(later + marks), max(later + marks)
    bottom, top = axes.get_ylim()
    if 0 < high - low < (top - bottom) / 4:
        axes.set_ylim(max(bottom, low - (high - low) / 3), min(top, high + (high - low) / 3))
