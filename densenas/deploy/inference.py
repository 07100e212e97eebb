"""A network laid out for inference in PyTorch."""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor, fx, nn

from densenas.deploy.folding import fold_scales
from densenas.graph.layer import PLAIN_LAYERS
from densenas.graph.nested import map_tensors, tensors
from densenas.graph.running import arguments, placed_like, quiet_trial
from densenas.space.aliasing import private_layers


def for_inference(model: nn.Module, example_input: Any) -> nn.Module:
    """A frozen copy of a network that computes the same, faster on large pictures.

    Residual scales are folded into the weights. On a CPU, where copying costs as much as
    convolving, each convolution over a concatenation becomes one a source, summed in place.
    `example_input` tells the sources' widths and checks the result, so it can be small.
    A network that `torch.fx` cannot trace is only frozen.

    >>> import torch, densenas
    >>> from densenas.search_spaces.asdcn import ASDCN
    >>> supernet, x = ASDCN(blocks=1), torch.rand(1, 3, 8, 8)
    >>> task = densenas.SuperResolution()
    >>> derived = densenas.derive(supernet, task, threshold=0.2, repair=False).model
    >>> densenas.for_inference(derived, x)(x).allclose(derived(x), atol=1e-6)
    True
    """
    with torch.no_grad():  # Or the copy of a script's parameters would not be leaves.
        frozen = copy.deepcopy(model).eval()
    for parameter in frozen.parameters():
        parameter.requires_grad_(False)
    if not any(type(layer) in PLAIN_LAYERS for layer in frozen.modules()):
        return frozen
    args, kwargs = arguments(frozen, placed_like(frozen, filled(example_input)))
    try:
        with quiet_trial():
            fold_scales(graph := fx.symbolic_trace(copy.deepcopy(frozen)))
            if next(graph.parameters()).is_cpu:
                bound = inspect.signature(graph.forward).bind(*args, **kwargs)
                bound.apply_defaults()
                graph = _without_concatenations(graph, bound.args)
            ours, theirs = (
                m(*map_tensors(Tensor.clone, args), **map_tensors(Tensor.clone, kwargs))
                for m in (graph, frozen)
            )
            pairs = zip(tensors(ours).values(), tensors(theirs).values(), strict=True)
            same = type(ours) is type(theirs) and all(a.allclose(b, 1e-3, 1e-4) for a, b in pairs)
    except Exception:  # Its forward is more than a graph can hold, so it stays as it is.
        return frozen
    return graph if same else frozen


def filled(example: Any) -> Any:
    """`example` with random tensors for those that are on the meta device."""
    random = torch.Generator().manual_seed(0)

    def real(x: Tensor) -> Tensor:
        return torch.rand(x.shape, generator=random).to(x.dtype) if x.is_meta else x

    return map_tensors(real, example)


def _without_concatenations(model: fx.GraphModule, inputs: tuple[Any, ...]) -> fx.GraphModule:
    run = fx.Interpreter(model, garbage_collect_values=False)
    run.run(*map_tensors(Tensor.clone, inputs))
    for node, layer in private_layers(model).items():
        if type(layer) is nn.Conv2d and layer.groups == 1 and (sources := _concatenated(node)):
            _split(model, node, layer, [(source, run.env[source].shape[1]) for source in sources])
            run.env[node.prev] = run.env[node]
            node.replace_all_uses_with(node.prev)
            cat = node.all_input_nodes[0]
            model.graph.erase_node(node)
            model.graph.erase_node(cat)
    return fx.GraphModule(model, model.graph, type(model).__name__).eval()


def _concatenated(node: fx.Node) -> list[fx.Node]:
    """The sources, if `node` directly follows their concatenation and is its only reader."""
    cat = node.prev
    if cat.target is not torch.cat or list(cat.users) != [node] or cat.args[1:] != (1,):
        return []
    return list(cat.args[0])  # type: ignore[arg-type]


def _split(
    model: fx.GraphModule, node: fx.Node, layer: nn.Conv2d, sources: list[tuple[fx.Node, int]]
) -> None:
    """Puts the sum before `node`."""
    total = None
    weights = layer.weight.split([width for _, width in sources], 1)
    with model.graph.inserting_before(node):
        for index, ((source, width), weight) in enumerate(zip(sources, weights, strict=True)):
            part = copy.deepcopy(layer)
            part.in_channels, part.weight = width, nn.Parameter(weight.contiguous(), False)
            part.bias = None if index else part.bias
            model.add_submodule(f"{node.target}_{index}", part)
            output = model.graph.call_module(f"{node.target}_{index}", (source,))
            total = output if total is None else model.graph.call_method("add_", (total, output))
