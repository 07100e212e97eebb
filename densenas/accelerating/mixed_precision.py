"""Which nodes of a graph run in 8 bits, and in which form: by measured time and quality."""

import bisect
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

from densenas.accelerating.bench import Bench
from densenas.deploy.latency import CLEARLY
from densenas.deploy.quantising.integer_nodes import is_stem
from densenas.deploy.quantising.operators import ACTIVATING, MOVING
from densenas.deploy.quantising.quantiser import Quantiser, Recipe
from densenas.shrinking.search.floor import Assessment, QualityFloor

SENSITIVITY_SECONDS = 25
"""After this, nodes that have not been told apart are kept in float or rounded together."""

AS_FAST = 0.99
"""Of the speed. Several changes are each allowed this, so it is tighter than `CLEARLY`."""

NEGLIGIBLE = 0.015
"""A run of nodes that causes less than this share of the loss is not divided further."""


class PrecisionSearch:
    def __init__(
        self,
        quantiser: Quantiser,
        bench: Bench,
        floor: QualityFloor,
        report: Callable[[str, int, int], None],
    ) -> None:
        self.quantiser, self._bench, self._floor, self._report = quantiser, bench, floor, report
        self.estimate = cache(self._estimate)
        self._most_loss = math.inf

    @cached_property
    def fastest(self) -> Recipe:
        """Whatever it loses. Of two forms that are as fast, the closer to the original."""
        best = Recipe(dynamic=True, round_outputs=self._bench.runtime.rounds_outputs)
        graph, changes = self.quantiser.written(best), list(self._changes())
        for step, change in enumerate(changes):
            self._report("time", step, len(changes))
            change["float_nodes"] = best.float_nodes.union(change.get("float_nodes", ()))
            other = self.quantiser.written(recipe := replace(best, **change))
            ratio = self._bench.speed_up(other, over=graph)
            if ratio > CLEARLY or (ratio > AS_FAST and self._loss(other) < self._loss(graph)):
                best, graph = recipe, other
        self._report("time", 1, 1)
        return best

    def within(self, bound: float) -> Recipe | None:
        """The fastest recipe found that is estimated to lose at most `bound`."""
        if self._suffices(self.fastest, bound):
            return self.fastest
        # Single nodes in float cost conversions. A whole start in float costs only one.
        orders = self._by_sensitivity, [[name] for name in self.quantiser.layers]
        found = [recipe for order in orders if (recipe := self._fewest_in_float(order, bound))]
        return max(
            found, key=lambda r: self._bench.speed_up(self.quantiser.written(r)), default=None
        )

    def reject(self, recipe: Recipe, allowed: float) -> None:
        """Its confirmation failed, and only the share `allowed` of its drop would have passed.

        Later recipes must have that share of its loss. To aim at a smaller bound would overshoot,
        since part of an interval does not shrink with the loss.
        """
        self._most_loss = 0.9 * allowed * self._fidelity_loss(recipe)

    def _changes(self) -> Iterator[dict[str, Any]]:
        layers, nodes = self.quantiser.layers, self.quantiser.nodes
        convolutions = [name for name, layer in layers.items() if layer.is_convolution]
        # A lone head stays dynamic: it has one row a sample, too few to tell a fixed range by.
        if len(layers) - len(convolutions) > 1 or not convolutions:
            yield {"dynamic": False}
        if ACTIVATING & {nodes[name].op_type for name in self.quantiser.integer_nodes(Recipe())}:
            yield {"float_activations": True}
        if any(is_stem(layers[name]) for name in convolutions):
            yield {"space_to_depth": True}
        # The first layers have few channels, which suits integer kernels least.
        for count in range(1, min(3, len(convolutions))):
            yield {"float_nodes": convolutions[:count]}
        # The last ones would round what is converted to float at once.
        if 0 < len(last := self.quantiser.last_convolutions()) < len(convolutions):
            yield {"float_nodes": last}

    def _fewest_in_float(self, order: list[list[str]], bound: float) -> Recipe | None:
        """With as few of `order` in float as will do."""

        def recipe(count: int) -> Recipe:
            kept = self.fastest.float_nodes.union(*order[:count])
            return replace(self.fastest, float_nodes=kept)

        counts = range(len(order))
        count = bisect.bisect(counts, False, 1, key=lambda n: self._suffices(recipe(n), bound))
        return recipe(count) if count < len(order) else None

    def _suffices(self, recipe: Recipe, bound: float) -> bool:
        is_within = self.estimate(recipe).bound <= bound
        return is_within and self._fidelity_loss(recipe) < self._most_loss

    def _fidelity_loss(self, recipe: Recipe) -> float:
        fidelity = self.estimate(recipe).fidelity
        return fidelity.loss if fidelity else 0.0

    @cached_property
    def _by_sensitivity(self) -> list[list[str]]:
        """Runs of nodes, by the loss that they cause alone over the time that they save.

        The run that loses most is halved again and again, so few trials find the few that matter.
        """
        quantiser, deadline = self.quantiser, time.monotonic() + SENSITIVITY_SECONDS
        names = quantiser.integer_nodes(self.fastest)
        names = [name for name in names if quantiser.nodes[name].op_type not in MOVING | ACTIVATING]

        def loss(run: tuple[str, ...]) -> float:
            return self._loss(quantiser.written(self.fastest, only=run))

        losses = {tuple(names): loss(tuple(names))}
        while (left := deadline - time.monotonic()) > 0:
            self._report("sensitivity", int(SENSITIVITY_SECONDS - left), SENSITIVITY_SECONDS)
            worst = max((run for run in losses if len(run) > 1), key=losses.__getitem__, default=())
            if not worst or losses[worst] < NEGLIGIBLE * sum(losses.values()):
                break
            del losses[worst]
            middle = len(worst) // 2
            losses |= {run: loss(run) for run in (worst[:middle], worst[middle:])}
        self._report("sensitivity", 1, 1)
        harm = {run: lost / (1 + sum(map(quantiser.gain, run))) for run, lost in losses.items()}
        return [list(run) for run in sorted(harm, key=harm.__getitem__, reverse=True)]

    def _estimate(self, recipe: Recipe) -> Assessment:
        self._report("judge", 0, 1)
        return self._floor.estimate(self._bench.as_module(self.quantiser.written(recipe)))

    def _loss(self, graph: bytes) -> float:
        return self._floor.loss(self._bench.as_module(graph))
