"""What is kept of a network so far: its units, and the form of each layer."""

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Self, TypeVar

import numpy as np

from densenas.graph.layer import Layer
from densenas.graph.network import Network
from densenas.shrinking.search.move import Move
from densenas.space.genotype import State

M = TypeVar("M", bound=Move)


class Form(tuple[Move, ...]):
    """The moves made in one layer, at most one of each kind. Empty for the original layer."""

    def get(self, kind: type[M]) -> M | None:
        return next((move for move in self if isinstance(move, kind)), None)

    def without(self, kind: type[Move]) -> "Form":
        return Form(move for move in self if not isinstance(move, kind))

    def but(self, new: Move) -> "Form":
        return Form(sorted([*self.without(type(new)), new], key=lambda move: move.order))


@dataclass(eq=False)
class Plan:
    network: Network = field(repr=False)
    keep: np.ndarray
    """For each unit."""
    forms: dict[str, Form] = field(default_factory=dict)
    """By path, those that are not empty."""

    @classmethod
    def dense(cls, network: Network) -> Self:
        return cls(network, np.ones(network.unit_count, bool))

    def copy(self) -> Self:
        return replace(self, keep=self.keep.copy(), forms=self.forms.copy())

    def __eq__(self, other: object) -> bool:
        same_units = isinstance(other, Plan) and np.array_equal(self.keep, other.keep)
        return same_units and self.forms == other.forms  # type: ignore[attr-defined]

    def form(self, layer: Layer) -> Form:
        return self.forms.get(layer.name, Form())

    def make(self, layer: Layer, move: Move) -> None:
        self.forms[layer.name] = self.form(layer).but(move)

    def undo(self, layer: Layer, kind: type[Move]) -> None:
        if form := self.forms.pop(layer.name, Form()).without(kind):
            self.forms[layer.name] = form

    def states_of(self, layer: Layer) -> tuple[State, ...]:
        states: tuple[State, ...] = tuple("full" for _ in layer.sources)
        for move in self.form(layer):
            states = move.states(states)
        return states

    def reads_nothing(self, layer: Layer) -> bool:
        return set(self.states_of(layer)) == {"cut"}

    def reading(self, layer: Layer, state: State) -> np.ndarray:
        """Which input channels belong to a source in `state`, whether kept or not."""
        mask = np.zeros(len(layer.inputs), bool)
        for source, actual in zip(layer.sources, self.states_of(layer), strict=True):
            mask[source.span] = actual == state
        return mask

    def features(self, layer: Layer) -> np.ndarray:
        """Which features the layer still reads: (taps, channels)."""
        mask = np.tile(self.reading(layer, "full"), (layer.taps, 1))
        mask[layer.taps // 2] |= self.reading(layer, "pointwise")
        return mask & self.keep[layer.inputs]

    def changes(self, layer: Layer) -> bool:
        """Whether the channels that the layer still writes would be computed otherwise."""
        is_changed = any(move.changes_weights for move in self.form(layer))
        return is_changed or not self.keep[layer.inputs].all()

    def token_shares(self) -> np.ndarray:
        """How many of the encoder's tokens there are before its first site, and after each."""
        sites = self.network.encoder.sites if self.network.encoder else []
        return np.cumprod([1, *(math.prod(m.kept_tokens for m in self.form(x)) for x in sites)])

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

    def drop_unread_units(self, barred: Collection[object]) -> None:
        """The channels of layers that nothing reads go, but for one: no tensor may be empty."""
        used = np.zeros(len(self.keep), bool)
        for layer in self.live_layers():
            used[layer.outputs] = True
            used[layer.inputs[self.features(layer).any(0)]] = True
        for group in self.network.dependency_groups:
            if group not in barred and not used[group.units].any():
                self.keep[group.units[self.keep[group.units]][1:]] = False
