"""Charts of size or speed against quality, which are saved as files."""

import math
from collections.abc import Sequence
from pathlib import Path

from densenas.viz.figure import REFERENCE, chart, describe, note
from densenas.viz.style import BLUE, INK, MUTED, short_number


def front_chart(
    out: Path,
    points: Sequence[tuple[float, float]],
    dense: tuple[float, float],
    *,
    cost_label: str,
    metric_label: str,
) -> None:
    """Draws `points` and `dense`, each a cost and a quality, as .svg, .png or .pdf."""
    front = sorted({point for point in points if all(map(math.isfinite, point))})
    with chart(out, 7.5, 4.6) as figure:
        axes = figure.subplots()
        axes.axhline(dense[1], **REFERENCE)
        costs, qualities = [cost for cost, _ in front], [quality for _, quality in front]
        axes.plot(costs, qualities, "o-", color=BLUE, mec="white", ms=8, lw=2, gid="front")
        axes.plot(*dense, "D", color=INK, mec="white", ms=9, gid="dense")
        # Labels go on the side of the curve that is away from the dense network's line.
        side = 1 if front and front[0][1] > dense[1] else -1
        labelled = -math.inf
        for cost, quality in front:
            if dense[0] > 0 and cost != dense[0] and cost - labelled > 0.045 * dense[0]:
                note(axes, f"{cost / dense[0]:.0%}", (cost, quality), (9, 13 * side), BLUE)
                labelled = cost
        note(axes, "dense", dense, (0, -14 * side), INK)
        axes.margins(0.06, 0.12)
        axes.set_xlim(left=0)
        axes.xaxis.set_major_formatter(lambda value, _: short_number(value))
        describe(axes, "Quality at each size", cost_label, metric_label)


def speed_chart(
    out: Path,
    points: Sequence[tuple[str, float, float, float]],
    chosen: int,
    limit: float,
    labels: tuple[str, str],
) -> None:
    """Draws `points`: each a name, a speed, a loss and the end of that loss's interval."""
    top = 2.5 * limit or 1.0  # One ruined candidate would flatten all the others.
    with chart(out, 9.5, 4.6) as figure:
        axes = figure.subplots()
        axes.axhline(limit, label="max_drop", gid="limit", **REFERENCE)
        for number, (name, speed, loss, bound) in enumerate(points):
            colour = BLUE if number == chosen else INK if bound <= limit else MUTED
            low, high = (min(top, x) for x in (loss, bound))
            label = f"{number + 1}: {name}" + " (written)" * (number == chosen)
            label += f", drop {loss:.2g}" * (not loss < top)
            axes.plot([speed, speed], [low, high], color=colour, lw=1)
            axes.plot(speed, low, "o" if loss < top else "^", color=colour, ms=7, label=label)
            note(axes, str(number + 1), (speed, low), (10 if number % 2 else -10, 0), colour)
        axes.margins(0.06, 0.08)
        describe(axes, "Each candidate, with the end of its 90% interval", *labels)
        figure.legend(loc="outside right center")
