"""Charts that set networks side by side: size against quality, and a lead over controls."""

from collections.abc import Mapping, Sequence
from typing import Any

from densenas.viz.canvas import Point, printable
from densenas.viz.figure import COLUMN, DASHED, Files, describe, encoded, legend_below, styled
from densenas.viz.style import BLUE, INK, MUTED, ORANGE, short_number

_MARKS: dict[str, dict[str, Any]] = {
    "each budget, not retrained": {"marker": ".", "color": "#a3abb8", "ls": "-", "lw": 1.3},
    "not retrained": {"marker": "o", "color": BLUE, "mfc": "white", "ms": 6.5},
    "retrained": {"marker": "o", "color": BLUE, "mec": "white", "ms": 8},
    "dense": {"marker": "D", "color": INK, "mec": "white", "ms": 8},
    "this model": {"marker": "o", "color": ORANGE, "mfc": "none", "ms": 12, "mew": 1.6},
}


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
            axes.axhline(baseline[1], color=MUTED, lw=1, ls=DASHED, label=printable(baseline[0]))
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
