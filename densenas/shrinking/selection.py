"""Chooses one option for each junction, over the whole network at once.

It is a knapsack with a twist: a layer that nothing reads any more costs nothing, and neither does
what only it read. As an integer program that is exact, and small enough to solve in a moment.
"""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import dok_array

from densenas.graph.cost import Measure
from densenas.shrinking.options import Option
from densenas.space.genotype import Genotype, State
from densenas.space.wiring import ALWAYS, RESULT, Wiring

# A limit on nodes, unlike one on time, gives the same answer on every machine.
SOLVER_OPTIONS = {"mip_rel_gap": 1e-3, "node_limit": 200}


def smallest(wiring: Wiring, measure: Measure) -> Genotype:
    """The cheapest genotype that there is."""
    options = {}
    for name, junction in wiring.junctions.items():
        least: State = "pointwise" if junction.has_pointwise else "full"
        nothing: dict[str, State] = dict.fromkeys(junction.sources, "cut")
        options[name] = [Option(nothing | {source: least}, 0.0) for source in junction.sources]
    program = Selection(wiring, options, measure)
    found = program.solve(program.costs, np.inf, {"mip_rel_gap": 0})
    assert found is not None
    return found


class Selection:
    """Variables: one for each option (is it chosen?) and for each node (is it alive?)."""

    def __init__(
        self, wiring: Wiring, options: Mapping[str, Sequence[Option]], measure: Measure
    ) -> None:
        self.wiring, self.options, self.measure = wiring, options, measure
        self.choices = [(name, option) for name in options for option in options[name]]
        self._alive = {node: len(self.choices) + i for i, node in enumerate(wiring.flow)}
        costs = [wiring.junction_cost(name, option.states) for name, option in self.choices]
        costs += [wiring.node_cost(node) for node in wiring.flow]
        self._unit = max(1.0, sum(cost[measure] for cost in costs) / 1e7)
        self.costs = np.array([cost[measure] / self._unit for cost in costs])
        self._rules = self._structure()

    def within(self, limit: int) -> Genotype:
        """The genotype that loses least and costs at most `limit`, which must be possible."""
        losses = np.zeros(len(self.costs))
        losses[: len(self.choices)] = [option.loss for _, option in self.choices]
        losses /= np.median(losses[losses > 0]) if losses.any() else 1
        losses -= 1e-6 * self.costs / self.costs.max()  # where nothing is lost, use the budget
        # The solver's tolerance can let it pass the limit by a hair.
        for margin in (0, 1e-5):
            found = self.solve(losses, limit * (1 - margin) / self._unit, SOLVER_OPTIONS)
            if found is not None and self.wiring.cost(found)[self.measure] <= limit:
                return found
        return smallest(self.wiring, self.measure)

    def solve(
        self, objective: np.ndarray, limit: float, options: Mapping[str, float]
    ) -> Genotype | None:
        lowest = np.zeros(len(self.costs))
        lowest[self._alive[RESULT]] = 1
        result = milp(
            objective,
            constraints=[self._rules, LinearConstraint(self.costs, ub=limit)],
            integrality=np.arange(len(self.costs)) < len(self.choices),
            bounds=Bounds(lowest, 1),
            options=dict(options),
        )
        if result.x is None:
            return None
        states = {name: own[0].states for name, own in self.options.items()}
        for (name, option), chosen in zip(self.choices, result.x, strict=False):
            if chosen > 0.5:
                states[name] = option.states
        return self.wiring.genotype(states)

    def _structure(self) -> LinearConstraint:
        """A live junction takes one option, and whatever a live node reads is alive."""
        numbered: dict[str, list[tuple[int, Option]]] = {name: [] for name in self.options}
        for index, (name, option) in enumerate(self.choices):
            numbered[name].append((index, option))
        rows: list[tuple[Hashable, list[int]]] = [
            (self.wiring.nodes[name], [index for index, _ in own]) for name, own in numbered.items()
        ]
        equalities = len(rows)
        for needed, reader, source in self.wiring.flow.edges(keys=True):
            if source == ALWAYS:
                rows.append((needed, [self._alive[reader]]))
            else:
                own = numbered[reader.target]
                rows.append((needed, [i for i, option in own if option.states[source] != "cut"]))
        matrix = dok_array((len(rows), len(self.costs)))
        for row, (node, demands) in enumerate(rows):
            matrix[row, self._alive[node]] = 1
            for demand in demands:
                matrix[row, demand] = -1
        return LinearConstraint(matrix, 0, np.where(np.arange(len(rows)) < equalities, 0, np.inf))
