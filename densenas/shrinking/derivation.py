"""From a supernet to a smaller network."""

import math
import warnings
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from torch import fx, nn

from densenas.darts.threshold import threshold_states
from densenas.deploy.latency import Stopwatch, Timing
from densenas.errors import DenseNASError
from densenas.graph.cost import Cost, Measure
from densenas.shrinking.budget import Budget
from densenas.shrinking.calibration import Calibration
from densenas.shrinking.options import options
from densenas.shrinking.repair import repaired
from densenas.shrinking.rule import Rule
from densenas.shrinking.selection import Selection, smallest
from densenas.shrinking.sensitivity import sensitivities
from densenas.space.derived import extract
from densenas.space.genotype import Genotype, States
from densenas.space.wiring import Wiring
from densenas.tasks.base import BaseTask

LATENCY_TRIES = 7
LATENCY_SLACK = 0.04
"""A network this little under a budget of latency is close enough."""


@dataclass(frozen=True)
class Derivation:
    """A derived network, with its genotype and its cost beside the dense network's.

    >>> import densenas
    >>> from densenas.search_spaces.asdcn import ASDCN
    >>> supernet = ASDCN(blocks=1, layers=2, channels=4, tail="subpixel")
    >>> found = densenas.derive(supernet, densenas.SuperResolution(), threshold=0.6, repair=False)
    >>> found.genotype.connections, found.dense_cost.params - found.cost.params
    (2, 144)
    """

    model: fx.GraphModule
    genotype: Genotype
    cost: Cost
    dense_cost: Cost
    rule: Rule
    timing: Timing | None = None
    """Measured under a budget of latency."""


class Deriver:
    """Derives any number of networks from one supernet, measuring it only once."""

    def __init__(self, model: nn.Module, task: BaseTask, seed: int = 0) -> None:
        self.task, self.seed = task, seed
        self.wiring = Wiring(model, task.example())
        self.dense_cost = self.wiring.cost(self.wiring.dense())
        self._selections: dict[Measure, Selection] = {}

    def derive(self, rule: Rule) -> Derivation:
        """`rule` must be resolved."""
        genotype, timing = self.choose(rule)
        model = self.network(genotype, repair=rule.repair)
        return Derivation(
            model, genotype, self.wiring.cost(genotype), self.dense_cost, rule, timing
        )

    def choose(self, rule: Rule) -> tuple[Genotype, Timing | None]:
        timing, shares = None, self.wiring.shares()
        if rule.threshold is not None:
            genotype = self.wiring.genotype(threshold_states(shares, rule.threshold))
        elif rule.cost == "latency":
            genotype, timing = self._within_latency(rule)
        else:
            limit = Budget.parse(rule.budget).limit(self.dense_cost[rule.measure])
            genotype = self._within(limit, rule.measure)
        return replace(genotype, shares=shares), timing

    def network(self, genotype: Genotype, *, repair: bool) -> fx.GraphModule:
        if repair and genotype != self.wiring.dense():
            return extract(repaired(self.wiring, genotype, self._batches), genotype)
        return extract(self.wiring.module, genotype)

    @cached_property
    def _batches(self) -> Calibration:
        return Calibration(self.wiring.module, self.task, self.seed)

    def _within(self, limit: float, measure: Measure) -> Genotype:
        if limit >= self.dense_cost[measure]:
            return self.wiring.dense()
        if measure not in self._selections:

            def cost(name: str, states: States) -> int:
                return self.wiring.junction_cost(name, states)[measure]

            found = {
                name: options(self.wiring.junctions[name], sensitivity, partial(cost, name))
                for name, sensitivity in sensitivities(self.wiring, self._batches)
            }
            self._selections[measure] = Selection(self.wiring, found, measure)
        return self._selections[measure].within(math.floor(limit))

    def _within_latency(self, rule: Rule) -> tuple[Genotype, Timing]:
        """Homes in on the budget of multiply-adds whose network measures just fast enough."""
        budget, dense = Budget.parse(rule.budget), self.wiring.dense()
        network = partial(self.network, repair=False)
        watch = Stopwatch(network(dense), self.task.example(), rule.runtime, rule.input_size)

        def excess(timing: Timing) -> float:
            return timing.seconds / budget.limit(timing.dense_seconds) - 1

        whole = watch.dense_timing()
        if excess(whole) <= 0:
            return dense, whole
        best = smallest(self.wiring, "multi_adds")
        timing = watch.time(network(best))
        if excess(timing) > 0:
            raise DenseNASError(
                f"No genotype meets the {rule}. The smallest possible budget measures "
                f"{timing.seconds * 1000:.3g}ms ({math.ceil(100 / timing.speed_up)}% of dense)."
            )
        low, high = self.wiring.cost(best).multi_adds, self.dense_cost.multi_adds
        over = excess(whole)
        for _ in range(LATENCY_TRIES):
            under = excess(timing)
            if under >= -LATENCY_SLACK:
                break
            step = (-LATENCY_SLACK / 2 - under) / (over - under)
            middle = round(low + min(max(step, 0.2), 0.8) * (high - low))
            candidate = self._within(middle, "multi_adds")
            measured = watch.time(network(candidate))
            if excess(measured) <= 0:
                low, best, timing = middle, candidate, measured
            else:
                high, over = middle, excess(measured)
        return best, timing


def derive(model: nn.Module, task: BaseTask, *, seed: int = 0, **rule: Any) -> Derivation:
    """A smaller network of plain layers from a searched supernet, or a trained and relaxed model.

    `model` is left as it is. Give `budget="33%"` or `threshold=0.1`. With neither the threshold
    is 0.1, unless a junction has ten or more sources: then the budget is 50%, with a warning.

    Args:
        rule: the keys of a configuration's `derive` group: also `cost` and `repair`.

    >>> import densenas
    >>> from densenas.search_spaces.asdcn import ASDCN
    >>> supernet = ASDCN(blocks=1, layers=3, channels=8, tail="subpixel")
    >>> task = densenas.SuperResolution()
    >>> small = densenas.derive(supernet, task, budget="50%")
    >>> small.cost.params <= small.dense_cost.params / 2
    True
    """
    asked = Rule(**rule)
    deriver = Deriver(model, task, seed)
    resolved, notes = asked.resolved(deriver.wiring)
    found = deriver.derive(resolved)
    if asked != resolved and found.cost == found.dense_cost:
        notes.append('The default threshold cut nothing. Search first, or give budget="50%".')
    for note in notes:
        warnings.warn(note, stacklevel=2)
    return found
