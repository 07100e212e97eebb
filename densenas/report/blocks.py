"""Each block of a page: its graph, and how the shares of each of its layers moved."""

from collections.abc import Sequence
from dataclasses import dataclass

from densenas.report.contents import Record
from densenas.space.genotype import Genotype
from densenas.viz.blocks import group_junctions, relative, title

MOST_POINTS = 40


@dataclass(frozen=True)
class Connection:
    source: str
    state: str
    share: float | None
    path: str
    """Points for an SVG `polyline`, from 0 to 100 either way."""


@dataclass(frozen=True)
class Block:
    title: str
    layers: dict[str, list[Connection]]


def blocks(genotype: Genotype, history: Sequence[Record]) -> list[Block]:
    """In the order of `each_and_all`."""
    kept = [*history[: -1 : len(history) // MOST_POINTS + 1], *history[-1:]] * (len(history) > 1)
    return [
        Block(title(module), {relative(n, module): _layer(genotype, n, kept) for n in names})
        for module, names in group_junctions(genotype).items()
    ]


def _layer(genotype: Genotype, name: str, history: Sequence[Record]) -> list[Connection]:
    rows = [(record["step"], record["shares"][name]) for record in history]
    top = max((share for _, row in rows for share in row.values()), default=1)
    return [
        Connection(
            source,
            state,
            rows[-1][1][source] if rows else None,
            " ".join(
                f"{100 * step / rows[-1][0]:.0f},{100 - 92 * row[source] / top:.0f}"
                for step, row in rows
            ),
        )
        for source, state in genotype.junctions[name].items()
    ]
