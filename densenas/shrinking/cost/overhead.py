"""What a new form of a layer loses to calls and to traffic, estimated without timing it."""

from densenas.graph.layer import Layer
from densenas.graph.network import Network
from densenas.shrinking.cost.prices import Bilinear, Kernel, LayerShape, mac_prices, time_prices

MOVED_VALUE, CONVOLUTION_CALL, LINEAR_CALL = 24, 12e6, 2e6
"""In eager PyTorch on a CPU, each takes about as long as this many MACs."""

MOST_PENALTY = 30.0
"""So that a move which saves no time is still taken where the budget needs it."""


class Overhead:
    def __init__(self, network: Network, scale: float) -> None:
        """The user's input takes `scale` times the MACs of the tape's."""

        def kernel(layer: Layer, part: Kernel) -> Bilinear:
            call = CONVOLUTION_CALL if layer.is_convolution else LINEAR_CALL
            traffic = MOVED_VALUE * part.positions
            products = part.taps * part.positions
            return Bilinear(call / scale, traffic * layer.groups, traffic, products)

        self._time = time_prices(network, kernel, 2 * MOVED_VALUE, 2 * MOVED_VALUE, 1).layers
        self._multi_adds = mac_prices(network).layers

    def penalty(self, layer: Layer, old: LayerShape, new: LayerShape) -> float:
        """How many times more a move saves in MACs than in time, within bounds."""
        time, multi_adds = self._time[layer.name], self._multi_adds[layer.name]
        gained, promised = time(old) - time(new), multi_adds(old) - multi_adds(new)
        return min(max(promised / gained, 1), MOST_PENALTY) if gained > 0 else MOST_PENALTY
