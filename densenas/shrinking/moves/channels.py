"""Structured pruning of channels and attention heads, by dependency group (Fang et al., 2023).

They change no layer's form: the plan's `keep` masks their units, prices them and slices them out.
"""

import math
from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np

from densenas.graph.layer import Layer, padded
from densenas.graph.network import DependencyGroup
from densenas.shrinking.cost.prices import Prices
from densenas.shrinking.search.greedy import FIXED_PENALTY, GreedySearch
from densenas.shrinking.search.move import UNALIGNED_PENALTY, Move, MoveOptions, Offer
from densenas.shrinking.search.plan import Plan

PARTS = 2
"""A round's units go in this many parts, scored anew for each. More are slower and more exact."""
NORMALISED_PENALTY = 8.0
"""On the loss of narrowing what a LayerNorm averages over, which the estimate cannot see."""


class Width(Move):
    name, order, of_heads = "width", 20, False

    @classmethod
    def _groups(cls, plan: Plan, options: MoveOptions | None = None) -> list[DependencyGroup]:
        barred, groups = options.barred if options else (), plan.network.dependency_groups
        return [group for group in groups if group.is_heads == cls.of_heads and group not in barred]

    @classmethod
    def offers(cls, search: GreedySearch) -> Iterator[Offer]:
        if not (groups := cls._groups(search.plan, search.options)):
            return
        losses = _unit_losses(search)
        savings = search.prices.unit_savings(search.plan, search.shapes)
        steps, unaligned = dict[DependencyGroup, list[np.ndarray]](), dict[DependencyGroup, float]()
        for group in groups:
            if len(kept := _kept(search, group)) < 2:
                continue
            block = search.options.alignment(width := len(group.units) * group.channels)
            if cls.of_heads and width < 2 * block:  # else no head could go
                block = block // 4 or 1
            block //= math.gcd(block, group.channels)
            kept = kept[np.argsort(losses[kept], kind="stable")]
            first = len(kept) % block or block
            if block > 1 and (first == len(kept) or search.overshoots(first * savings[kept[0]])):
                # Units go singly, each priced at no less than the mean of the block that it breaks.
                unaligned[group] = losses[kept[:first]].mean()
                first = block = 1
            ends = range(first, max(first, len(kept) // 4) + 1, block)
            steps[group] = np.split(kept, ends)[:-1]
        together = _joint_losses(search, {group: parts[0] for group, parts in steps.items()})
        for group, parts in steps.items():
            factor = NORMALISED_PENALTY if group.is_normalised else 1
            factor *= UNALIGNED_PENALTY if group in unaligned else 1
            factor *= FIXED_PENALTY if group.is_fixed else 1
            excess = together.get(group, 0) / max(losses[parts[0]].sum(), 1e-300) or 1
            ratio = 0.0
            for units in parts:
                saving = savings[units].sum()
                loss = max(losses[units].sum(), unaligned.get(group, 0)) + 1e-30
                ratio = max(ratio, factor * excess * loss / max(saving, 1e-30))
                take = partial(search.units_to_drop.update, {group: len(units)})
                yield Offer(ratio * saving, saving, [], take)

    @classmethod
    def finish_round(cls, search: GreedySearch) -> None:
        for left in range(PARTS, 0, -1):
            if not +search.units_to_drop:
                break
            losses = _unit_losses(search)
            for group, count in search.units_to_drop.items():
                kept, now = _kept(search, group), math.ceil(count / left)
                search.plan.keep[_cheapest(search, kept, losses, min(now, len(kept) - 1))] = False
                search.units_to_drop[group] -= now
            search.refresh()

    @classmethod
    def exhaust(cls, plan: Plan, prices: Prices, options: MoveOptions) -> None:
        for group in cls._groups(plan, options):
            plan.keep[group.units[1:]] = False

    @classmethod
    def is_made(cls, plan: Plan, layer: Layer) -> bool:
        dropped = set(layer.outputs[~plan.keep[layer.outputs]].tolist())
        return any(not dropped.isdisjoint(group.units.tolist()) for group in cls._groups(plan))


class Heads(Width):
    name, order, of_heads = "heads", 30, True


def _kept(search: GreedySearch, group: DependencyGroup) -> np.ndarray:
    return group.units[search.plan.keep[group.units]]


def _unit_losses(search: GreedySearch) -> np.ndarray:
    losses = np.zeros(len(search.plan.keep))
    for layer, surgeon in search.surgeons.items():
        units, table = layer.features_by_unit
        if len(units) and "units" not in surgeon.cache:
            surgeon.cache["units"] = surgeon.losses(table) * surgeon.scale
        losses[units] += surgeon.cache.get("units", 0)
    return losses


def _joint_losses(
    search: GreedySearch, steps: Mapping[DependencyGroup, np.ndarray]
) -> dict[DependencyGroup, float]:
    """The loss of dropping several units at once, where that is not the sum of their losses."""
    groups = [g for g, units in steps.items() if len(units) > max(1, len(_kept(search, g)) / 16)]
    owners, totals = np.full(len(search.plan.keep), -1), np.zeros(len(groups))
    for number, group in enumerate(groups):
        owners[steps[group]] = number
    for layer, surgeon in search.surgeons.items():
        units, table = layer.features_by_unit
        if len(present := np.setdiff1d(owners[units], [-1])):
            sets = padded([table[owners[units] == number].flatten() for number in present])
            totals[present] += surgeon.losses(sets) * surgeon.scale
    return dict(zip(groups, totals.tolist(), strict=True))


def _cheapest(search: GreedySearch, units: np.ndarray, losses: np.ndarray, n: int) -> np.ndarray:
    """One by one: a unit gets dearer when another that could stand in for it has gone."""
    units = units[np.argsort(losses[units], kind="stable")[: 4 * n]]
    readers = (one for one in search.surgeons if np.isin(units, one.features_by_unit[0]).all())
    if n < 2 or (layer := next(readers, None)) is None:
        return units[:n]
    read, table = layer.features_by_unit
    features = table[np.searchsorted(read, units)]
    centres = features[np.arange(len(units)), (features >= 0).sum(1) // 2]
    overlaps, left, chosen = search.surgeons[layer].overlaps(centres), losses[units] + 1e-30, []
    for _ in range(n):
        chosen.append(at := int(left.argmin()))
        left /= np.maximum(1 - overlaps[at], 1e-3)
        left[at] = np.inf
    return units[chosen]
