"""Pruning dense connections: a source of a concatenation is cut, or read through a 1×1 alone."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from densenas.graph.layer import Layer
from densenas.graph.tape import Value
from densenas.shrinking.cost.prices import Bilinear, Kernel, LayerShape, Prices
from densenas.shrinking.importance.brain_surgeon import Surgeon
from densenas.shrinking.search.greedy import GreedySearch
from densenas.shrinking.search.move import CUT, Move, MoveOptions, Offer
from densenas.shrinking.search.plan import Plan
from densenas.space.changes import ranges
from densenas.space.genotype import State


@dataclass(frozen=True)
class Connections(Move):
    name, order = "connection", 10

    sources: tuple[State, ...]

    @classmethod
    def offers(cls, search: GreedySearch) -> Iterator[Offer]:
        plan, everywhere = search.plan, defaultdict[Value, list[Any]](list)
        for layer in (layer for layer in search.open_layers() if layer.can_cut):
            states, shape = plan.states_of(layer), search.shapes[layer]
            losses, kept = _source_losses(layer, search.surgeons[layer]), plan.keep[layer.inputs]
            may_centre = layer.has_pointwise and not shape.form.without(cls)
            for at, (source, state) in enumerate(zip(layer.sources, states, strict=True)):
                if state == "cut":
                    continue
                width, (whole, outer) = int(kept[source.span].sum()), losses[at]
                less = shape._replace(**{state: getattr(shape, state) - width})
                if state == "full" and may_centre:
                    centred = less.but(cls._with(states, at, "pointwise"))
                    centred = centred._replace(pointwise=less.pointwise + width)
                    saving, factor = search.reshaped(layer, centred)
                    take = partial(cls._set, plan, [(layer, at)], "pointwise")
                    yield Offer(factor * outer, saving, [layer], take)
                if less.full + less.pointwise:
                    saving, factor = search.reshaped(layer, less._replace(cut=less.cut + width))
                    everywhere[source.value].append((layer, at, factor * whole, saving))
        for cuts in everywhere.values():
            # Cutting a source from all its readers also saves the layers that write it.
            distinct = len(cuts) > 1 and len({layer for layer, *_ in cuts}) == len(cuts)
            for some in [[cut] for cut in cuts] + ([cuts] if distinct else []):
                places = [(layer, at) for layer, at, *_ in some]
                layers, _, lost, saved = zip(*some, strict=True)
                freed = search.freed(name for one, at in places for name in one.sources[at].feeds)
                take = partial(cls._set, plan, places, "cut")
                yield Offer(sum(lost), freed + sum(saved), list(layers), take)

    @classmethod
    def _with(cls, states: tuple[State, ...], at: int, state: State) -> "Connections":
        return cls((*states[:at], state, *states[at + 1 :]))

    @classmethod
    def _set(cls, plan: Plan, places: list[tuple[Layer, int]], state: State) -> None:
        for layer, at in places:
            plan.make(layer, cls._with(plan.states_of(layer), at, state))

    @classmethod
    def exhaust(cls, plan: Plan, prices: Prices, options: MoveOptions) -> None:
        for layer in plan.network.layers.values():
            if layer.can_cut and layer.name not in options.barred:
                # The earliest source needs the fewest layers.
                made = [s.value.producer.index if s.value.producer else -1 for s in layer.sources]
                least: State = "pointwise" if layer.has_pointwise else "full"
                plan.make(layer, cls._with((CUT,) * len(made), made.index(min(made)), least))

    @classmethod
    def kernels(cls, layer: Layer, whole: Kernel) -> dict[str, Kernel]:
        centre = Kernel(whole.behind, whole.strides, whole.behind, layer.rows)
        return {"centre": centre} if layer.has_pointwise else {}

    def price(self, kernels: Mapping[str, Bilinear], shape: LayerShape, before: float) -> float:
        return before + (shape.pointwise and kernels["centre"](shape.pointwise, shape.outputs))

    def states(self, before: tuple[State, ...]) -> tuple[State, ...]:
        return self.sources

    def surgery(self, plan: Plan, layer: Layer) -> dict[str, Any]:
        given = plan.keep[layer.inputs] & ~(plan.reading(layer, "cut") & bool(layer.join))
        full, pointwise = (plan.reading(layer, state)[given] for state in ("full", "pointwise"))
        return {} if full.all() else {"full": ranges(full), "pointwise": ranges(pointwise)}


def carried_channels(plan: Plan) -> dict[Layer, np.ndarray]:
    """For each layer whose private concatenation loses a source, the channels that remain in it."""
    return {
        layer: plan.keep[layer.inputs] & ~plan.reading(layer, "cut")
        for layer in plan.live_layers()
        if layer.join and Connections.is_made(plan, layer) and "cut" in plan.states_of(layer)
    }


def _source_losses(layer: Layer, surgeon: Surgeon) -> np.ndarray:
    """For each source, the loss of cutting it and that of keeping only its centre tap."""
    if "sources" not in surgeon.cache:
        taps = layer.feature_numbers, np.delete(layer.feature_numbers, layer.taps // 2, 0)
        sets = [some[:, source.span].flatten() for source in layer.sources for some in taps]
        losses = np.zeros(len(sets))
        for size in set(map(len, sets)) - {0}:  # alike sizes together, to pad nothing
            alike = [at for at, features in enumerate(sets) if len(features) == size]
            losses[alike] = surgeon.losses(np.stack([sets[at] for at in alike]))
        surgeon.cache["sources"] = losses.reshape(-1, 2) + 1e-30
    return surgeon.cache["sources"]
