"""Which nodes of a graph share memory: by working in place, or by sharing parameters."""

import operator
from collections import Counter
from operator import attrgetter

import torch
from networkx.utils import UnionFind
from torch import Tensor, fx, nn

from densenas.graph.layer import PLAIN_LAYERS
from densenas.space.junction import Junction

_ALLOCATING = {torch.cat, torch.add, operator.add, operator.mul, "add", "mul"}
_MUTATING_OPERATORS = ("setitem", "iadd", "isub", "imul", "itruediv")


def mutates_input(node: fx.Node) -> bool:
    """Whether `node` changes its first argument in place."""
    if node.op == "call_module":
        assert node.graph.owning_module is not None
        layer = node.graph.owning_module.get_submodule(str(node.target))
        return getattr(layer, "inplace", False) is True
    name = node.target if node.op == "call_method" else getattr(node.target, "__name__", "")
    by_name = str(name).endswith("_") and name not in ("and_", "or_", "is_", "not_")
    return name in _MUTATING_OPERATORS or by_name or node.kwargs.get("inplace") is True


def protect_sources(module: fx.GraphModule) -> None:
    """Has a junction copy its sources, as a concatenation does, if one is later overwritten."""
    nodes, memory = list(module.graph.nodes), UnionFind()
    layers = {n: module.get_submodule(n.target) for n in nodes if n.op == "call_module"}
    for node in nodes:
        # Whatever is not known to make a new tensor may return a view of its input.
        is_layer = isinstance(layers.get(node), (Junction, *PLAIN_LAYERS))
        if not is_layer and node.target not in _ALLOCATING:
            memory.union(node, *node.all_input_nodes[:1])
    overwritten = set()
    for node in reversed(nodes):
        if isinstance(junction := layers.get(node), Junction):
            junction.copies_sources = any(memory[x] in overwritten for x in node.all_input_nodes)
        elif mutates_input(node):
            overwritten.add(memory[node])


def _held_parameters(module: fx.GraphModule, node: fx.Node) -> list[Tensor]:
    if node.op not in ("call_module", "get_attr"):
        return []
    held = attrgetter(str(node.target))(module)
    if isinstance(held, nn.Module):
        return list(held.parameters())
    return [held] if isinstance(held, nn.Parameter) else []


def private_layers(module: fx.GraphModule) -> dict[fx.Node, nn.Module]:
    """The layers whose parameters no other node uses."""
    held = {node: _held_parameters(module, node) for node in module.graph.nodes}
    uses = Counter(id(parameter) for parameters in held.values() for parameter in parameters)
    return {
        node: module.get_submodule(node.target)
        for node, parameters in held.items()
        if node.op == "call_module" and all(uses[id(parameter)] == 1 for parameter in parameters)
    }
