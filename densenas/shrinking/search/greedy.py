"""Greedy choice of moves: each round takes the offers that lose least for what they save."""

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from densenas.graph.layer import Layer
from densenas.graph.network import DependencyGroup
from densenas.shrinking.cost.overhead import Overhead
from densenas.shrinking.cost.prices import LayerShape, Prices, shape_of
from densenas.shrinking.importance.brain_surgeon import Sensitivity, Surgeon
from densenas.shrinking.search.move import MOVES, MoveOptions, Offer
from densenas.shrinking.search.plan import Plan

ROUND = 0.04
"""A round saves at most this share of the cost. Larger rounds are quicker, on staler estimates."""
FIXED_PENALTY = 100.0
"""On the loss of a move in a layer that cannot be refitted, such as a tied one. The estimate
assumes a refit. Much more would spare that layer by destroying the others."""
SPARE, OVERSHOOT_PENALTY = 0.02, 100.0
"""A move that would leave more than this share of the cost unused has this factor on its loss."""
DEEP_CUT = 0.4
"""Under this share of the cost, `SPARE` is of the limit: it would be much of a small budget."""


class GreedySearch:
    def __init__(
        self,
        plan: Plan,
        sensitivities: Mapping[Layer, Sensitivity],
        prices: Prices,
        overhead: Overhead | None,
        options: MoveOptions,
    ) -> None:
        """Goes on from `plan`, at which `sensitivities` were measured."""
        self.plan, self.prices, self.options = plan.copy(), prices, options
        self.network, self._overhead = plan.network, overhead
        self.surgeons = {layer: Surgeon(found) for layer, found in sensitivities.items()}
        """For the layers that still read something, and are read."""
        self.units_to_drop = Counter[DependencyGroup]()
        """An offer says how many go. The end of its round says which."""
        self._need, self._spare, self._whole = math.inf, 0.0, prices.total(plan)
        self.refresh()

    def rounds(self, limit: float) -> Iterator[float]:
        """Takes moves until the plan is within `limit` or none is left, and yields each cost."""
        while (cost := self.prices.total(self.plan)) > limit:
            yield cost
            self._need = need = cost - limit
            self._spare = SPARE * (limit if limit < DEEP_CUT * self._whole else self._whole)
            quota = min(need, max(ROUND * cost / 4, min(ROUND * cost, need / 2)))
            if not (offers := [offer for offer in self._offers() if offer.saving > 0]):
                return
            floor = 1e-3 * statistics.median(offer.loss / offer.saving for offer in offers)
            offers.sort(key=lambda one: self.rate(one.loss + floor * one.saving, one.saving))
            before, touched, saved = self.plan.copy(), set[Layer](), 0.0
            for offer in offers:
                if saved >= quota or (saved and saved + offer.saving > need):
                    break
                if touched.isdisjoint(offer.layers):
                    touched.update(offer.layers)
                    offer.take()
                    saved += offer.saving
            self.refresh()
            for name in self.options.moves:
                MOVES[name].finish_round(self)
            assert self.plan != before

    def _offers(self) -> Iterator[Offer]:
        for name, factor in self.options.moves.items():
            yield from (one._replace(loss=factor * one.loss) for one in MOVES[name].offers(self))

    def refresh(self) -> None:
        """Brings all that follows from the plan up to date."""
        plan = self.plan
        self.readers = plan.readers()
        for layer, surgeon in list(self.surgeons.items()):
            if layer.name not in self.readers or plan.reads_nothing(layer):
                del self.surgeons[layer]
            else:
                surgeon.keep(plan.features(layer).flatten())
        plan.drop_unread_units(self.options.barred)
        self.shapes = {layer: shape_of(plan, layer) for layer in plan.live_layers()}

    def open_layers(self) -> list[Layer]:
        """Those whose form may change."""
        return [layer for layer in self.surgeons if layer.name not in self.options.barred]

    def overshoots(self, saving: float) -> bool:
        return saving > self._need + self._spare

    def rate(self, loss: float, saving: float) -> float:
        """What a move saves beyond the need is worth nothing."""
        penalty = OVERSHOOT_PENALTY if self.overshoots(saving) else 1
        return loss / min(saving, self._need) * penalty

    def price(self, layer: Layer) -> float:
        return self.prices.layers[layer.name](self.shapes[layer])

    def freed(self, feeds: Iterable[str]) -> float:
        """The cost of the layers that fall away if each of `feeds` loses one reader."""
        lost, waiting, saving = Counter[str](), list(feeds), 0.0
        while waiting:
            lost[name := waiting.pop()] += 1
            if lost[name] == self.readers[name] and (layer := self.network.layers.get(name)):
                saving += self.price(layer) * layer.is_replaceable
                waiting += self.plan.feeds(layer)
        return saving

    def reshaped(self, layer: Layer, shape: LayerShape) -> tuple[float, float]:
        """What a new shape saves, and the factor on its loss."""
        factor = self.surgeons[layer].scale * (FIXED_PENALTY if layer.is_fixed else 1)
        if self._overhead:
            factor *= self._overhead.penalty(layer, self.shapes[layer], shape)
        return self.price(layer) - self.prices.layers[layer.name](shape), factor
