"""Builds the plain network that a genotype describes."""

import operator
import re
from collections.abc import Sequence
from dataclasses import replace
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx, nn

from densenas.graph.copying import copied
from densenas.graph.layer import PLAIN_LAYERS
from densenas.space.channelwise import select_channels
from densenas.space.genotype import Genotype, States
from densenas.space.host_libraries import adapt_to_library
from densenas.space.junction import Conv, Junction
from densenas.space.origin import mark_origin, notes, origin_of
from densenas.space.surgery import (
    merge_tokens,
    narrow,
    narrowed_supernet,
    replace_layers,
    resize_calls,
    skip_blocks,
)
from densenas.space.thin_layers import centre_window, resized
from densenas.space.wiring import Wiring, junction_inputs

Step = tuple[str, Genotype]
"""A genotype, and the path of the module that was extracted by it."""

_GENOTYPE, _STEPS = "densenas_genotype", "densenas_steps"
_BUILT_INS = int, float, bool, len, min, max


def extract(model: nn.Module, genotype: Genotype, *, fill: bool = True) -> nn.Module:
    """A new module with only what `genotype` keeps. Without `fill`, it awaits its weights.

    A genotype with junctions gives a graph module of plain layers, with the gates folded in. Any
    other gives a copy of the model's own class. It computes what `model` does with all that was
    dropped at zero. With `load_state_dict` it rebuilds a derived network from the original model.

    >>> import densenas
    >>> from densenas.search_spaces.asdcn import ASDCN
    >>> genotype = densenas.Genotype({
    ...     "blocks.0.layer1": {"input": "full"},
    ...     "blocks.0.layer2": {"input": "cut", "layer1": "pointwise"},
    ... })
    >>> network = densenas.extract(ASDCN(blocks=1, layers=2), genotype)
    >>> network.get_submodule("blocks.0.layer2.pointwise")
    Conv2d(16, 16, kernel_size=(1, 1), stride=(1, 1))
    """
    if genotype.base is not None:
        model = extract(model, genotype.base, fill=fill)
    changes = genotype.changes
    if genotype.junctions:
        network: nn.Module = _without_junctions(narrowed_supernet(model, changes), genotype)
        # A junction's layer has become its `full`.
        paths = {path: re.sub(r"\.layer$", ".full", path) for path in changes}
        present = dict(network.named_modules())
        moved = {path if path in present else paths[path]: each for path, each in changes.items()}
        ranks = {path: c for path, c in moved.items() if (c.rank or c.moves) and path in present}
        replace_layers(network, ranks, fill=fill)
    else:
        network = copied(model)
        narrow(network, changes)
        replace_layers(network, changes, fill=fill)
        resize_calls(network, changes)
        skip_blocks(network, changes)
        merge_tokens(network, changes)
        adapt_to_library(network, model, changes)
    mark_origin(network, origin_of(model))
    notes(network)[_STEPS] = [*steps_of(model), ("", replace(genotype, base=None))]
    return mark(network, genotype)


def mark(network: nn.Module, genotype: Genotype) -> nn.Module:
    """Notes in `network` how it was made, so that it can be saved."""
    notes(network)[_GENOTYPE] = genotype
    return network


def genotype_of(model: nn.Module) -> Genotype | None:
    """The genotype by which a module was extracted, if it was."""
    return notes(model).get(_GENOTYPE)


def steps_of(model: nn.Module) -> list[Step]:
    """All that was done to `model` and to its parts, in order."""
    steps = list(notes(model).get(_STEPS) or [("", genotype_of(model))])
    for name, child in model.named_children():
        inner = [(f"{name}.{path}".rstrip("."), done) for path, done in steps_of(child)]
        steps += [step for step in inner if step not in steps]
    return [(path, done) for path, done in steps if done and done != Genotype({})]


def _without_junctions(supernet: fx.GraphModule, genotype: Genotype) -> fx.GraphModule:
    """Takes `supernet` apart."""
    wiring, training = Wiring(supernet), supernet.training
    module, graph = wiring.module, wiring.module.graph
    states = wiring.genotype(genotype.junctions).junctions
    alive = wiring.alive(states)
    dead = [node for node in graph.nodes if node not in alive]
    junctions = {n: j for n in graph.nodes if isinstance(j := wiring.layer(n), Junction)}
    for node, junction in junctions.items():
        if node in alive:
            kept = states.get(node.target) or dict.fromkeys(junction.sources, "full")
            _replace(module, node, junction, kept)
    for node in reversed(dead):
        graph.erase_node(node)
    for node in graph.nodes:  # unpickling traces again, and must not step into plain Python
        is_python = isinstance(node.target, FunctionType) or node.target in _BUILT_INS
        if is_python and not node.target.__module__.startswith("torch"):
            node.meta["is_wrapped"] = True
    derived = fx.GraphModule(module, graph, type(module).__name__)
    for container in derived.modules():
        if type(container) is nn.Module:
            container.training = training
    derived.training = training
    return derived


def untrained(model: nn.Module, genotype: Genotype) -> nn.Module:
    """From a fresh model, with weights as large as for layers that were built this small."""
    network = extract(model, genotype)
    originals = dict(model.named_modules())
    for path, module in network.named_modules():
        original = originals.get(path)
        layer = original.layer if isinstance(original, Junction) else original
        if not isinstance(layer, PLAIN_LAYERS):
            continue
        inner = [module] if type(module) is type(layer) else module.children()
        parts = [part for part in inner if isinstance(part, PLAIN_LAYERS)]
        fan_in = sum(_first_weight(part)[0].numel() for part in parts)
        if fan_in != layer.weight[0].numel():
            for part in parts:
                part.weight.data *= (layer.weight[0].numel() / fan_in) ** 0.5
    return network


def _first_weight(layer: nn.Module) -> Tensor:
    """Of a low-rank factorisation, that of the factor which reads the input."""
    return [part for part in layer.modules() if isinstance(part, PLAIN_LAYERS)][-1].weight


def _columns(widths: Sequence[int], chosen: list[bool]) -> Tensor:
    """The indices of the channels of the chosen sources."""
    mask = torch.tensor(chosen, device="cpu")
    return mask.repeat_interleave(torch.tensor(widths, device="cpu")).nonzero().flatten()


def _replace(module: fx.GraphModule, node: fx.Node, junction: Junction, states: States) -> None:
    """By one layer for the full connections and one for the pointwise, each with its steps."""
    graph, layer, steps = module.graph, junction.layer, junction.steps
    module.set_submodule(str(node.target), layers := nn.ModuleDict())

    def through(name: str, part: nn.Module, x: fx.Node) -> fx.Node:
        layers[name] = part
        return graph.call_module(f"{node.target}.{name}", (x,))

    gated, bias = junction.gated_weight().detach(), layer.bias
    must_copy = junction.copies_sources or any(getattr(step, "inplace", False) for step in steps)
    total: Any = None
    with graph.inserting_before(node):
        for state in ("full", "pointwise"):
            chosen = [each == state for each in states.values()]
            inputs = [x for x, is_in in zip(junction_inputs(node), chosen, strict=True) if is_in]
            if not inputs:
                continue
            x = inputs[0]
            if len(inputs) > 1 or must_copy:
                x = graph.call_function(torch.cat, (inputs, junction.dim))
            if len(steps):
                kept = _columns(list(junction.sources.values()), chosen)
                x = through(f"{state}_steps", select_channels(steps, kept, junction.channels), x)
            is_pointwise = state == "pointwise"
            if is_pointwise and isinstance(layer, Conv) and (window := centre_window(layer)):
                x = graph.call_function(operator.getitem, (x, window))
            weight = gated[:, _columns(junction.widths, chosen)]
            x = through(state, resized(layer, weight, bias, pointwise=is_pointwise), x)
            total = x if total is None else graph.call_method("add_", (total, x))
            bias = None
    node.replace_all_uses_with(total)
    graph.erase_node(node)
