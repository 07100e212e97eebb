"""Builds the plain network that a genotype describes."""

import copy
import operator
from collections.abc import Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx, nn

from densenas.space.channelwise import select_channels
from densenas.space.genotype import Genotype, State, States
from densenas.space.junction import Conv, Junction, Layer, searched_junctions
from densenas.space.tracing import trace
from densenas.space.wiring import Wiring, junction_inputs


def extract(model: nn.Module, genotype: Genotype) -> fx.GraphModule:
    """A new module of plain layers with only what `genotype` keeps, gates folded in.

    It computes what `model` does with the cut gates, and the outer taps of pointwise connections,
    at zero. With `load_state_dict` it rebuilds a derived network from the original model.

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
    wiring = Wiring(copy.deepcopy(trace(model)))
    module, graph = wiring.module, wiring.module.graph
    states = wiring.genotype(genotype.junctions).junctions
    alive = wiring.alive(states)
    dead = [node for node in graph.nodes if node not in alive]
    junctions = {n: j for n in graph.nodes if isinstance(j := wiring.layer(n), Junction)}
    for node, junction in junctions.items():
        if node in alive:
            name = str(node.target)
            kept = states.get(name) or dict.fromkeys(junction.sources, "full")
            module.set_submodule(name, _plain_layers(junction, kept))
            _replace(node, junction, kept)
    for node in reversed(dead):
        graph.erase_node(node)
    for node in graph.nodes:  # unpickling traces again, and must not step into plain Python
        is_python = isinstance(node.target, FunctionType) or node.target in (
            int,
            float,
            bool,
            len,
            min,
            max,
        )
        if is_python and not node.target.__module__.startswith("torch"):
            node.meta["is_wrapped"] = True
    derived = fx.GraphModule(module, graph, type(module).__name__)
    for container in derived.modules():
        if type(container) is nn.Module:
            container.training = model.training
    derived.training = model.training
    return derived


def untrained(supernet: nn.Module, genotype: Genotype) -> fx.GraphModule:
    """From a fresh supernet, with weights as large as for layers built with this fan-in."""
    network = extract(supernet, genotype)
    for name, junction in searched_junctions(supernet).items():
        kept = _kept(genotype.junctions[name])
        weights = [network.get_parameter(f"{name}.{state}.weight") for state in kept]
        for weight in weights:
            weight.data *= (junction.layer.weight.numel() / sum(map(Tensor.numel, weights))) ** 0.5
    return network


def _columns(widths: Sequence[int], states: States, state: State) -> Tensor:
    """The indices of the channels whose source is in `state`."""
    chosen = torch.tensor([s == state for s in states.values()], device="cpu")
    return chosen.repeat_interleave(torch.tensor(widths, device="cpu")).nonzero().flatten()


def _kept(states: States) -> list[State]:
    both: list[State] = ["full", "pointwise"]
    return [state for state in both if state in states.values()]


def _plain_layers(junction: Junction, states: States) -> nn.ModuleDict:
    """One layer for the full connections and one for the pointwise, each with its steps."""
    layers = nn.ModuleDict()
    gated, bias = junction.gated_weight().detach(), junction.layer.bias
    for state in _kept(states):
        weight = gated[:, _columns(junction.widths, states, state)]
        layers[state] = _resized(junction.layer, weight, bias, pointwise=state == "pointwise")
        bias = None
        if len(junction.steps):
            channels = _columns(list(junction.sources.values()), states, state)
            layers[f"{state}_steps"] = select_channels(junction.steps, channels, junction.channels)
    return layers


def _resized(layer: Layer, weight: Tensor, bias: Tensor | None, *, pointwise: bool) -> Layer:
    common: dict[str, Any] = {"bias": bias is not None, "device": "meta"}
    new: Layer
    if isinstance(layer, nn.Linear):
        new = nn.Linear(weight.shape[1], len(weight), **common)
    else:
        geometry: dict[str, Any] = {"padding": layer.padding, "dilation": layer.dilation}
        if pointwise:
            for axis, size in enumerate(layer.kernel_size, start=2):
                weight = weight.narrow(axis, size // 2, 1)
            geometry = {"padding": tuple(max(margin, 0) for margin in _margins(layer))}
        if any(geometry["padding"]):
            geometry["padding_mode"] = layer.padding_mode
        kind: Any = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[weight.ndim - 3]
        kernel = tuple(weight.shape[2:])
        new = kind(weight.shape[1], len(weight), kernel, layer.stride, **geometry, **common)
    new.weight = nn.Parameter(weight.contiguous(), layer.weight.requires_grad)
    if bias is not None:
        new.bias = nn.Parameter(bias.detach().clone(), bias.requires_grad)
    return new.train(layer.training)


def _margins(layer: Conv) -> list[int]:
    """How far the centre tap goes past the input's edge on each axis; below 0 it stays inside."""
    if layer.padding == "same":
        return [0] * len(layer.kernel_size)
    padding: Any = [0] * len(layer.kernel_size) if layer.padding == "valid" else layer.padding
    axes = zip(padding, layer.dilation, layer.kernel_size, strict=True)
    return [pad - dilation * (size // 2) for pad, dilation, size in axes]


def _replace(node: fx.Node, junction: Junction, states: States) -> None:
    graph, sources = node.graph, junction_inputs(node)
    total = None
    with graph.inserting_before(node):
        for state in _kept(states):
            inputs = [x for x, s in zip(sources, states.values(), strict=True) if s == state]
            in_place = junction.copies_sources or any(
                getattr(s, "inplace", 0) for s in junction.steps
            )
            if len(inputs) > 1 or in_place:
                x = graph.call_function(torch.cat, (inputs, junction.dim))
            else:
                x = inputs[0]
            if len(junction.steps):
                x = graph.call_module(f"{node.target}.{state}_steps", (x,))
            if state == "pointwise":
                x = _cropped(x, junction.layer)
            x = graph.call_module(f"{node.target}.{state}", (x,))
            total = x if total is None else graph.call_method("add_", (total, x))
    assert total is not None
    node.replace_all_uses_with(total)
    graph.erase_node(node)


def _cropped(x: fx.Node, layer: Layer) -> fx.Node:
    assert not isinstance(layer, nn.Linear)
    margins = _margins(layer)
    if min(margins) >= 0:
        return x
    window = [slice(-margin, margin) if margin < 0 else slice(None) for margin in margins]
    index: Any = (..., *window)
    return x.graph.call_function(operator.getitem, (x, index))
