"""What is kept of a network so far, in terms of its units and layers."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, Self, get_args

import numpy as np

from densenas.graph.layer import Layer
from densenas.graph.network import Network
from densenas.space.genotype import State

Move = Literal["connection", "width", "heads", "branch", "rank"]
MOVES: tuple[Move, ...] = get_args(Move)


class Bottleneck(NamedTuple):
    rank: int
    split: bool = False
    """The last side of the kernel comes behind the bottleneck, and the others before it."""


@dataclass
class Plan:
    network: Network = field(repr=False)
    keep: np.ndarray
    """For each unit."""
    states: dict[str, tuple[State, ...]] = field(default_factory=dict)
    """For each source of the layers that do not read all in full."""
    ranks: dict[str, Bottleneck] = field(default_factory=dict)
    branches: set[str] = field(default_factory=set)
    """The layers that read nothing, and write only their bias."""

    @classmethod
    def dense(cls, network: Network) -> Self:
        return cls(network, np.ones(network.unit_count, bool))

    def copy(self) -> Self:
        own = {name: getattr(self, name).copy() for name in ("keep", "states", "ranks", "branches")}
        return replace(self, **own)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Plan) or not np.array_equal(self.keep, other.keep):
            return False
        return (self.states, self.ranks, self.branches) == (
            other.states,
            other.ranks,
            other.branches,
        )

    def states_of(self, layer: Layer) -> tuple[State, ...]:
        state: State = "cut" if layer.name in self.branches else "full"
        alike = (state,) * len(layer.sources)
        return alike if state == "cut" else self.states.get(layer.name, alike)

    def reading(self, layer: Layer, state: State) -> np.ndarray:
        """Which input channels belong to a source in `state`, whether kept or not."""
        mask = np.zeros(len(layer.inputs), bool)
        for source, own in zip(layer.sources, self.states_of(layer), strict=True):
            mask[source.span] = own == state
        return mask

    def features(self, layer: Layer) -> np.ndarray:
        """Which features the layer still reads: (taps, channels)."""
        mask = np.tile(self.reading(layer, "full"), (layer.taps, 1))
        mask[layer.taps // 2] |= self.reading(layer, "pointwise")
        return mask & self.keep[layer.inputs]

    def readers(self) -> Counter[str]:
        """For each layer and norm that the output needs, how many live sources it feeds."""
        counts = Counter(self.network.roots)
        waiting = [name for name in counts if name in self.network.layers]
        while waiting:
            for name in self.feeds(self.network.layers[waiting.pop()]):
                counts[name] += 1
                if counts[name] == 1 and name in self.network.layers:
                    waiting.append(name)
        return counts

    def feeds(self, layer: Layer) -> list[str]:
        """What feeds the sources that are not cut, once for each source."""
        pairs = zip(layer.sources, self.states_of(layer), strict=True)
        return [name for source, state in pairs if state != "cut" for name in source.feeds]

    def live_layers(self) -> list[Layer]:
        readers = self.readers()
        return [layer for name, layer in self.network.layers.items() if name in readers]
