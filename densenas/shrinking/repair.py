"""Refits what a genotype keeps, so that the derived network works before any retraining.

The dense and the thinned network run side by side, one node at a time. Each layer behind a cut is
refitted by least squares from what it reads now to what it wrote before. So it makes up for the
errors of the layers ahead of it too, which repairing each junction on its own would let grow.
"""

import copy
import itertools
from functools import partial
from typing import Any

import networkx as nx
import torch
from torch import Tensor, fx, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from densenas.graph.running import mode
from densenas.shrinking.calibration import Calibration
from densenas.shrinking.refitting import norm_inputs, refit, renormalise
from densenas.space.aliasing import private_layers
from densenas.space.genotype import Genotype
from densenas.space.wiring import Wiring

MEMORY = 2**30
"""Bytes of activations held at once. Large batches make it use fewer of them."""


@torch.no_grad()
def repaired(wiring: Wiring, genotype: Genotype, batches: Calibration) -> fx.GraphModule:
    """A copy of the supernet, with weights from which to extract `genotype`."""
    thinned = Wiring(copy.deepcopy(wiring.module))
    changed = [
        thinned.nodes[name]
        for name, states in genotype.junctions.items()
        if set(states.values()) != {"full"}
    ]
    behind = itertools.chain.from_iterable(nx.bfs_layers(thinned.flow, changed))
    affected = set(behind) & thinned.alive(genotype.junctions)
    refittable = affected & _free_to_change(thinned)
    with mode(wiring.module, training=False), mode(thinned.module, training=False):
        inputs = _inputs_that_fit(wiring.module, batches)
        before, after = _Lockstep(wiring.module, inputs), _Lockstep(thinned.module, inputs)
        nodes = zip(wiring.module.graph.nodes, thinned.module.graph.nodes, strict=True)
        for dense_node, node in nodes:
            with norm_inputs(wiring.layer(dense_node) if node in refittable else None) as moments:
                targets = before.run(dense_node)
            if node in refittable:
                layer = thinned.module.get_submodule(node.target)
                renormalise(layer, moments, partial(after.rehearse, node))
                states = list(genotype.junctions.get(node.target, {}).values())
                rectified = _feeds_only_a_relu(node, thinned)
                refit(layer, states, after.first_arguments(node), targets, rectified=rectified)
            after.run(node)
    return thinned.module


class _Lockstep:
    """Runs a graph on several batches, one node at a time."""

    def __init__(self, module: fx.GraphModule, inputs: list[tuple[Any, ...]]) -> None:
        self.runs = [fx.Interpreter(module) for _ in inputs]
        for run, arguments in zip(self.runs, inputs, strict=True):
            own = tree_map_only(Tensor, Tensor.clone, arguments)
            run.args_iter = iter(module.graph.process_inputs(*own))

    def first_arguments(self, node: fx.Node) -> list[Any]:
        pairs = [run.fetch_args_kwargs_from_env(node) for run in self.runs]
        return [next(iter([*args, *kwargs.values()]), None) for args, kwargs in pairs]

    def rehearse(self, node: fx.Node) -> None:
        """Runs a layer on copies, since it may work in place."""
        for run in self.runs:
            args, kwargs = tree_map_only(Tensor, Tensor.clone, run.fetch_args_kwargs_from_env(node))
            run.call_module(node.target, args, kwargs)

    def run(self, node: fx.Node) -> list[Any]:
        for run in self.runs:
            run.env[node] = run.run_node(node)
            for spent in run.user_to_last_uses.get(node, []):
                del run.env[spent]
        return [run.env[node] for run in self.runs]


def _free_to_change(wiring: Wiring) -> set[fx.Node]:
    """Not layers that are used twice, nor those that the user froze while training others."""
    all_frozen = not any(p.requires_grad for p in wiring.module.parameters() if p.ndim > 1)
    return set(wiring.nodes.values()) | {
        node
        for node, layer in private_layers(wiring.module).items()
        if all_frozen or all(parameter.requires_grad for parameter in layer.parameters())
    }


def _inputs_that_fit(module: fx.GraphModule, batches: Calibration) -> list[tuple[Any, ...]]:
    inputs = map(batches.inputs, batches)
    first = next(inputs)
    trial, peak = _Lockstep(module, [first]), 1
    for node in module.graph.nodes:
        trial.run(node)
        held = tree_leaves(list(trial.runs[0].env.values()))
        peak = max(peak, sum(value.nbytes for value in held if isinstance(value, Tensor)))
    return [first, *itertools.islice(inputs, max(0, MEMORY // (2 * peak) - 1))]


def _feeds_only_a_relu(node: fx.Node, wiring: Wiring) -> bool:
    def is_relu(user: fx.Node) -> bool:
        name = getattr(user.target, "__name__", user.target)
        return name in ("relu", "relu_") or type(wiring.layer(user)) is nn.ReLU

    return len(node.users) == 1 and all(map(is_relu, node.users))
