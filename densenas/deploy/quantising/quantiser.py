"""Calibrates a graph once, and then writes it with any set of its nodes in 8 bits.

Activations are uint8 with one scale a tensor, and weights int8 with one an output. ONNX Runtime's
own quantiser writes the same form, but calibrates anew for each set of nodes, and takes no weights
that are rounded already.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import onnx_ir as ir
from onnx_ir.passes.common import DeduplicateHashedInitializersPass

from densenas.deploy.flat_model import Feed
from densenas.deploy.quantising import operators
from densenas.deploy.quantising.integer_nodes import (
    is_stem,
    write_activation,
    write_dynamic,
    write_space_to_depth,
    write_static,
    write_table,
)
from densenas.deploy.quantising.operators import rounded_outputs
from densenas.deploy.quantising.ranges import Histogram, curve_behind, shared
from densenas.deploy.quantising.rounding import InputMoments, rounded
from densenas.deploy.rewrites.editing import (
    activations,
    graph_bytes,
    observed,
    same_outputs,
    shape,
    tidy,
)
from densenas.deploy.rewrites.rescaling import rescale
from densenas.deploy.rewrites.structure import FOR_INTEGERS, rewritten
from densenas.deploy.rewrites.weighted_nodes import WeightedNode, weighted_nodes

SAFE_LEVELS, FULL_LEVELS = 64, 127
"""Without VNNI, x86 adds two products of 255 and a weight in 16 bits, which ±64 cannot overflow.
Depthwise kernels do not, and always get the full range."""

MACS_A_VALUE, MACS_A_WEIGHT = 50, 8
"""Converting a value to and from float, and fetching a float weight, take about as long as so many
MACs gain in 8 bits."""


@dataclass(frozen=True)
class Recipe:
    float_nodes: frozenset[str] = frozenset()
    dynamic: bool = False
    """Whether linear layers find their input's range as they run."""
    float_activations: bool = False
    space_to_depth: bool = False
    round_outputs: bool = True
    """Whether a node in 8 bits writes 8 bits even where only nodes in float read them."""


class Quantiser:
    def __init__(
        self, model: ir.Model, feeds: Sequence[Feed], levels: int, *, time_only: bool = False
    ) -> None:
        """`model` is `simplified`, and is left as it is. `time_only` is quick, and less exact."""
        self.model = rewritten(model, FOR_INTEGERS, feeds[0])
        for layer in weighted_nodes(self.model.graph):
            layer.bias = layer.bias  # Rounding needs one, and a MatMul's is a node of its own.
        if not time_only:
            # Ranges come from other samples than scales, which fit their own too well.
            rescale(rescaled := self.model.clone(), feeds[::2], levels)
            self.model = rescaled if same_outputs(rescaled, model, feeds[-1]) else self.model
        self.layers = {str(layer.node.name): layer for layer in weighted_nodes(self.model.graph)}
        self.nodes = {str(node.name): node for node in self.model.graph}
        moments = {
            name: InputMoments(layer, covariance=not (time_only or layer.shares_weight))
            for name, layer in self.layers.items()
        }
        nodes = [self.nodes[name] for name in self.integer_nodes(Recipe())]
        histograms = {x: Histogram() for n in nodes for x in activations(n) + rounded_outputs(n)}
        for arrays in observed(self.model, histograms, feeds[1::2] or feeds):
            for value, histogram in histograms.items():
                histogram.add(arrays[value])
            for each in moments.values():
                each.add(arrays[each.layer.input])
        ranges = {x: each.best_range(curve_behind(x)) for x, each in histograms.items()}
        self._ranges = {x.name: found for x, found in shared(ranges, nodes).items()}
        self._weights = {}
        for name, layer in self.layers.items():
            most = FULL_LEVELS if layer.is_depthwise and layer.groups > 1 else levels
            step = float(self._ranges[layer.input.name].grid()[0])
            self._weights[name] = rounded(layer, moments.pop(name), most, step)

    def integer_nodes(self, recipe: Recipe) -> list[str]:
        """In order: layers, tables, and the operators between two of the convolutions."""
        layers = [x for name, x in self.layers.items() if name not in recipe.float_nodes]
        light = [node for node in self.model.graph if node.op_type in operators.LIGHT]
        behind, before = ({x.node for x in layers if x.is_convolution} for _ in range(2))
        behind.update(node for node in light if not behind.isdisjoint(node.predecessors()))
        before.update(node for node in light[::-1] if not before.isdisjoint(node.successors()))
        chosen = {*(layer.node for layer in layers), *filter(operators.is_table, self.model.graph)}
        for node in filter(operators.has_integer_kernel, behind & before):
            if not (recipe.float_activations and node.op_type in operators.ACTIVATING):
                chosen.add(node)
        names = (name for name, node in self.nodes.items() if node in chosen)
        return [name for name in names if name not in recipe.float_nodes]

    def last_convolutions(self) -> list[str]:
        """Those that lead to no other layer."""
        leading = set[ir.Node]()
        for node in reversed(self.model.graph):
            if node in leading or node.name in self.layers:
                leading.update(node.predecessors())
        last = (name for name, layer in self.layers.items() if layer.node not in leading)
        return [name for name in last if self.layers[name].is_convolution]

    def gain(self, name: str) -> float:
        """About how much time a node saves in 8 bits, in MACs."""
        values = math.prod(shape(self.nodes[name].outputs[0]))
        if not (layer := self.layers.get(name)):
            return MACS_A_VALUE * values
        weights = math.prod(layer.stored_shape)
        return (MACS_A_VALUE + weights / layer.outputs) * values + MACS_A_WEIGHT * weights

    def written(self, recipe: Recipe, only: Collection[str] | None = None) -> bytes:
        """With `only` some of the recipe's nodes in 8 bits, it shows what those cost."""
        model, names = self.model.clone(), set(self.integer_nodes(recipe) if only is None else only)
        nodes = [node for node in model.graph if node.name in names]
        layers = {node: layer for node in nodes if (layer := WeightedNode.of(node))}
        tables = list(filter(operators.is_table, nodes))
        dynamic = [n for n, layer in layers.items() if recipe.dynamic and not layer.is_convolution]
        static, ranges = set(nodes).difference(tables, dynamic), dict(self._ranges)
        is_shared = any(layer.shares_weight for layer in layers.values())
        for node in (node for node in layers if node in static):
            layer, weights = layers[node], self._weights[str(node.name)]
            extent = ranges[layer.input.name]
            if recipe.space_to_depth and is_stem(layer):
                weights = write_space_to_depth(layer, weights)
                ranges[activations(node)[0].name] = extent
            write_static(layer, weights, extent)
        ordered = [node for node in nodes if node in static]
        inputs = [x for node in ordered for x in activations(node)]
        outputs = [x for node in ordered for x in rounded_outputs(node) if recipe.round_outputs]
        for x in dict.fromkeys(outputs + inputs):
            write_activation(x, ranges[x.name], None if x in outputs else static)
        done: dict[ir.Value, Sequence[ir.Value]] = {}
        for node in dynamic:
            write_dynamic(WeightedNode(node), self._weights[str(node.name)], done)
        for node in tables:
            write_table(node)
        if is_shared or len({node.inputs[0] for node in tables}) < len(tables):
            DeduplicateHashedInitializersPass()(tidy(model))
        return graph_bytes(tidy(model))
