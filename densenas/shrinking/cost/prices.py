"""What a plan costs, and what each of its moves would save."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from densenas.graph.layer import Layer
from densenas.graph.network import Network
from densenas.graph.tape import Op, Value
from densenas.shrinking.search.move import MOVES, Move
from densenas.shrinking.search.plan import Form, Plan

Terms = Iterable[tuple[float, Value]]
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
    form: Form
    tokens: float = 1.0
    """The share of its positions that merging tokens has left."""

    def but(self, move: Move) -> "LayerShape":
        return self._replace(form=self.form.but(move))


@dataclass(frozen=True)
class LayerPrice:
    kernels: Mapping[str, Bilinear]
    """By the names of `kernels_of`."""
    carrying: float = 0.0
    """For each channel that passes the concatenation and the steps that only this layer reads."""
    slicing: float = 0.0
    """For each channel that is copied out of the input, because the layer does not read it all."""
    drops_cuts: bool = False
    follows_tokens: bool = True

    def __call__(self, shape: LayerShape) -> float:
        slices = (shape.full and shape.pointwise) or (shape.cut and not self.drops_cuts)
        each = self.carrying + (self.slicing if slices else 0)
        total = self.of_weights(shape) + each * (shape.full + shape.pointwise)
        return total * shape.tokens if self.follows_tokens else total

    def of_weights(self, shape: LayerShape) -> float:
        total = self.kernels["whole"](shape.full, shape.outputs)
        for move in shape.form:
            total = move.price(self.kernels, shape, total)
        return total


class Kernel(NamedTuple):
    """A convolution that a layer may become, or become in part."""

    size: tuple[int, ...]
    strides: tuple[int, ...]
    behind: tuple[int, ...]
    """The strides of what comes before it."""
    positions: int
    """How many MACs each of its weights takes part in, on the tape."""

    @property
    def taps(self) -> int:
        return math.prod(self.size)


def kernels_of(layer: Layer) -> dict[str, Kernel]:
    """The `whole` layer, and those of every move."""
    strides = tuple(stride for stride, _, _ in layer.geometry()) if layer.kernel else ()
    whole = Kernel(layer.kernel, strides, (1,) * len(strides), layer.positions)
    others = (move.kernels(layer, whole) for move in MOVES.values())
    return {"whole": whole} | {name: one for some in others for name, one in some.items()}


def _by_kernel(layer: Layer, price: Callable[[Kernel], Bilinear]) -> dict[str, Bilinear]:
    return {name: price(part) for name, part in kernels_of(layer).items()}


def shape_of(plan: Plan, layer: Layer) -> LayerShape:
    kept, outputs = plan.keep[layer.inputs], int(plan.keep[layer.outputs].sum())
    counts = {"full": 0, "pointwise": 0, "cut": 0}
    for source, state in zip(layer.sources, plan.states_of(layer), strict=True):
        counts[state] += int(np.count_nonzero(kept[source.span]))
    stage, power = _scaling(plan.network, layer.calls[0].outputs[0])
    tokens = float(plan.token_shares()[stage]) if stage and power else 1.0
    form = plan.form(layer)
    return LayerShape(counts["full"], counts["pointwise"], counts["cut"], outputs, form, tokens)


def _scaling(network: Network, value: Value) -> tuple[int, int]:
    return network.encoder.scaling(value) if network.encoder else (0, 0)


class Prices:
    """A cost that is the sum of a price for each layer, and of terms for everything else.

    A term is an amount and a value, and shrinks in proportion to the size of that value.
    """

    def __init__(self, network: Network, layers: dict[str, LayerPrice], terms: Terms) -> None:
        self.network, self.layers, self.fixed = network, layers, 0.0
        self.scale = 1.0
        """Turns a total into the units in which the network is measured."""
        self.per_value = 0.0
        """For each value that an operation with no weights writes."""
        amounts, owners, axes = list[float](), list[int](), list[np.ndarray]()
        self.follow_tokens = all(price.follows_tokens for price in layers.values())
        scalings = []
        for amount, value in terms:
            scalings.append(_scaling(network, value))
            shrinking = network.axes(value).values()
            owners += [len(amounts)] * len(shrinking)
            amounts.append(amount)
            axes += shrinking
        self._amounts, self._owners = np.array(amounts, float), np.array(owners, int)
        self._stages, self._powers = np.array(scalings, int).reshape(-1, 2).T
        lengths = np.array([len(axis) for axis in axes], np.int64)
        rows, units = np.arange(len(axes)).repeat(lengths), np.concatenate([np.arange(0), *axes])
        shape = len(axes), network.unit_count
        self._shares = csr_array((1 / lengths[rows], (rows, units)), shape)

    def total(self, plan: Plan) -> float:
        # A layer that nothing reads is removed, if it can be.
        readers = plan.readers()
        layers = self.network.layers.items()
        running = [layer for name, layer in layers if name in readers or not layer.is_replaceable]
        layer_costs = sum(self.layers[layer.name](shape_of(plan, layer)) for layer in running)
        return self.fixed + layer_costs + float(self._terms(plan)[0].sum())

    def unit_savings(self, plan: Plan, shapes: dict[Layer, LayerShape]) -> np.ndarray:
        """What each unit costs at the margin. `shapes` are those of the live layers."""
        terms, shares = self._terms(plan)
        savings = self._shares.T @ (terms[self._owners] / shares)
        for layer, shape in shapes.items():
            price = self.layers[layer.name]
            now = price(shape)
            wider = shape._replace(outputs=shape.outputs + 1)
            np.add.at(savings, layer.outputs, price(wider) - now)
            for state in ("full", "pointwise"):
                if count := getattr(shape, state):
                    slope = price(shape._replace(**{state: count + 1})) - now
                    np.add.at(savings, layer.inputs[plan.reading(layer, state)], slope)
        return savings

    def _terms(self, plan: Plan) -> tuple[np.ndarray, np.ndarray]:
        """The present amount of each term, and the share that is kept of each axis."""
        shares = self._shares @ plan.keep
        terms = self._amounts * plan.token_shares()[self._stages] ** self._powers
        np.multiply.at(terms, self._owners, shares)
        return terms, shares


def parameter_prices(network: Network) -> Prices:
    held, layers = network.tape.held, {}
    sizes = {name: parameter.numel() for name, parameter in network.model.named_parameters()}
    for name, layer in network.layers.items():
        del sizes[str(layer.weight.name)]
        carried = sum(sizes.pop(path, 0) for path in (layer.join.tensors if layer.join else ()))
        parts = _by_kernel(layer, lambda part: Bilinear(per_pair=part.taps))
        layers[name] = LayerPrice(parts, carried / len(layer.inputs), follows_tokens=False)
    return Prices(network, layers, [(size, held[name]) for name, size in sizes.items()])


def mac_prices(network: Network) -> Prices:
    """For the input of the tape."""
    layers = {}
    for name, layer in network.layers.items():
        kernels = _by_kernel(layer, lambda part: Bilinear(per_pair=part.taps * part.positions))
        layers[name] = LayerPrice(kernels)
    return Prices(network, layers, _products(network))


def time_prices(
    network: Network,
    kernel: Callable[[Layer, Kernel], Bilinear],
    per_value: float,
    per_copy: float,
    per_mac: float,
    fused: Collection[Op] = (),
) -> Prices:
    """`kernel` gives the time of each part of a layer.

    The rates are for a value that another operation writes, one that is sliced out for a layer,
    and a MAC between two activations. The `fused` operations take no time.
    """
    layers, others = {}, {op: None for op in moving_ops(network) if op not in fused}
    for name, layer in network.layers.items():
        carried = [layer.join.op, *layer.join.steps] if layer.join else []
        values = sum(math.prod(op.outputs[0].shape) for op in carried if others.pop(op, 0) is None)
        layers[name] = LayerPrice(
            _by_kernel(layer, partial(kernel, layer)),
            per_value * values / len(layer.inputs),
            per_copy * math.prod(layer.calls[0].activations[0].shape) / len(layer.inputs),
            drops_cuts=layer.join is not None,
        )
    terms = [(per_value * math.prod(v.shape), v) for op in others for v in op.outputs]
    prices = Prices(network, layers, terms + [(per_mac * n, v) for n, v in _products(network)])
    prices.per_value = per_value
    return prices


def moving_ops(network: Network) -> Iterator[Op]:
    """The operations outside the layers that write activations."""
    ops = (op for op in network.tape.ops if op.activations and op.outputs)
    return (op for op in ops if op not in network.channels.inputs and op.name not in _FREE)


def _products(network: Network) -> list[tuple[float, Value]]:
    counts = network.channels.multi_adds
    return [(counts[op], op.outputs[0]) for op in network.tape.ops if op in counts]
