"""Turns a plan into the changes of a genotype: slices, sizes and new forms, module by module."""

import re
from collections import defaultdict
from typing import Any

import numpy as np

from densenas.graph.attributes import Attribute, Watched, is_size
from densenas.graph.nested import tree_leaves
from densenas.graph.rules.modules import rule_for
from densenas.graph.tape import Op, Value
from densenas.shrinking.moves.connections import Connections, carried_channels
from densenas.shrinking.search.plan import Plan
from densenas.space.changes import Change, ranges

Drafts = dict[str, dict[str, Any]]


def changes_of(plan: Plan, *, connections: bool = True) -> dict[str, Change]:
    """All but the calls that hold sizes. Without `connections`, junctions see to what is cut."""
    drafts: Drafts = defaultdict(lambda: {"keep": {}, "sizes": {}, "moves": {}})
    network, readers = plan.network, plan.readers()
    carried = carried_channels(plan) if connections else {}
    through, widths = dict[Any, tuple[int, np.ndarray]](), dict[str, int]()
    for layer, mask in carried.items():
        assert layer.join is not None
        held = {layer.weight.name: 1} | layer.join.tensors
        through |= {name: (dim, mask) for name, dim in held.items()}
        widths |= {op.module: int(mask.sum()) for op in [*layer.join.steps, *layer.calls]}
    for name, value in network.tape.held.items():
        masks = {dim: plan.keep[units] for dim, units in network.axes(value).items()}
        if name in through:
            masks[through[name][0]] = through[name][1]
        narrowed = {dim: ranges(mask) for dim, mask in masks.items() if not mask.all()}
        kept = list(map(narrowed.get, range(value.ndim)))
        if any(kept):
            path, _, tensor = name.rpartition(".")
            drafts[path]["keep"][tensor] = kept
    for attribute, size in (_used_sizes(plan) | _named_sizes(plan, widths)).items():
        if size != attribute.value:
            old = getattr(network.model.get_submodule(attribute.module), attribute.name)
            sizes = drafts[attribute.module]["sizes"]
            if attribute.item is None:
                sizes[attribute.name] = size
            else:
                sizes.setdefault(attribute.name, list(old))[attribute.item] = size
    for name, layer in network.layers.items():
        if name not in readers:
            if connections and layer.is_replaceable:
                drafts[name] |= {"removed": True, "unread": True}
            continue
        for move in plan.form(layer) if connections else plan.form(layer).without(Connections):
            if fields := move.surgery(plan, layer):
                drafts[name]["moves"] |= fields.pop("moves", {})
                drafts[name] |= fields
    for name in sorted(network.norms - readers.keys()) if connections else ():
        drafts[name]["removed"] = True
    return {path: Change(**draft) for path, draft in drafts.items()}


def kept_shape(plan: Plan, value: Value) -> list[int]:
    axes = plan.network.axes(value)
    return [int(plan.keep[axes[d]].sum()) if d in axes else n for d, n in enumerate(value.shape)]


def _named_sizes(plan: Plan, widths: dict[str, int]) -> dict[Attribute, int]:
    """The attributes that the rules of layers name. `widths` overrides those of some inputs."""
    sizes = {}
    ops = (op for tape in plan.network.tapes for op in tape.ops)
    last = {op.module: op for op in ops if op.activations and op.outputs}
    for path, op in last.items():
        module = plan.network.model.get_submodule(path)
        if (rule := rule_for(module)) is None:
            continue
        for names, value in ((rule.inputs, op.activations[0]), (rule.outputs, op.outputs[0])):
            for name in names:
                has_dim = -value.ndim <= rule.dim < value.ndim
                if has_dim and getattr(module, name) == value.shape[rule.dim]:
                    size = kept_shape(plan, value)[rule.dim]
                    size = widths.get(path, size) if names is rule.inputs else size
                    sizes[Attribute(path, name, None, value.shape[rule.dim])] = size
    return sizes


def _used_sizes(plan: Plan) -> dict[Attribute, int]:
    """The attributes that reach a call or a comparison, where all their uses want the same size."""
    network, wanted = plan.network, defaultdict[Attribute, set[int]](set)
    held: dict[Op, list[Any]] = defaultdict(list)
    heads: dict[tuple[str, int], set[int]] = defaultdict(set)
    for size in network.channels.sizes:
        units = network.units(size.labels)
        count = len(size.labels) if units is None else int(plan.keep[units].sum())
        heads[size.op.module, len(size.labels)] |= {count} - {len(size.labels)}
        if isinstance(size.argument, Watched) and int(size.argument) == len(size.labels):
            wanted[size.argument.attribute].add(count)
            held[size.op].append(size.argument.attribute)
    for op in (op for tape in network.tapes for op in tape.ops):
        for leaf in tree_leaves((op.args, op.kwargs)):
            if isinstance(leaf, Watched) and leaf.attribute not in held[op]:
                wanted[leaf.attribute].add(int(leaf))
    for tape in network.tapes:
        for attribute, path in list(tape.comparisons):
            first = tape.first_inputs.get(path)
            if first is not None and path == attribute.module and attribute not in wanted:
                axes = [a for a in network.axes(first).values() if len(a) == attribute.value]
                wanted[attribute] = {int(plan.keep[units].sum()) for units in axes}
    # A count of heads may reach its reshape only through arithmetic, or not at all.
    for (path, old), counts in heads.items():
        for name, value in vars(network.model.get_submodule(path)).items():
            if counts and re.search(r"heads?$", name) and is_size(value) and value == old:
                wanted[Attribute(path, name, None, old)] = counts
    return {attribute: min(sizes) for attribute, sizes in wanted.items() if len(sizes) == 1}
