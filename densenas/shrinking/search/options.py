"""Which moves are allowed, and the smallest network that they lead to."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import numpy as np

from densenas.graph.layer import Layer
from densenas.graph.network import Family
from densenas.shrinking.cost.prices import Prices, shape_of
from densenas.shrinking.search.plan import Bottleneck, Move, Plan
from densenas.space.genotype import State


@dataclass(frozen=True)
class Leaning:
    """What a chooser may do, and what it prefers."""

    moves: Mapping[Move, float]
    """The moves allowed, each with a factor on its estimated losses."""
    alignment: Callable[[int], int]
    """For a layer of so many channels, the number of which its widths stay multiples."""
    barred: Collection[Family | str] = ()
    """Families that must keep their width, and layers that must keep their form."""
    branches: Collection[str] | None = None
    """The layers that may be dropped from their sums, if not all."""

    def may_drop(self, layer: Layer) -> bool:
        is_branch = layer.is_replaceable and layer.sequel is not None and layer.sequel.is_summed
        return is_branch and (self.branches is None or layer.name in self.branches)


def smallest(dense: Plan, prices: Prices, leaning: Leaning) -> Plan:
    """Every move that is allowed, taken as far as it goes."""
    plan, moves = dense.copy(), leaning.moves
    for family in plan.network.families:
        if family not in leaning.barred and move_of(family) in moves:
            plan.keep[family.units[1:]] = False
    layers = [own for own in plan.network.layers.values() if own.name not in leaning.barred]
    for layer in layers:
        if "branch" in moves and leaning.may_drop(layer):
            plan.branches.add(layer.name)
        elif "connection" in moves and layer.can_cut:
            # The earliest source needs the fewest layers.
            made = [own.value.producer.index if own.value.producer else -1 for own in layer.sources]
            least: State = "pointwise" if layer.has_pointwise else "full"
            first = made.index(min(made))
            plan.states[layer.name] = tuple(
                least if at == first else "cut" for at in range(len(made))
            )
    drop_unread_units(plan, leaning)
    for layer in plan.live_layers():
        shape, price = shape_of(plan, layer), prices.layers[layer.name]
        may_factorise = "rank" in moves and layer.is_replaceable and layer in layers
        if may_factorise and shape.full:
            options = [None, Bottleneck(1), *[Bottleneck(1, True)] * layer.may_split]
            if least_rank := min(options, key=lambda own: price(shape._replace(rank=own))):
                plan.ranks[layer.name] = least_rank
    return plan


def drop_unread_units(plan: Plan, leaning: Leaning) -> None:
    """The channels of layers that nothing reads go, but for one: no tensor may be empty."""
    used = np.zeros(len(plan.keep), bool)
    for layer in plan.live_layers():
        used[layer.outputs] = True
        used[layer.inputs[plan.features(layer).any(0)]] = True
    for family in plan.network.families:
        if family not in leaning.barred and not used[family.units].any():
            plan.keep[family.units[plan.keep[family.units]][1:]] = False


def move_of(family: Family) -> Move:
    return "heads" if family.is_heads else "width"
