"""Everything that shrinking needs to know of a model's structure."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import fx, nn

from densenas.graph import other_paths, surroundings
from densenas.graph.channels import PINNED, Channels, Labels
from densenas.graph.encoder import find_encoder
from densenas.graph.layer import PLAIN_LAYERS, Layer, Source, is_transposed_linear
from densenas.graph.rules import follow
from densenas.graph.rules.layers import operands
from densenas.graph.rules.modules import OPAQUE
from densenas.graph.tape import Op, Tape, Value, record
from densenas.graph.trials import attempt


@dataclass(frozen=True, eq=False)
class DependencyGroup:
    """Units that occur in the same tensors alike, so that any of them saves the same."""

    units: np.ndarray
    channels: int
    """Of one unit, in the layer where it has fewest."""
    is_heads: bool
    is_normalised: bool
    """A LayerNorm or the like takes statistics over it, which change when it is narrowed."""
    is_fixed: bool
    """A layer whose values must stay reads or writes it."""


class Network:
    """The layers, units and groups of a model, from a run in each mode.

    Args:
        protected: tells whether the module at a path must stay as it is.
        junctions: if given, only these layers have connections, one for each tensor joined.
    """

    def __init__(
        self,
        model: nn.Module,
        inputs: Any,
        protected: Callable[[str], bool] = lambda _: False,
        junctions: Collection[str] | None = None,
    ) -> None:
        self.model, self.channels, self.protected = model, Channels(), protected
        self.tape = record(model, inputs, training=False, opaque=tuple(OPAQUE))
        self.tapes = [self.tape]
        with attempt():  # training may need targets, or larger batches
            self.tapes.append(record(model, inputs, training=True, opaque=tuple(OPAQUE)))
        for tape in self.tapes:
            follow(tape, self.channels)
        other_paths.tie_across_branches(self.tape, self.channels)
        self._exposed = other_paths.pin_what_they_may_read(model, self.tapes, self.channels)
        for name, value in self.tape.held.items():
            if protected(name):
                self.channels.pin_all(value, "it is protected")
        for size in self.channels.sizes:
            is_open = size.argument == -1 or (size.argument is None and size.op.name == "getitem")
            if isinstance(model.get_submodule(size.op.module), fx.GraphModule) and not is_open:
                self.channels.pin(size.labels, f"{size.op} is in a traced graph, which holds sizes")
        calls: dict[Value, list[Op]] = defaultdict(list)
        for op in self.tape.ops:
            if op in self.channels.inputs and op.activations:
                calls[operands(op)[1]].append(op)
        self._number_units(calls)
        layers = [self._layer(weight, ops) for weight, ops in calls.items()]
        self.layers = {layer.name: layer for layer in layers}
        """In running order."""
        self.norms = self._norms()
        """The other modules with parameters, if they can go when nothing reads them."""
        self.roots: set[str] = set()
        """The layers and norms that reach the output with no layer between."""
        feeds = [self._feeds(tape) for tape in self.tapes]
        for layer in layers:
            self._connect(layer, feeds[0], junctions)
        self.dependency_groups = self._dependency_groups()
        self.encoder = find_encoder(model, inputs, layers) if junctions is None else None
        self.weight_names = {id(weight): name for name, weight in model.named_parameters()}
        self.normalised = {
            op.place: (dim, units)
            for op in self.tape.ops
            if (dim := self.channels.normalised.get(op)) is not None
            if (units := self.axes(op.inputs[0]).get(dim)) is not None
        }
        """The calls that take statistics over units, with their dimension and those units."""

    def units(self, labels: Labels) -> np.ndarray | None:
        """The unit of each label, or None if all are pinned."""
        units = None if labels is None else self._units[labels]
        return units if units is not None and units.any() else None

    def axes(self, value: Value) -> dict[int, np.ndarray]:
        """The units along each dimension of `value` that can shrink."""
        each = enumerate(map(self.units, self.channels.of(value)))
        return {dim: units for dim, units in each if units is not None}

    def why_pinned(self, layer: Layer) -> str | None:
        """Why none of the channels that it writes can go."""
        if layer.outputs.any():
            return None
        labels = self.channels.of(layer.calls[0].outputs[0])[layer.dim]
        return self._reasons[self._classes[labels[0]]]  # type: ignore[index]

    def unknown_weights(self) -> dict[str, str]:
        """The matrices and kernels that are no layer's, and why their width is fixed."""
        found = {}
        known = {layer.weight for layer in self.layers.values()}
        for name, value in self.tape.held.items():
            labels = [axis for axis in self.channels.of(value) if axis is not None]
            if not isinstance(value.constant, nn.Parameter) or value in known or len(labels) < 2:
                continue
            if not any(tape.held[name].consumers for tape in self.tapes):
                found[name] = "it never ran on the data, so it stays as it is"
            elif not self.axes(value):
                found[name] = self._reasons.get(self._classes[labels[-1][0]], "no layer reads it")
        return found

    def _number_units(self, calls: dict[Value, list[Op]]) -> None:
        for value in self.tape.held.values():
            self.channels.of(value)
        self._classes, self._reasons = self.channels.resolve()
        sides = [self.channels.inputs[ops[0]] for ops in calls.values()]
        sides += [self._written(ops[0]) for ops in calls.values()]
        classes = self._classes[np.concatenate([np.arange(0), *sides])]
        free = np.setdiff1d(classes, list(self._reasons))
        numbers = np.full(self.channels.count, PINNED)
        numbers[free] = np.arange(1, len(free) + 1)
        self._units, self.unit_count = numbers[self._classes], len(free) + 1

    def _written(self, op: Op) -> np.ndarray:
        labels = self.channels.of(op.outputs[0])[1 if op.name.startswith("conv") else -1]
        assert labels is not None
        return labels

    def _layer(self, weight: Value, ops: list[Op]) -> Layer:
        assert weight.name is not None and weight.constant is not None
        inputs, outputs = self.channels.inputs[ops[0]], self._written(ops[0])
        name = "" if weight.name == "weight" else weight.name.removesuffix(".weight")
        layer = Layer(name, weight, ops, self._units[inputs], self._units[outputs])
        layer.is_fixed = weight.consumers != ops or self.protected(weight.name)
        biases = {operands(op)[2] for op in ops}
        if len(biases) == 1 and (bias := biases.pop()) and bias.name and bias.consumers == ops:
            layer.offset = bias.name, 1
        elif mean := surroundings.next_norm(layer):
            layer.offset = str(mean.name), -1
        if name and not layer.is_fixed and all(op.module == name for op in ops):
            layer.is_replaceable = layer.groups == 1 and self._is_plain(name)
        layer.epilogue = surroundings.epilogue(layer)
        layer.pooled = surroundings.global_average(layer, self.channels)
        return layer

    def _is_plain(self, path: str) -> bool:
        module, parent = map(self.model.get_submodule, (path, path.rpartition(".")[0]))
        if isinstance(parent, nn.TransformerEncoderLayer) and parent.self_attn._qkv_same_embed_dim:
            return False  # Its fast path takes the weights of its layers, and calls none of them.
        has_hooks = module._forward_hooks or module._forward_pre_hooks
        return (type(module) in PLAIN_LAYERS or is_transposed_linear(module)) and not has_hooks

    def _norms(self) -> set[str]:
        found, with_layers = set(), {op.module for op in self.channels.inputs}
        last = {op.module: op for op in self.tape.ops if op.activations and op.outputs}
        for path, module in self.model.named_modules():
            is_leaf = not any(module.children()) and list(module.parameters()) != []
            if is_leaf and path in last and path not in with_layers and not self.protected(path):
                first = self.tape.first_inputs.get(path)
                if first and first.shape == last[path].outputs[0].shape:
                    found.add(path)
        return found

    def _feeds(self, tape: Tape) -> dict[Value, frozenset[str]]:
        """The layers and norms that reach each value. Adds those that must stay to `roots`."""
        by_weight = {layer.weight.name: name for name, layer in self.layers.items()}
        feeds: dict[Value, frozenset[str]] = defaultdict(frozenset)
        for op in (op for op in tape.ops if op.activations):
            reached = frozenset().union(*(feeds[value] for value in op.inputs))
            if op in self.channels.inputs and op.place.weight in by_weight:
                reached = frozenset([by_weight[op.place.weight]])
            elif op.module in self.norms:
                reached |= {op.module}
            feeds.update(dict.fromkeys(op.outputs, reached))
            if not any(value.consumers for value in op.outputs):
                self.roots |= reached
        self.roots.update(*(feeds[value] for value in (*tape.results, *self._exposed)))
        return feeds

    def _connect(
        self, layer: Layer, feeds: dict[Value, frozenset[str]], junctions: Collection[str] | None
    ) -> None:
        inputs = [operands(op)[0] for op in layer.calls]
        everything = frozenset().union(*(feeds[value] for value in inputs))
        parts, join = surroundings.concatenation(layer, self.channels, nested=junctions is None)
        if junctions is not None and layer.name in junctions:
            parts = parts or [(inputs[0], len(layer.inputs))]
            layer.can_cut = not self.protected(layer.name)
        else:
            layer.can_cut = junctions is None and layer.is_replaceable and len(parts) > 1
        if not layer.can_cut:
            layer.sources = [Source("input", slice(0, len(layer.inputs)), everything, inputs[0])]
            return
        steps, start = everything.difference(*(feeds[part] for part, _ in parts)), 0
        for part, width in parts:
            name = part.producer.module if part.producer else "input"
            span, start = slice(start, start + width), start + width
            layer.sources.append(Source(name, span, feeds[part] | steps, part))
        holder = join and self.model.get_submodule(join.op.module)
        passed = [op.outputs[0] for op in (join.op, *join.steps)] if join else []
        is_private = self._exposed.isdisjoint(passed) and not isinstance(holder, fx.GraphModule)
        layer.join = join if is_private else None
        sides = zip(layer.kernel, layer.geometry(), strict=True)
        centred = all(k % 2 and padding == d * (k // 2) for k, (_, padding, d) in sides)
        layer.has_pointwise = layer.taps > 1 and centred

    def _dependency_groups(self) -> list[DependencyGroup]:
        def marked(each: Collection[np.ndarray]) -> np.ndarray:
            marks = np.zeros(self.unit_count, bool)
            marks[np.concatenate([np.arange(0), *each])] = True
            return marks

        values = [v for tape in self.tapes for op in tape.ops for v in (*op.inputs, *op.outputs)]
        axes = {id(axis): axis for v in values for axis in self.channels.of(v) if axis is not None}
        # Units with the same count in every axis get the same sum of the axes' random numbers.
        sums, rng = np.zeros(self.unit_count, np.uint64), np.random.default_rng(0)
        for labels in axes.values():
            np.add.at(sums, self._units[labels], rng.integers(2**63, dtype=np.uint64))
        fewest = np.full(self.unit_count, math.inf)
        for layer in self.layers.values():
            for side in (layer.inputs, layer.outputs):
                units, counts = np.unique(side, return_counts=True)
                fewest[units] = np.minimum(fewest[units], counts)
        heads = marked([self._units[labels] for labels in self.channels.heads])
        norms = [(op.inputs[0], dim) for op, dim in self.channels.normalised.items()]
        # A mean over the heads themselves only reports the attention's weights.
        norms = [(x, dim) for x, dim in norms if dim != 1 or not _is_attention_weights(x)]
        over = [self.axes(x).get(dim) for x, dim in norms]
        normalised = marked([units for units in over if units is not None])
        fixed = [layer for layer in self.layers.values() if layer.is_fixed]
        unfitted = marked([side for layer in fixed for side in (layer.inputs, layer.outputs)])
        members: dict[int, list[int]] = defaultdict(list)
        for unit, key in enumerate(sums[1:].tolist(), start=1):
            members[key].append(unit)
        flags = np.stack([heads, normalised, unfitted], 1).tolist()
        groups = members.values()
        return [DependencyGroup(np.array(g), int(fewest[g[0]]), *flags[g[0]]) for g in groups]


def _is_attention_weights(x: Value) -> bool:
    return x.ndim == 4 and x.producer is not None and x.producer.name in ("softmax", "dropout")
