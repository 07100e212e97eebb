"""Chooses moves in rounds: each round takes those that lose least for what they save."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from densenas.graph.layer import Layer
from densenas.graph.network import Family
from densenas.graph.tape import Value
from densenas.shrinking.cost.overhead import Overhead
from densenas.shrinking.cost.prices import LayerShape, Prices, shape_of
from densenas.shrinking.importance.brain_surgeon import Sensitivity, Surgeon, padded
from densenas.shrinking.search.options import Leaning, drop_unread_units, move_of
from densenas.shrinking.search.plan import Bottleneck, Plan
from densenas.space.genotype import State

ROUND = 0.04
"""A round saves this share of the present cost, less as the limit comes near."""
PARTS = 2
"""In a round, a family's units go in this many parts, and are scored anew for each."""

UNALIGNED_PENALTY, NORMALISED_PENALTY, FROZEN_PENALTY = 10.0, 8.0, 1e12
"""Factors on the loss of a width that does not suit the hardware, of a move that changes what a
norm averages over, and of one in a frozen layer, which is the last resort."""
SPARE, OVERSHOOT_PENALTY = 0.02, 100.0
"""A move that would leave more than this share of the cost unused has this factor on its loss."""


class Offer(NamedTuple):
    loss: float
    saving: float
    layers: list[Layer]
    """Those whose form it changes. A round changes the form of a layer only once."""
    take: Callable[[], None]


class Chooser:
    def __init__(
        self,
        plan: Plan,
        sensitivities: Mapping[Layer, Sensitivity],
        prices: Prices,
        overhead: Overhead | None,
        leaning: Leaning,
    ) -> None:
        """Goes on from `plan`, at which `sensitivities` were measured."""
        self.plan, self.prices, self.leaning = plan.copy(), prices, leaning
        self.network, self._overhead = plan.network, overhead
        self.surgeons = {layer: Surgeon(own) for layer, own in sensitivities.items()}
        self._tables = {layer: _features_by_unit(layer) for layer in self.surgeons}
        self._unit_losses: dict[Layer, np.ndarray] = {}
        self._source_losses: dict[Layer, np.ndarray] = {}
        self._going: Counter[Family] = Counter()
        self._need, self._spare = math.inf, SPARE * prices.total(plan)
        self._look()

    def rounds(self, limit: float) -> Iterator[float]:
        """Takes moves until the plan is within `limit` or none is left, and yields each cost."""
        while (cost := self.prices.total(self.plan)) > limit:
            yield cost
            self._need = need = cost - limit
            quota = min(need, max(ROUND * cost / 4, min(ROUND * cost, need / 2)))
            offers = [offer for offer in self._offers() if offer.saving > 0]
            if not offers:
                return
            floor = 1e-3 * statistics.median(offer.loss / offer.saving for offer in offers)
            offers.sort(key=lambda own: self._rate(own.loss + floor * own.saving, own.saving))
            before, touched, saved = self.plan.copy(), set[Layer](), 0.0
            for offer in offers:
                if saved >= quota or (saved and saved + offer.saving > need):
                    break
                if touched.isdisjoint(offer.layers):
                    touched.update(offer.layers)
                    offer.take()
                    saved += offer.saving
            self._drop_units()
            self._look()
            assert self.plan != before

    def _overshoots(self, saving: float) -> bool:
        return saving > self._need + self._spare

    def _rate(self, loss: float, saving: float) -> float:
        """What a move saves beyond the need is worth nothing."""
        return (
            loss / min(saving, self._need) * (OVERSHOOT_PENALTY if self._overshoots(saving) else 1)
        )

    def _look(self) -> None:
        """Brings all that follows from the plan up to date."""
        plan = self.plan
        self.readers = plan.readers()
        for layer, surgeon in list(self.surgeons.items()):
            if layer.name not in self.readers or layer.name in plan.branches:
                del self.surgeons[layer]
                plan.ranks.pop(layer.name, None)
            elif surgeon.keep(plan.features(layer).flatten()):
                self._unit_losses.pop(layer, None)
                self._source_losses.pop(layer, None)
        drop_unread_units(plan, self.leaning)
        self.shapes = {layer: shape_of(plan, layer) for layer in plan.live_layers()}
        for layer, shape in self.shapes.items():  # narrowing may have made a bottleneck useless
            price = self.prices.layers[layer.name]
            if shape.rank and price(shape) >= price(shape._replace(rank=None)):
                del plan.ranks[layer.name]
                self.shapes[layer] = shape._replace(rank=None)

    def _offers(self) -> Iterator[Offer]:
        moves = self.leaning.moves
        yield from self._widths()
        forms = [own for own in self.surgeons if own.name not in self.leaning.barred]
        if "connection" in moves:
            yield from self._connections([own for own in forms if own.can_cut])
        for layer in (own for own in forms if own.is_replaceable):
            if "rank" in moves:
                yield from self._ranks(layer)
            if "branch" in moves and self.leaning.may_drop(layer):
                saving = self._price(layer) + self._freed(self.plan.feeds(layer))
                loss = moves["branch"] * self.surgeons[layer].energy * self._scale(layer)
                take = partial(self.plan.branches.add, layer.name)
                yield Offer(loss, saving, [layer], take)

    def _scale(self, layer: Layer) -> float:
        return self.surgeons[layer].sensitivity.scale

    def _price(self, layer: Layer) -> float:
        return self.prices.layers[layer.name](self.shapes[layer])

    def _freed(self, feeds: Iterable[str]) -> float:
        """The cost of the layers that fall away if each of `feeds` loses one reader."""
        lost, waiting, saving = Counter[str](), list(feeds), 0.0
        while waiting:
            lost[name := waiting.pop()] += 1
            if lost[name] == self.readers[name] and (layer := self.network.layers.get(name)):
                saving += self._price(layer) * layer.is_replaceable
                waiting += self.plan.feeds(layer)
        return saving

    def _reshaped(self, layer: Layer, shape: LayerShape) -> tuple[float, float]:
        """What a new shape saves, and the factor on its loss."""
        factor = self._scale(layer) * (FROZEN_PENALTY if layer.is_fixed else 1)
        if self._overhead:
            factor *= self._overhead.penalty(layer, self.shapes[layer], shape)
        return self._price(layer) - self.prices.layers[layer.name](shape), factor

    # Width and heads

    def _kept(self, family: Family) -> np.ndarray:
        return family.units[self.plan.keep[family.units]]

    def _losses_by_unit(self) -> np.ndarray:
        losses = np.zeros(len(self.plan.keep))
        for layer, surgeon in self.surgeons.items():
            units, table = self._tables[layer]
            if len(units) and layer not in self._unit_losses:
                self._unit_losses[layer] = surgeon.losses(table) * self._scale(layer)
            losses[units] += self._unit_losses.get(layer, 0)
        return losses

    def _widths(self) -> Iterator[Offer]:
        moves, steps = self.leaning.moves, dict[Family, list[np.ndarray]]()
        if not moves.keys() & {"width", "heads"}:
            return
        losses = self._losses_by_unit()
        savings = self.prices.unit_savings(self.plan, self.shapes)
        unaligned = dict[Family, float]()
        for family in self.network.families:
            kept = self._kept(family)
            if len(kept) < 2 or family in self.leaning.barred or move_of(family) not in moves:
                continue
            block = self.leaning.alignment(len(family.units) * family.channels)
            block //= math.gcd(block, family.channels)
            kept = kept[np.argsort(losses[kept], kind="stable")]
            first = len(kept) % block or block
            if block > 1 and (first == len(kept) or self._overshoots(first * savings[kept[0]])):
                # Units go singly, each priced at no less than the mean of the block that it breaks.
                unaligned[family] = losses[kept[:first]].mean()
                first = block = 1
            ends = range(first, max(first, len(kept) // 4) + 1, block)
            steps[family] = np.split(kept, ends)[:-1]
        together = self._joint_losses({family: own[0] for family, own in steps.items()})
        for family, own in steps.items():
            factor = moves[move_of(family)] * (NORMALISED_PENALTY if family.is_normalised else 1)
            factor *= UNALIGNED_PENALTY if family in unaligned else 1
            factor *= FROZEN_PENALTY if family.is_frozen else 1
            excess = together.get(family, 0) / max(losses[own[0]].sum(), 1e-300) or 1
            ratio = 0.0
            for units in own:
                saving = savings[units].sum()
                loss = max(losses[units].sum(), unaligned.get(family, 0)) + 1e-30
                ratio = max(ratio, factor * excess * loss / max(saving, 1e-30))
                yield Offer(
                    ratio * saving,
                    saving,
                    [],
                    partial(self._going.update, {family: len(units)}),
                )

    def _joint_losses(self, steps: Mapping[Family, np.ndarray]) -> dict[Family, float]:
        """The loss of dropping several units at once, where that is not the sum of their own."""
        families = [
            own
            for own, units in steps.items()
            if 16 * len(units) > len(self._kept(own)) and len(units) > 1
        ]
        owners, totals = np.full(len(self.plan.keep), -1), np.zeros(len(families))
        for number, family in enumerate(families):
            owners[steps[family]] = number
        for layer, surgeon in self.surgeons.items():
            units, table = self._tables[layer]
            if len(present := np.setdiff1d(owners[units], [-1])):
                sets = padded([table[owners[units] == number].flatten() for number in present])
                totals[present] += surgeon.losses(sets) * self._scale(layer)
        return dict(zip(families, totals.tolist(), strict=True))

    def _drop_units(self) -> None:
        for left in range(PARTS, 0, -1):
            if not +self._going:
                break
            self._look()
            losses = self._losses_by_unit()
            for family, count in self._going.items():
                kept, now = self._kept(family), math.ceil(count / left)
                self.plan.keep[self._cheapest(kept, losses, min(now, len(kept) - 1))] = False
                self._going[family] -= now

    def _cheapest(self, units: np.ndarray, losses: np.ndarray, count: int) -> np.ndarray:
        """One by one: a unit gets dearer when another that could stand in for it has gone."""
        units = units[np.argsort(losses[units], kind="stable")[: 4 * count]]
        if count < 2:
            return units[:count]
        for layer, (read, table) in self._tables.items():
            if layer in self.surgeons and np.isin(units, read).all():
                features = table[np.searchsorted(read, units)]
                centres = features[np.arange(len(units)), (features >= 0).sum(1) // 2]
                overlaps = self.surgeons[layer].overlaps(centres)
                break
        else:
            return units[:count]
        own, chosen = losses[units] + 1e-30, []
        for _ in range(count):
            chosen.append(at := int(own.argmin()))
            own /= np.maximum(1 - overlaps[at], 1e-3)
            own[at] = np.inf
        return units[chosen]

    # Connections

    def _connections(self, layers: list[Layer]) -> Iterator[Offer]:
        factor = self.leaning.moves["connection"]
        everywhere: dict[Value, list[tuple[Layer, int, float, float]]] = defaultdict(list)
        for layer in layers:
            states, shape = self.plan.states_of(layer), self.shapes[layer]
            if layer not in self._source_losses:
                self._source_losses[layer] = _losses_by_source(layer, self.surgeons[layer])
            kept = self.plan.keep[layer.inputs]
            for at, (source, state) in enumerate(zip(layer.sources, states, strict=True)):
                if state == "cut":
                    continue
                width, (whole, outer) = int(kept[source.span].sum()), self._source_losses[layer][at]
                less = shape._replace(**{state: getattr(shape, state) - width})
                if state == "full" and layer.has_pointwise and not shape.rank:
                    saving, own = self._reshaped(
                        layer, less._replace(pointwise=less.pointwise + width)
                    )
                    take = partial(self._set_states, [(layer, at)], "pointwise")
                    yield Offer(factor * own * outer, saving, [layer], take)
                if less.full + less.pointwise:
                    saving, own = self._reshaped(layer, less._replace(cut=less.cut + width))
                    everywhere[source.value].append((layer, at, factor * own * whole, saving))
        for cuts in everywhere.values():
            # Cutting a source from all its readers also saves the layers that write it.
            distinct = len(cuts) > 1 and len({layer for layer, *_ in cuts}) == len(cuts)
            for some in [[cut] for cut in cuts] + ([cuts] if distinct else []):
                places = [(layer, at) for layer, at, *_ in some]
                freed = self._freed(
                    name for layer, at in places for name in layer.sources[at].feeds
                )
                yield Offer(
                    sum(loss for *_, loss, _ in some),
                    freed + sum(saving for *_, saving in some),
                    [layer for layer, _ in places],
                    partial(self._set_states, places, "cut"),
                )

    def _set_states(self, places: list[tuple[Layer, int]], state: State) -> None:
        for layer, at in places:
            old = self.plan.states_of(layer)
            self.plan.states[layer.name] = (*old[:at], state, *old[at + 1 :])

    # Rank

    def _ranks(self, layer: Layer) -> Iterator[Offer]:
        shape, options = self.shapes[layer], []
        for split, tails in self.surgeons[layer].sensitivity.tails.items():
            if shape.pointwise or (shape.rank and shape.rank.split != split):
                continue
            side = layer.kernel[-1] if split else 1
            most = min(shape.outputs * side, shape.full * layer.taps // side, len(tails) - 1)
            most = min(most, shape.rank.rank) if shape.rank else most
            # A runtime pads a bottleneck to its block, and the layer behind it then reads all that.
            block = self.leaning.alignment(len(layer.outputs))
            ranks = [*range((most - 1) // block * block, 0, -block)] or [*range(most - 1, 0, -1)]
            for rank in ranks:
                saving, factor = self._reshaped(layer, shape._replace(rank=Bottleneck(rank, split)))
                factor *= UNALIGNED_PENALTY if rank % block else 1
                loss = self.leaning.moves["rank"] * factor * (tails[rank] - tails[most] + 1e-30)
                if saving > 0:
                    options.append((Bottleneck(rank, split), loss, saving))
        # The lower convex hull, for at most a quarter of the way beyond its first corner.
        lost, saved, floor = 0.0, 0.0, 0.0
        while options:
            best, loss, saving = min(options, key=lambda o: self._rate(o[1] - lost, o[2] - saved))
            take = partial(self._lower_rank, layer, best)
            yield Offer(loss - lost, saving - saved, [] if saved else [layer], take)
            lost, saved, floor = loss, saving, floor or 0.75 * best.rank
            options = [
                o
                for o in options
                if o[0].split == best.split and o[0].rank >= floor and o[2] > saved
            ]

    def _lower_rank(self, layer: Layer, bottleneck: Bottleneck) -> None:
        if "pointwise" not in self.plan.states_of(layer):
            self.plan.ranks[layer.name] = min(
                bottleneck, self.plan.ranks.get(layer.name, bottleneck)
            )


def _features_by_unit(layer: Layer) -> tuple[np.ndarray, np.ndarray]:
    """The units that a layer reads, and the features of each."""
    numbers = np.arange(layer.taps * len(layer.inputs)).reshape(layer.taps, -1)
    order = np.argsort(layer.inputs, kind="stable")
    units, starts = np.unique(layer.inputs[order], return_index=True)
    sets = [numbers[:, own].flatten() for own in np.split(order, starts[1:])]
    free = [own for unit, own in zip(units, sets, strict=True) if unit]
    return units[units > 0], padded(free or [np.arange(0)])[: len(free)]


def _losses_by_source(layer: Layer, surgeon: Surgeon) -> np.ndarray:
    """For each source, the loss of cutting it and that of keeping only its centre tap."""
    numbers = np.arange(layer.taps * len(layer.inputs)).reshape(layer.taps, -1)
    outer = np.delete(numbers, layer.taps // 2, 0)
    sets = [own[:, source.span].flatten() for source in layer.sources for own in (numbers, outer)]
    losses = np.zeros(len(sets))
    for size in {len(own) for own in sets} - {0}:  # alike sizes together, to pad nothing
        alike = [at for at, own in enumerate(sets) if len(own) == size]
        losses[alike] = surgeon.losses(np.stack([sets[at] for at in alike]))
    return losses.reshape(-1, 2) + 1e-30
