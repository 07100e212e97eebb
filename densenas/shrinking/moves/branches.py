"""Dropping a residual branch: its last layer leaves its mean as a bias, and the rest falls away."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from densenas.graph.layer import Layer
from densenas.shrinking.cost.prices import Prices
from densenas.shrinking.search.greedy import GreedySearch
from densenas.shrinking.search.move import CUT, Move, MoveOptions, Offer
from densenas.shrinking.search.plan import Form, Plan
from densenas.space.genotype import State


class DroppedBranch(Move):
    """A layer that reads nothing has no price."""

    name, order = "branch", 40

    @staticmethod
    def fits(layer: Layer, options: MoveOptions) -> bool:
        is_branch = layer.is_replaceable and layer.epilogue is not None and layer.epilogue.is_summed
        return is_branch and (options.branches is None or layer.name in options.branches)

    @classmethod
    def drop(cls, plan: Plan, name: str) -> None:
        plan.forms[name] = Form([cls()])

    @classmethod
    def offers(cls, search: GreedySearch) -> Iterator[Offer]:
        for layer in search.open_layers():
            merges = any(move.kept_tokens < 1 for move in search.plan.form(layer))
            if cls.fits(layer, search.options) and not merges:
                saving = search.price(layer) + search.freed(search.plan.feeds(layer))
                loss = search.surgeons[layer].energy * search.surgeons[layer].scale
                yield Offer(loss, saving, [layer], partial(cls.drop, search.plan, layer.name))

    @classmethod
    def exhaust(cls, plan: Plan, prices: Prices, options: MoveOptions) -> None:
        for name, layer in plan.network.layers.items():
            if name not in options.barred and cls.fits(layer, options):
                cls.drop(plan, name)

    def states(self, before: tuple[State, ...]) -> tuple[State, ...]:
        return (CUT,) * len(before)

    def surgery(self, plan: Plan, layer: Layer) -> dict[str, Any]:
        return {"removed": True}
