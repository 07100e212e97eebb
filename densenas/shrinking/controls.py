"""Genotypes against which a searched one is judged."""

import math
import random
from collections.abc import Callable
from dataclasses import replace
from itertools import combinations

from torch import Tensor, nn

from densenas.space.changes import Change
from densenas.space.channelwise import shared_parameters
from densenas.space.genotype import STATES, Genotype, States
from densenas.space.junction import Junction
from densenas.space.surgery import narrowed_supernet
from densenas.space.wiring import Wiring

Connection = tuple[str, str]
SWAPS_PER_CONNECTION = 20
"""Enough tries for a wiring to forget where it began."""


def shuffled(supernet: nn.Module, genotype: Genotype, seed: int) -> Genotype:
    """The same states at random places, at exactly the same cost."""
    rng, exchange = random.Random(seed), _Exchange(supernet, genotype)
    for group in exchange.groups:
        for _ in range(SWAPS_PER_CONNECTION * len(group)):
            exchange.swap(rng.choice(group), rng.choice(group))
    return exchange.result()


def ranked_by_alpha(supernet: nn.Module, genotype: Genotype) -> Genotype:
    """The same states, with the richest on the largest gates, at exactly the same cost."""
    exchange = _Exchange(supernet, genotype)
    shares = exchange.wiring.shares()

    def gate(connection: Connection) -> float:
        name, source = connection
        return shares[name][source] * len(shares[name])

    for group in exchange.groups:
        exchange.sort(group, gate)
    return exchange.result()


def rule_of_thumb(wiring: Wiring) -> Genotype:
    """Full from the layer before, pointwise from the rest."""
    junctions: dict[str, States] = {}
    for name, junction in wiring.junctions.items():
        *earlier, last = junction.sources
        junctions[name] = dict.fromkeys(earlier, "pointwise" if junction.has_pointwise else "full")
        junctions[name][last] = "full"
    return wiring.genotype(junctions)


def _parameters(junction: Junction, source: str) -> tuple[int, int]:
    """Of a source that is read in full, and pointwise."""
    share, shared = junction.sources[source] / junction.channels, shared_parameters(junction.steps)
    steps = shared + share * (sum(map(Tensor.numel, junction.steps.parameters())) - shared)
    full = share * junction.layer.weight.numel()
    return round(steps + full), round(steps + full / math.prod(junction.kernel))


class _Exchange:
    """Swaps states between connections that cost the same, if the same layers stay alive."""

    def __init__(self, supernet: nn.Module, genotype: Genotype) -> None:
        self.changes = genotype.changes
        self.wiring = wiring = Wiring(narrowed_supernet(supernet, genotype.changes))
        self.states = {name: dict(states) for name, states in genotype.junctions.items()}
        self._alive = wiring.alive(self.states)
        nothing = {name: dict.fromkeys(row, "cut") for name, row in self.states.items()}
        self._never_dies = wiring.alive(nothing)  # type: ignore[arg-type]
        groups: dict[object, list[Connection]] = {}
        for name in [name for name in self.states if name not in genotype.removed]:
            for source, node in wiring.sources(name).items():
                if node in self._alive:
                    junction = wiring.junctions[name]
                    costs = _parameters(junction, source)
                    # What a source costs in a factorised layer depends on that layer's rank.
                    rank = self.changes.get(f"{name}.layer", Change()).rank
                    kind = costs, junction.has_pointwise, rank and name
                    groups.setdefault(kind, []).append((name, source))
        self.groups = list(groups.values())

    def result(self) -> Genotype:
        return replace(self.wiring.genotype(self.states), changes=self.changes)

    def swap(self, first: Connection, second: Connection) -> bool:
        if self._state(first) == self._state(second):
            return False
        self._exchange(first, second)
        if all(self._may_stand(connection) for connection in (first, second)):
            return True
        self._exchange(first, second)
        return False

    def sort(self, group: list[Connection], key: Callable[[Connection], float]) -> None:
        pairs = list(combinations(sorted(group, key=key, reverse=True), 2))
        swapped = True
        while swapped:
            swapped = False
            for stronger, weaker in pairs:
                if STATES.index(self._state(stronger)) > STATES.index(self._state(weaker)):
                    swapped |= self.swap(stronger, weaker)

    def _state(self, connection: Connection) -> str:
        return self.states[connection[0]][connection[1]]

    def _exchange(self, first: Connection, second: Connection) -> None:
        (a, x), (b, y) = first, second
        self.states[a][x], self.states[b][y] = self.states[b][y], self.states[a][x]

    def _may_stand(self, connection: Connection) -> bool:
        name, source = connection
        if self._state(connection) != "cut":
            return True
        if set(self.states[name].values()) == {"cut"}:
            return False
        node = self.wiring.sources(name)[source]
        return node in self._never_dies or self.wiring.alive(self.states) == self._alive
