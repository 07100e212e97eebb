"""The costs that a budget can be of: how each is estimated, and how it is really measured."""

import math
from abc import ABC, abstractmethod
from typing import Any

from torch import nn

from densenas.deploy.latency import Stopwatch
from densenas.deploy.runtimes.base import Target
from densenas.graph.cost import Measure, count
from densenas.shrinking.apply.original import Original
from densenas.shrinking.budget import Budget
from densenas.shrinking.cost.latency import latency_prices
from densenas.shrinking.cost.overhead import BLOCK, Overhead
from densenas.shrinking.cost.prices import Prices, mac_prices, parameter_prices
from densenas.shrinking.search.plan import Plan


class Meter(ABC):
    """`prices` estimates a plan in the units of `measure`."""

    prices: Prices
    dense: float
    """What the user's model measures."""
    slack: float
    """A result that is this share under its limit has used its budget."""
    overhead: Overhead | None = None
    """For prices that know nothing of time."""

    @abstractmethod
    def measure(self, plan: Plan, network: nn.Module) -> float:
        """`network` is what `plan` makes."""

    @abstractmethod
    def alignment(self, channels: int) -> int:
        """For a layer of so many channels, the number of which its widths stay multiples."""

    @abstractmethod
    def describe(self, amount: float) -> str: ...

    def estimate(self, plan: Plan) -> float:
        return self.prices.scale * self.prices.total(plan)

    def limit(self, budget: str | None) -> float:
        return Budget.parse(budget).limit(self.dense)


class Count(Meter):
    """Parameters, or MACs for `example`."""

    slack = 0.0

    def __init__(
        self, original: Original, example: Any, scale: float, measure: Measure, dense: int
    ) -> None:
        """`example` takes `scale` times the MACs of the tape."""
        self._example, self._measure, self.dense = example, measure, dense
        network = original.network
        self.overhead = Overhead(network, scale or 1)
        self.prices = (parameter_prices if measure == "params" else mac_prices)(network)
        if measure == "multi_adds":
            self.prices.fixed = original.multi_adds - self.prices.total(Plan.dense(network))
            self.prices.scale = scale

    def measure(self, plan: Plan, network: nn.Module) -> float:
        if self._measure == "params":
            return sum(parameter.numel() for parameter in network.parameters())
        return count(network, self._example).multi_adds

    def alignment(self, channels: int) -> int:
        return BLOCK if channels >= BLOCK else 1

    def describe(self, amount: float) -> str:
        share = math.ceil(1000 * amount / self.dense) / 10
        return f"is {amount:.0f} ({share:g}% of the dense network's {self.dense:.0f})"


class EstimatedLatency(Meter):
    """Seconds for `inputs`, by the prices alone: for a caller that times each result itself."""

    slack = 0.05

    def __init__(self, original: Original, target: Target, inputs: Any, dense: float) -> None:
        self.dense, self.prices = dense, latency_prices(original, target, inputs, dense)

    def measure(self, plan: Plan, network: nn.Module) -> float:
        return self.estimate(plan)

    def alignment(self, channels: int) -> int:
        return next((block for block in (16, 8, 4) if channels >= 2 * block), 1)

    def describe(self, amount: float) -> str:
        return f"measures {1000 * amount:.3g}ms ({math.ceil(100 * amount / self.dense)}% of dense)"


class Latency(EstimatedLatency):
    """A network is timed in turns with the original, and its ratio scales `dense`."""

    def __init__(self, original: Original, watch: Stopwatch) -> None:
        super().__init__(original, watch.target, watch.inputs, watch.dense_timing().seconds)
        self._watch = watch

    def measure(self, plan: Plan, network: nn.Module) -> float:
        return self.dense / self._watch.time(network).speed_up
