"""What a plan costs, and what each of its moves would save."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from torch import nn

from densenas.graph.layer import Layer
from densenas.graph.network import Network
from densenas.graph.tape import Op, Value
from densenas.shrinking.search.plan import Bottleneck, Plan

_FREE = {"view", "permute", "transpose", "expand", "unsqueeze", "squeeze", "flatten", "unbind"}


class Bilinear(NamedTuple):
    """The cost of one layer by its numbers of input and output channels."""

    fixed: float = 0.0
    per_input: float = 0.0
    per_output: float = 0.0
    per_pair: float = 0.0

    def __call__(self, inputs: float, outputs: float) -> float:
        linear = self.per_input * inputs + self.per_output * outputs
        return self.fixed + linear + self.per_pair * inputs * outputs if inputs else 0.0


class LayerShape(NamedTuple):
    full: int
    """Input channels of a group that are read through the whole kernel."""
    pointwise: int
    cut: int
    outputs: int
    rank: Bottleneck | None


@dataclass(frozen=True)
class LayerPrice:
    parts: Mapping[str, Bilinear]
    """By the names of `parts_of`."""
    carrying: float = 0.0
    """For each channel that passes the concatenation and the steps that only this layer reads."""
    slicing: float = 0.0
    """For each channel that is copied out of the input, because the layer does not read it all."""
    drops_cuts: bool = False

    def __call__(self, shape: LayerShape) -> float:
        slices = (shape.full and shape.pointwise) or (shape.cut and not self.drops_cuts)
        each = self.carrying + (self.slicing if slices else 0)
        return self.of_weights(shape) + each * (shape.full + shape.pointwise)

    def of_weights(self, shape: LayerShape) -> float:
        full, pointwise, _, outputs, bottleneck = shape
        if bottleneck is None:
            total = self.parts["whole"](full, outputs)
            return total + self.parts["centre"](pointwise, outputs) if pointwise else total
        first, second = ("front", "side") if bottleneck.split else ("whole", "point")
        return self.parts[first](full, bottleneck.rank) + self.parts[second](
            bottleneck.rank, outputs
        )


class Part(NamedTuple):
    """A convolution that a layer may become, or become in part."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    behind: tuple[int, ...]
    """The strides of what comes before it."""
    positions: int
    """How many multiply-adds each of its weights takes part in, on the tape."""

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)


def parts_of(layer: Layer) -> dict[str, Part]:
    """The layer, its centre tap, the 1×1 behind a bottleneck, and the halves of a split one."""
    ones, kernel = (1,) * len(layer.kernel), layer.kernel
    strides = tuple(stride for stride, _, _ in layer.geometry()) if kernel else ()
    parts = {"whole": Part(kernel, strides, ones, layer.positions)}
    if layer.has_pointwise:
        parts["centre"] = Part(ones, strides, ones, layer.rows)
    if layer.is_replaceable:
        parts["point"] = Part(ones, ones, strides, layer.rows)
    if layer.may_split:
        ends = [(op.activations[0].shape[-1], op.outputs[0].shape) for op in layer.calls]
        rows = sum(last * math.prod(output[:-1]) for last, output in ends) // len(layer.outputs)
        parts["front"] = Part((*kernel[:-1], 1), (*strides[:-1], 1), ones, rows)
        parts["side"] = Part(
            (*ones[1:], kernel[-1]), (*ones[1:], strides[-1]), parts["front"].strides, layer.rows
        )
    return parts


def _by_part(layer: Layer, price: Callable[[Part], Bilinear]) -> dict[str, Bilinear]:
    return {name: price(part) for name, part in parts_of(layer).items()}


def shape_of(plan: Plan, layer: Layer) -> LayerShape:
    kept, outputs = plan.keep[layer.inputs], int(plan.keep[layer.outputs].sum())
    counts = {"full": 0, "pointwise": 0, "cut": 0}
    for source, state in zip(layer.sources, plan.states_of(layer), strict=True):
        counts[state] += int(np.count_nonzero(kept[source.span]))
    return LayerShape(
        counts["full"], counts["pointwise"], counts["cut"], outputs, plan.ranks.get(layer.name)
    )


class Prices:
    """A cost that is the sum of a price for each layer, and of terms for everything else.

    A term is an amount and a value, and shrinks in proportion to the size of that value.
    """

    def __init__(
        self, network: Network, layers: dict[str, LayerPrice], terms: Iterable[tuple[float, Value]]
    ) -> None:
        self.network, self.layers, self.fixed = network, layers, 0.0
        self.scale = 1.0
        """Turns a total into the units in which the network is measured."""
        amounts, owners, axes = list[float](), list[int](), list[np.ndarray]()
        for amount, value in terms:
            own = network.axes(value).values()
            owners += [len(amounts)] * len(own)
            amounts.append(amount)
            axes += own
        self._amounts, self._owners = np.array(amounts, float), np.array(owners, int)
        lengths = np.array([len(axis) for axis in axes], np.int64)
        rows, units = np.arange(len(axes)).repeat(lengths), np.concatenate([np.arange(0), *axes])
        self._shares = csr_array(
            (1 / lengths[rows], (rows, units)), (len(axes), network.unit_count)
        )

    def of_layer(self, plan: Plan, layer: Layer) -> float:
        return self.layers[layer.name](shape_of(plan, layer))

    def total(self, plan: Plan) -> float:
        # A layer that nothing reads is removed, if it can be.
        readers = plan.readers()
        layers = self.network.layers.items()
        running = [own for name, own in layers if name in readers or not own.is_replaceable]
        layer_costs = sum(self.of_layer(plan, layer) for layer in running)
        return self.fixed + layer_costs + float(self._terms(plan)[0].sum())

    def unit_savings(self, plan: Plan, shapes: dict[Layer, LayerShape]) -> np.ndarray:
        """What each unit costs at the margin. `shapes` are those of the live layers."""
        terms, shares = self._terms(plan)
        savings = self._shares.T @ (terms[self._owners] / shares)
        for layer, shape in shapes.items():
            price = self.layers[layer.name]
            now = price(shape)
            np.add.at(
                savings, layer.outputs, price(shape._replace(outputs=shape.outputs + 1)) - now
            )
            for state in ("full", "pointwise"):
                if count := getattr(shape, state):
                    slope = price(shape._replace(**{state: count + 1})) - now
                    np.add.at(savings, layer.inputs[plan.reading(layer, state)], slope)
        return savings

    def _terms(self, plan: Plan) -> tuple[np.ndarray, np.ndarray]:
        """The present amount of each term, and the share that is kept of each axis."""
        shares, terms = self._shares @ plan.keep, self._amounts.copy()
        np.multiply.at(terms, self._owners, shares)
        return terms, shares


def parameter_prices(network: Network) -> Prices:
    held, layers = network.tape.held, {}
    sizes = {
        name: math.prod(value.shape)
        for name, value in held.items()
        if isinstance(value.constant, nn.Parameter)
    }
    for name, layer in network.layers.items():
        del sizes[str(layer.weight.name)]
        carried = sum(sizes.pop(own, 0) for own in (layer.join.tensors if layer.join else ()))
        parts = _by_part(layer, lambda part: Bilinear(per_pair=part.taps))
        layers[name] = LayerPrice(parts, carried / len(layer.inputs))
    return Prices(network, layers, [(size, held[name]) for name, size in sizes.items()])


def multi_add_prices(network: Network) -> Prices:
    """For the input of the tape."""
    layers = {
        name: LayerPrice(_by_part(own, lambda part: Bilinear(per_pair=part.taps * part.positions)))
        for name, own in network.layers.items()
    }
    return Prices(network, layers, _products(network))


def time_prices(
    network: Network,
    kernel: Callable[[Layer, Part], Bilinear],
    per_value: float,
    per_copy: float,
    per_multi_add: float,
) -> Prices:
    """`kernel` gives the time of each part of a layer.

    The rates are for a value that another operation writes, one that is sliced out for a layer,
    and a multiply-add between two activations.
    """
    layers, others = {}, dict.fromkeys(moving_ops(network))
    for name, layer in network.layers.items():
        carried = [layer.join.op, *layer.join.steps] if layer.join else []
        values = sum(math.prod(op.outputs[0].shape) for op in carried if others.pop(op, 0) is None)
        layers[name] = LayerPrice(
            _by_part(layer, partial(kernel, layer)),
            per_value * values / len(layer.inputs),
            per_copy * math.prod(layer.calls[0].activations[0].shape) / len(layer.inputs),
            drops_cuts=layer.join is not None,
        )
    terms = [(per_value * math.prod(v.shape), v) for op in others for v in op.outputs]
    return Prices(network, layers, terms + [(per_multi_add * n, v) for n, v in _products(network)])


def moving_ops(network: Network) -> Iterator[Op]:
    """The operations outside the layers that write activations."""
    for op in network.tape.ops:
        if (
            op.activations
            and op.outputs
            and op not in network.channels.inputs
            and op.name not in _FREE
        ):
            yield op


def _products(network: Network) -> list[tuple[float, Value]]:
    counts = network.channels.multi_adds
    return [(counts[op], op.outputs[0]) for op in network.tape.ops if op in counts]
