"""A report's charts: learning curves, shares, size against quality, and a lead over controls."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any

from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.ticker import MaxNLocator

from densenas.viz.canvas import Point, printable
from densenas.viz.figure import COLUMN, REFERENCE, Files, describe, encoded, legend_below, styled
from densenas.viz.style import BLUE, INK, MUTED, ORANGE, OTHERS, short_number

Shares = Mapping[str, Mapping[str, float]]

_STATES = {"cut": "#a3abb8", "pointwise": ORANGE, "full": BLUE, "undecided": BLUE}
_MARKS: dict[str, dict[str, Any]] = {
    "each budget, not retrained": {"marker": ".", "color": "#a3abb8", "ls": "-", "lw": 1.3},
    "not retrained": {"marker": "o", "color": BLUE, "mfc": "white", "ms": 6.5},
    "retrained": {"marker": "o", "color": BLUE, "mec": "white", "ms": 8},
    "dense": {"marker": "D", "color": INK, "mec": "white", "ms": 8},
    "this model": {"marker": "o", "color": ORANGE, "mfc": "none", "ms": 12, "mew": 1.6},
}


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
            axes.axhline(baseline[1], label=printable(baseline[0]), **REFERENCE)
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


def size_chart(
    points: Mapping[str, Sequence[Point]], label: str, baseline: tuple[str, float] | None
) -> Files:
    """`points` has parameters and a quality for the networks of each kind in `_MARKS`."""
    with styled(*COLUMN) as figure:
        axes = figure.subplots()
        for kind, mark in _MARKS.items():
            if points.get(kind):
                sizes, qualities = zip(*sorted(points[kind]), strict=True)
                look: dict[str, Any] = {"ls": "", **mark}
                axes.plot(sizes, qualities, label=kind, **look)
        if baseline is not None:
            axes.axhline(baseline[1], label=printable(baseline[0]), **REFERENCE)
        axes.margins(y=0.14)
        axes.set_xlim(0, 1.08 * max(size for series in points.values() for size, _ in series))
        axes.locator_params(nbins=5)
        axes.xaxis.set_major_formatter(lambda value, _: short_number(value))
        describe(axes, "", "Parameters", label)
        legend_below(figure, columns=2 if points.get("each budget, not retrained") else 3)
        return encoded(figure)


def leads_chart(leads: Mapping[str, tuple[float, Sequence[float] | None]], label: str) -> Files:
    """For each control, the searched genotype's mean lead over it, and an interval if known."""
    with styled(COLUMN[0], 1.1 + 0.32 * len(leads)) as figure:
        axes = figure.subplots()
        axes.axvline(0, color=INK, lw=0.8)
        for row, (mean, interval) in enumerate(leads.values()):
            low, high = interval or (-1, 1)
            colour = BLUE if low > 0 else ORANGE if high < 0 else MUTED
            if interval:
                axes.plot(interval, (row, row), color=colour, lw=1.5, marker="|")
            axes.plot(mean, row, "o", color=colour, ms=5)
        axes.set_yticks(range(len(leads)), [printable(name) for name in leads])
        axes.set_ylim(len(leads) - 0.5, -0.5)
        axes.locator_params("x", nbins=5)
        describe(axes, "", label, "")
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
