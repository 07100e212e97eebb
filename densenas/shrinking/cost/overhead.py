"""What a network loses to calls, traffic and padding, estimated without timing it."""

import math
from functools import partial

from densenas.graph.layer import Layer
from densenas.graph.network import Network
from densenas.shrinking.cost.prices import Bilinear, Kernel, LayerShape, mac_prices, time_prices
from densenas.shrinking.search.plan import Plan

MOVED_VALUE, CONVOLUTION_CALL, LINEAR_CALL = 24, 12e6, 2e6
"""In eager PyTorch on a CPU, each takes about as long as this many MACs."""

MOST_PENALTY = 30.0
"""So that a move which saves no time is still taken where the budget needs it."""

BLOCK = 16
"""A runtime for CPUs pads a convolution's channels to a multiple of this."""


class _Padded(Bilinear):
    def __call__(self, inputs: float, outputs: float) -> float:
        return super().__call__(*(BLOCK * math.ceil(n / BLOCK) for n in (inputs, outputs)))


class Overhead:
    def __init__(self, network: Network, scale: float) -> None:
        """The user's input takes `scale` times the MACs of the tape's."""

        def kernel(layer: Layer, part: Kernel) -> Bilinear:
            call = CONVOLUTION_CALL if layer.is_convolution else LINEAR_CALL
            traffic = MOVED_VALUE * part.positions
            products = part.taps * part.positions
            return Bilinear(call / scale, traffic * layer.groups, traffic, products)

        def padded(layer: Layer, part: Kernel) -> Bilinear:
            is_blocked = layer.is_convolution and layer.groups == 1
            return _Padded(*kernel(layer, part)) if is_blocked else kernel(layer, part)

        priced = partial(
            time_prices, network, per_value=2 * MOVED_VALUE, per_copy=2 * MOVED_VALUE, per_mac=1
        )
        self._time, self._padded_time = priced(kernel).layers, priced(padded)
        self._multi_adds = mac_prices(network).layers

    def time(self, plan: Plan) -> float:
        """In MACs that would take as long."""
        return self._padded_time.total(plan)

    def penalty(self, layer: Layer, old: LayerShape, new: LayerShape) -> float:
        """How many times more a move saves in MACs than in time, within bounds."""
        time, multi_adds = self._time[layer.name], self._multi_adds[layer.name]
        gained, promised = time(old) - time(new), multi_adds(old) - multi_adds(new)
        return min(max(promised / gained, 1), MOST_PENALTY) if gained > 0 else MOST_PENALTY
