"""Gives junctions to a model that was written without them."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import fx, nn

from densenas.errors import DenseNASError
from densenas.graph.paths import path_matcher
from densenas.graph.running import devices_of, placed_like, seeded
from densenas.space.aliasing import protect_sources
from densenas.space.junction import Junction, searched_junctions
from densenas.space.relaxing import equivalence
from densenas.space.relaxing.calls import Trace
from densenas.space.relaxing.example import Example
from densenas.space.relaxing.exploring import Explorer, weight_uses
from densenas.space.relaxing.merging import MODE
from densenas.space.relaxing.rewriting import insert_junctions
from densenas.space.relaxing.runtime import Mode
from densenas.space.relaxing.sites import find_sites
from densenas.space.relaxing.working_copy import WorkingCopy, describe


def relax(
    model: nn.Module,
    example_input: Any,
    *,
    include: Iterable[str] = (),
    exclude: Iterable[str] = (),
) -> nn.Module:
    """A copy of `model` in which every layer that reads a concatenation is a junction.

    The copy computes what `model` does, in both modes and at other sizes. Layers that cannot be
    junctions stay as they are, and `skipped` gives the reasons.

    Args:
        model: any module, trained or not. It is left untouched.
        example_input: a tensor, a tuple of positional arguments or a dict of keyword arguments.
            A small one is quickest.
        include: if given, only these layers. A name is a module's path, and covers all inside
            it; `*` and `?` are wildcards.
        exclude: not these layers.

    >>> import torch, densenas
    >>> class Block(torch.nn.Module):
    ...     def __init__(self):
    ...         super().__init__()
    ...         self.grow = torch.nn.Conv2d(3, 8, 3, padding=1)
    ...         self.fuse = torch.nn.Conv2d(11, 3, 1)
    ...     def forward(self, image):
    ...         return self.fuse(torch.cat([image, self.grow(image).relu()], 1))
    >>> supernet = densenas.relax(Block(), torch.rand(1, 3, 8, 8))
    >>> supernet.fuse.sources
    {'image': 3, 'grow': 8}
    """
    if not isinstance(model, nn.Module):
        raise DenseNASError(f"relax takes a torch.nn.Module, not a {type(model).__name__}.")
    example = Example.of(model, example_input)
    example.bind(model)
    included, excluded = (
        path_matcher(model, include, empty=True),
        path_matcher(model, exclude, empty=False),
    )
    with torch.inference_mode(False), seeded(0, *devices_of(model)):
        return _relax(
            WorkingCopy(model),
            example,
            excluded,
            lambda name: included(name) and not excluded(name),
        )


def skipped(relaxed: nn.Module) -> dict[str, str]:
    """What `relax` left as it was, by name, with the reason.

    >>> import torch, densenas
    >>> class Block(torch.nn.Module):
    ...     def __init__(self):
    ...         super().__init__()
    ...         self.plain = torch.nn.Conv1d(4, 2, 1)
    ...         self.grouped = torch.nn.Conv1d(4, 2, 1, groups=2)
    ...     def forward(self, x):
    ...         both = torch.cat([x, x.sin()], 1)
    ...         return self.plain(both) + self.grouped(both)
    >>> densenas.skipped(densenas.relax(Block(), torch.rand(1, 2, 8)))
    {'grouped': 'it is a grouped convolution'}
    """
    return dict(getattr(relaxed, "meta", {}).get("skipped", {}))


def _relax(
    replica: WorkingCopy,
    example: Example,
    excluded: Callable[[str], bool],
    chosen: Callable[[str], bool],
) -> fx.GraphModule:
    model = replica.model
    try:
        example = _in_its_precision(model, example)
        expected = equivalence.run(model, example, training=False)
    except Exception as error:
        raise DenseNASError(
            f"The model does not run on the example input: {describe(error)}. "
            "Give an input of the shape, type and device that it takes."
        ) from error
    explorer = Explorer(replica, example, excluded, chosen)
    graph, traces = explorer.run()

    uses = weight_uses(traces)
    sites, obstacles = find_sites(graph, model, uses)
    sites = [site for site in sites if chosen(site.name)]
    left = explorer.skipped | {k: v for k, v in obstacles.items() if k not in explorer.skipped}
    if not sites and not searched_junctions(model):
        raise _nothing_to_search(left)
    junctions = insert_junctions(graph, model, sites, uses)
    relaxed = _assemble(graph, model, junctions, traces)
    protect_sources(relaxed)
    relaxed.meta["skipped"] = {name: why for name, why in left.items() if name not in junctions}

    equivalence.check(relaxed, example, expected, training=False)
    equivalence.check_elsewhere(relaxed, model, example)
    for junction in junctions.values():
        weight = junction.layer.weight
        junction.alpha = nn.Parameter(weight.new_zeros(len(junction.sources)), weight.requires_grad)
    return relaxed


def _in_its_precision(model: nn.Module, example: Example) -> Example:
    """A task's example is as its loader made it, whatever the model's device and precision."""
    try:
        equivalence.run(model, example, training=False)
    except (RuntimeError, ValueError):
        return Example(*placed_like(model, (example.args, example.kwargs)))
    return example


def _assemble(
    graph: fx.Graph, model: nn.Module, junctions: dict[str, Junction], traces: list[Trace]
) -> fx.GraphModule:
    """A module with just the parts that `graph` names."""
    parts: dict[str, Any] = {
        MODE: Mode().train(model.training),
        **dict(model.named_modules()),
        **junctions,
    }
    parts.update([*model.named_parameters(), *model.named_buffers()])
    for trace in reversed(traces):
        parts |= {name: tensor.detach().clone() for name, tensor in trace.constants.items()}
    for node in graph.nodes:
        node.meta.clear()
    # Built twice: only from a module does it hold its parts in the order in which they run.
    relaxed = fx.GraphModule(fx.GraphModule(parts, graph), graph, type(model).__name__)
    for path, module in relaxed.named_modules():
        if module is relaxed or type(module) is nn.Module:
            module.training = parts.get(path, model).training
    return relaxed


def _nothing_to_search(left: dict[str, str]) -> DenseNASError:
    if not left:
        return DenseNASError(
            "The model has nothing to search: no convolution or linear layer reads a "
            "concatenation of channels. Join inputs with torch.cat, or check include and exclude."
        )
    name, reason = next(iter(left.items()))
    more = f", and so were {len(left) - 1} more" if len(left) > 1 else ""
    return DenseNASError(
        f"The model has nothing to search: '{name}' was left alone because {reason}{more}. "
        "A junction needs a plain convolution or linear layer that reads a concatenation."
    )
