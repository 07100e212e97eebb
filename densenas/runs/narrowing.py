"""A space made narrower or wider, until a genotype of it has a given cost."""

from bisect import bisect_left
from collections.abc import Callable
from typing import Any

from densenas.errors import DenseNASError
from densenas.graph.cost import Measure
from densenas.runs.blueprint import Blueprint
from densenas.space.genotype import Genotype
from densenas.space.wiring import Wiring

WIDTH_OPTIONS = ("channels", "growth", "width")


def fitted_options(
    blueprint: Blueprint, genotype_of: Callable[[Wiring], Genotype], measure: Measure, limit: float
) -> dict[str, Any] | None:
    """The widest options, kept in proportion, that cost at most `limit`. None if there are none."""
    widths = {
        name: value
        for name, value in blueprint.options.items()
        if name in WIDTH_OPTIONS and type(value) is int
    }
    if not widths:
        return None
    widest = max(widths.values())

    def options(width: int) -> dict[str, Any]:
        scaled = {name: max(1, round(value * width / widest)) for name, value in widths.items()}
        return blueprint.options | scaled

    def too_costly(width: int) -> bool:
        try:
            other = blueprint.but(options=options(width))
            wiring = other.wiring(other.supernet())
        except DenseNASError:  # a width that the space refuses
            return width > widest
        return wiring.cost(genotype_of(wiring))[measure] > limit

    width = bisect_left(range(1, 4 * widest + 1), True, key=too_costly)
    return options(width) if width else None
