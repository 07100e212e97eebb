"""Refits what a genotype keeps, so that the derived network works before any retraining.

The dense and the thinned network run side by side, one node at a time. Each layer behind a cut is
refitted by least squares from what it reads now to what it wrote before. So it makes up for the
errors of the layers ahead of it too, which repairing each junction on its own would let grow.
"""

import copy
import itertools
from collections import Counter
from collections.abc import Iterable
from typing import Any

import networkx as nx
import torch
from torch import Tensor, fx, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_leaves, tree_map_only

from densenas.searching.calibration import Calibration
from densenas.searching.features import MAX_FEATURES, Features, Moments
from densenas.space.genotype import Genotype, State
from densenas.space.junction import Junction
from densenas.space.tracing import mode
from densenas.space.wiring import Wiring

MEMORY = 2**30
"""Bytes of activations held at once. Large batches make it use fewer of them."""

_PLAIN_LAYERS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear)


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
    uses = Counter(
        id(parameter)
        for node in thinned.module.graph.nodes
        if (layer := thinned.layer(node)) is not None
        for parameter in layer.parameters()
    )
    with mode(wiring.module, training=False), mode(thinned.module, training=False):
        inputs = _inputs_that_fit(wiring.module, batches)
        before, after = _Lockstep(wiring.module, inputs), _Lockstep(thinned.module, inputs)
        nodes = zip(wiring.module.graph.nodes, thinned.module.graph.nodes, strict=True)
        for dense_node, node in nodes:
            targets, layer = before.run(dense_node), thinned.layer(node)
            if node in affected and layer is not None and _used_once(layer, uses):
                states = list(genotype.junctions.get(str(node.target), {}).values())
                _renormalise(layer, after.arguments(node))
                _refit(layer, states, after.arguments(node), targets)
            after.run(node)
    return thinned.module


class _Lockstep:
    """Runs a graph on several batches, one node at a time."""

    def __init__(self, module: fx.GraphModule, inputs: list[tuple[Any, ...]]) -> None:
        self.runs = [fx.Interpreter(module) for _ in inputs]
        for run, arguments in zip(self.runs, inputs, strict=True):
            own = tree_map_only(Tensor, Tensor.clone, arguments)
            run.args_iter = iter(module.graph.process_inputs(*own))

    def arguments(self, node: fx.Node) -> list[tuple[Any, ...]]:
        pairs = [run.fetch_args_kwargs_from_env(node) for run in self.runs]
        return [(*args, *kwargs.values()) for args, kwargs in pairs]

    def run(self, node: fx.Node) -> list[Any]:
        for run in self.runs:
            run.env[node] = run.run_node(node)
            for spent in run.user_to_last_uses.get(node, []):
                del run.env[spent]
        return [run.env[node] for run in self.runs]


def _used_once(layer: nn.Module, uses: Counter[int]) -> bool:
    """A layer that is used twice cannot be fitted to one of its uses."""
    return all(uses[id(parameter)] == 1 for parameter in layer.parameters())


def _inputs_that_fit(module: fx.GraphModule, batches: Calibration) -> list[tuple[Any, ...]]:
    inputs = map(batches.task.inputs, batches)
    first = next(inputs)
    trial, peak = _Lockstep(module, [first]), 1
    for node in module.graph.nodes:
        trial.run(node)
        held = tree_leaves(list(trial.runs[0].env.values()))
        peak = max(peak, sum(value.nbytes for value in held if isinstance(value, Tensor)))
    return [first, *itertools.islice(inputs, max(0, MEMORY // (2 * peak) - 1))]


def _renormalise(layer: nn.Module, arguments: Iterable[tuple[Any, ...]]) -> None:
    """Sets the statistics of batch norms to those of what they read now."""
    norms = [m for m in layer.modules() if isinstance(m, _BatchNorm) and m.track_running_stats]
    if not norms:
        return
    momenta = [norm.momentum for norm in norms]
    for norm in norms:
        norm.reset_running_stats()
        norm.momentum, norm.training = None, True
    for each in arguments:
        layer(*tree_map_only(Tensor, Tensor.clone, each))
    for norm, momentum in zip(norms, momenta, strict=True):
        norm.momentum, norm.training = momentum, False


def _refit(
    module: nn.Module,
    states: list[State],
    arguments: list[tuple[Any, ...]],
    targets: list[Tensor],
) -> None:
    layer: Any = module.layer if isinstance(module, Junction) else module
    if type(layer) not in _PLAIN_LAYERS or getattr(layer, "groups", 1) != 1:
        return
    if isinstance(module, Junction):
        states = states or ["full"] * len(module.sources)
        features = Features(layer, module.gated_weight(), module.widths, states)
        if module.alpha is not None:
            module.alpha.zero_()
    else:
        features = Features(layer, layer.weight, [layer.weight.shape[1]], ["full"])
    layer.weight.copy_(features.as_weight(features.weight))
    if features.size > MAX_FEATURES:
        return
    moments = Moments(features, len(arguments))
    for (x,), target in zip(arguments, targets, strict=True):
        x = module.gather(x) if isinstance(module, Junction) else x
        moments.add(x, target - layer(x))
    weight, bias = moments.fit()
    layer.weight += features.as_weight(weight)
    if layer.bias is not None:
        layer.bias += bias.to(layer.bias)
