"""Which channels of a graph must be rescaled together, and which cannot be at all.

Each channel of each tensor has a number. It keeps it through whatever commutes with a positive
factor, and the two sides of a sum get the same. Anything else pins the channels that it reads.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from densenas.deploy.rewrites.editing import attribute, constant, operands, shape
from densenas.deploy.rewrites.weighted_nodes import WeightedNode, is_padded

PINNED = 0
"""The number of all channels that keep their scale."""

RECTIFIERS = ("Relu", "LeakyRelu", "PRelu")
POOLINGS = ("MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool")


class ChannelNumbers(NamedTuple):
    axis: int
    """From the end."""
    numbers: np.ndarray


class ChannelGroups:
    def __init__(self, graph: ir.Graph) -> None:
        self.of: dict[ir.Value, ChannelNumbers] = {}
        self.layers: list[WeightedNode] = []
        self.gains: list[ir.Node] = []
        """LayerNorms and products with a vector, which can scale what they write."""
        self.offsets: list[ir.Node] = []
        """Sums with a constant."""
        self.count = PINNED + 1
        self._links = [(np.array([PINNED]), np.array([PINNED]))]
        self._unshiftable = [np.array([PINNED])]
        for node in graph:
            if node.outputs[0] not in self.of and not self._follow(node):
                self._pin(operands(node))
        inner = (node for subgraph in graph.subgraphs() for node in subgraph)
        self._pin([*graph.outputs, *(x for node in inner for x in operands(node))])
        final = self._components()
        self.of = {x: known._replace(numbers=final[known.numbers]) for x, known in self.of.items()}
        self.shiftable = np.ones(self.count, bool)
        """Whether a channel may be given an offset too: no rectifier or padding sees it."""
        self.shiftable[final[np.concatenate(self._unshiftable)]] = False

    def read_by(self, layer: WeightedNode) -> np.ndarray:
        known = self.of.get(layer.input)
        unknown = np.full(layer.groups * layer.weight.shape[2], PINNED)
        return known.numbers if known and known.axis == layer.axis else unknown

    def _follow(self, node: ir.Node) -> bool:
        """False if nothing is known of the node."""
        if layer := WeightedNode.of(node):
            return self._layer(layer)
        rules: dict[str, Callable[[ir.Node], bool]] = {
            "Shape": lambda _: True,
            "LayerNormalization": self._gain,
            "Add": self._sum,
            "Sub": self._sum,
            "Mul": self._product,
            "Concat": self._concatenation,
            "Split": self._split,
            "Slice": self._slice,
        }
        return rules.get(node.op_type, self._channelwise)(node)

    def _layer(self, layer: WeightedNode) -> bool:
        if layer.shares_weight:  # Two scales would need two copies.
            return False
        if (read := self.of.get(layer.input)) and read.axis != layer.axis:
            self._pin([layer.input])
        elif read and is_padded(layer.node):
            self._unshiftable.append(read.numbers)
        self.layers.append(layer)
        self.of[layer.output] = self._new(layer.axis, layer.outputs)
        return True

    def _gain(self, node: ir.Node) -> bool:
        x, *vectors = operands(node)
        if all(each.const_value is not None and shape(each) == shape(x)[-1:] for each in vectors):
            self.gains.append(node)
            self.of[node.outputs[0]] = written = self._new(-1, shape(x)[-1])
            if len(vectors) == 1:
                self._unshiftable.append(written.numbers)
        return False  # Its input is pinned either way.

    def _sum(self, node: ir.Node) -> bool:
        terms = [self.of.get(x) for x in operands(node) if x.const_value is None]
        first, last = terms[0] if terms else None, terms[-1] if terms else None
        if not (first and last and first.axis == last.axis and self._keeps_width(node, first)):
            return False
        if len(first.numbers) != len(last.numbers):
            return False
        self._links.append((first.numbers, last.numbers))
        self.offsets += [node] * (len(terms) == 1)
        return self._pass(node, first, shifts=False)

    def _product(self, node: ir.Node) -> bool:
        left, right = operands(node)
        if right.const_value is not None and len(shape(right)) == 1 < shape(right)[0]:
            return self._gain(node)
        for carrier, other in ((left, right), (right, left)):
            if (channels := self.of.get(carrier)) and self._keeps_width(node, channels):
                self._pin([other])
                return self._pass(node, channels, shifts=False)
        return False

    def _concatenation(self, node: ir.Node) -> bool:
        axis = _from_the_end(node, attribute(node, "axis"))
        parts = [self.of.get(x) for x in operands(node)]
        if not any(parts) or any(part and part.axis != axis for part in parts):
            return False
        numbers = [
            part.numbers if part else np.full(shape(x)[axis], PINNED)
            for part, x in zip(parts, operands(node), strict=True)
        ]
        return self._pass(node, ChannelNumbers(axis, np.concatenate(numbers)))

    def _split(self, node: ir.Node) -> bool:
        whole = self.of.get(operands(node)[0])
        if not whole or whole.axis != _from_the_end(node, attribute(node, "axis", 0)):
            return False
        ends = np.cumsum([shape(part)[whole.axis] for part in node.outputs])
        for part, numbers in zip(node.outputs, np.split(whole.numbers, ends), strict=False):
            self.of[part] = ChannelNumbers(whole.axis, numbers)
        return True

    def _slice(self, node: ir.Node) -> bool:
        channels = self.of.get(operands(node)[0])
        starts, ends, axes, steps = map(constant, [*node.inputs[1:], None, None][:4])
        if not channels or axes is None:
            return False
        numbers = channels.numbers
        for at in np.flatnonzero([_from_the_end(node, axis) == channels.axis for axis in axes]):
            if starts is None or ends is None or (steps is None and len(node.inputs) > 4):
                return False
            numbers = numbers[starts[at] : ends[at] : None if steps is None else steps[at]]
        return self._pass(node, ChannelNumbers(channels.axis, numbers))

    def _channelwise(self, node: ir.Node) -> bool:
        if not node.inputs:
            return False
        x, *others = operands(node)
        if not (channels := self.of.get(x)) or any(map(self.of.get, others)):
            return False
        if node.op_type in RECTIFIERS:
            return self._pass(node, channels, shifts=False)
        if channels.axis != 1 - len(shape(x)) or len(shape(x)) < 3:
            return False
        if node.op_type in ("Flatten", "Reshape") and shape(node.outputs[0]) == shape(x)[:2]:
            return self._pass(node, ChannelNumbers(-1, channels.numbers))
        if node.op_type in (*POOLINGS, "Resize") and self._keeps_width(node, channels):
            adds_zeros = node.op_type == "AveragePool" and is_padded(node)
            return self._pass(node, channels, shifts=not adds_zeros)
        return False

    def _keeps_width(self, node: ir.Node, channels: ChannelNumbers) -> bool:
        return shape(node.outputs[0])[channels.axis] == len(channels.numbers)

    def _pass(self, node: ir.Node, channels: ChannelNumbers, *, shifts: bool = True) -> bool:
        self.of[node.outputs[0]] = channels
        self._unshiftable += [channels.numbers] * (not shifts)
        return True

    def _new(self, axis: int, count: int) -> ChannelNumbers:
        self.count += count
        return ChannelNumbers(axis, np.arange(self.count - count, self.count))

    def _pin(self, values: Iterable[ir.Value]) -> None:
        for _, numbers in filter(None, map(self.of.get, values)):
            self._links.append((numbers, np.full_like(numbers, PINNED)))

    def _components(self) -> np.ndarray:
        """For each number, a label that it shares with all linked to it. 0 keeps 0."""
        left, right = map(np.concatenate, zip(*self._links, strict=True))
        edges = coo_array((np.ones(len(left)), (left, right)), shape=(self.count, self.count))
        return connected_components(edges, directed=False)[1]


def _from_the_end(node: ir.Node, axis: int) -> int:
    return axis if axis < 0 else axis - len(shape(operands(node)[0]))
