"""What every move has: offers, a price, a masked form and surgery."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from torch import Tensor, nn

from densenas.graph.layer import Layer
from densenas.graph.network import DependencyGroup
from densenas.space.genotype import State
from densenas.space.surgery import REPLACEMENTS

if TYPE_CHECKING:
    from densenas.shrinking.cost.prices import Bilinear, Kernel, LayerShape, Prices
    from densenas.shrinking.reconstruct.least_squares import Regression
    from densenas.shrinking.search.greedy import GreedySearch
    from densenas.shrinking.search.plan import Plan

MOVES: dict[str, type[Move]] = {}
"""By name, in their `order`. Defining a subclass of `Move` adds it."""

CUT: State = "cut"
UNALIGNED_PENALTY = 10.0
"""On the loss of a width that is no multiple of the hardware's block. It buys speed with error."""


class Offer(NamedTuple):
    loss: float
    saving: float
    layers: list[Layer]
    """Those whose form it changes. A round changes the form of a layer only once."""
    take: Callable[[], None]


@dataclass(frozen=True)
class MoveOptions:
    """What a search may do, and what it prefers."""

    moves: Mapping[str, float]
    """The moves allowed, each with a factor on its estimated losses."""
    alignment: Callable[[int], int]
    """For a layer of so many channels, the number of which its widths stay multiples."""
    barred: Collection[DependencyGroup | str] = ()
    """Groups that must keep their width, and layers that must keep their form."""
    branches: Collection[str] | None = None
    """The layers that may be dropped from their sums, if not all."""
    trial_loss: Callable[[Plan], float] = lambda _: math.inf
    """Runs a plan unrepaired, for a move that has no estimate. In the unit of the estimates."""


@dataclass(frozen=True)
class Move:
    """The class finds where a move pays. An instance is that move, made in one layer's form."""

    name: ClassVar[str]
    order: ClassVar[int] = 100
    """A layer's moves apply in this order."""
    changes_weights: ClassVar[bool] = True
    """If not, repair and the masked original pass it over."""

    def __init_subclass__(cls) -> None:
        known = sorted((MOVES | {cls.name: cls}).values(), key=lambda move: move.order)
        MOVES.clear()
        MOVES.update({move.name: move for move in known})
        REPLACEMENTS[cls.name] = lambda module, fields: cls(**fields).replacement(module)

    @classmethod
    def offers(cls, search: GreedySearch) -> Iterator[Offer]:
        """The next steps that it could take."""
        raise NotImplementedError

    @classmethod
    def finish_round(cls, search: GreedySearch) -> None:
        """Follows each round of offers."""

    @classmethod
    def exhaust(cls, plan: Plan, prices: Prices, options: MoveOptions) -> None:
        """Takes it as far as it goes, whatever the loss."""
        raise NotImplementedError

    @classmethod
    def is_made(cls, plan: Plan, layer: Layer) -> bool:
        return plan.form(layer).get(cls) is not None

    @classmethod
    def kernels(cls, layer: Layer, whole: Kernel) -> dict[str, Kernel]:
        """Those that it may run in place of the `whole` one. Each is given a price."""
        return {}

    @property
    def kept_tokens(self) -> float:
        """The share of an encoder's tokens that go on behind the layer."""
        return 1

    def price(self, kernels: Mapping[str, Bilinear], shape: LayerShape, before: float) -> float:
        """Of the layer's weights, which cost `before` without this move."""
        return before

    def states(self, before: tuple[State, ...]) -> tuple[State, ...]:
        """How the layer reads each of its sources. What it does not read is masked."""
        return before

    def masked(self, weight: Tensor) -> Tensor:
        """A weight of the original's shape that computes what the new layer will."""
        return weight

    def refit(self, regression: Regression) -> bool:
        """May solve the layer's repair within this form. If not, the solution is `masked`."""
        return False

    def surgery(self, plan: Plan, layer: Layer) -> dict[str, Any]:
        """Fields of the genotype's `Change`. These have `extract` call `replacement`."""
        return {"moves": {self.name: asdict(self)}}

    def replacement(self, module: nn.Module) -> nn.Module:
        raise NotImplementedError
