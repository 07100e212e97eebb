"""Gives junctions to a model that was written without them."""

import random
from collections.abc import Iterable
from functools import reduce
from itertools import product
from operator import or_
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from densenas.errors import DenseNASError
from densenas.graph.nested import leaves
from densenas.graph.paths import path_matcher
from densenas.graph.running import arguments, devices_of, placed_like, seeded
from densenas.graph.tape import held_tensors
from densenas.space.aliasing import protect_sources
from densenas.space.junction import Junction, searched_junctions
from densenas.space.relaxing.calls import Trace
from densenas.space.relaxing.example import Example
from densenas.space.relaxing.exploring import Explorer
from densenas.space.relaxing.frames import describe
from densenas.space.relaxing.merging import MODE
from densenas.space.relaxing.rewriting import insert_junctions
from densenas.space.relaxing.runtime import Mode
from densenas.space.relaxing.sites import find_sites
from densenas.space.relaxing.working_copy import WorkingCopy, rehearsal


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
    example = Example(*arguments(model, example_input))
    if not example.tensors:
        raise DenseNASError(
            "The example input holds no tensor. "
            "Give a tensor, a tuple of arguments or a dict of keyword arguments."
        )
    example.bind(model)
    included = path_matcher(model, include, empty=True)
    excluded = path_matcher(model, exclude, empty=False)
    with torch.inference_mode(False), seeded(0, *devices_of(model)):
        replica = WorkingCopy(model)
        try:
            example = _in_its_precision(replica.model, example)
            expected = _outputs(replica.model, example, training=False)
        except Exception as error:
            raise DenseNASError(
                f"The model does not run on the example input: {describe(error)}. "
                "Give an input of the shape, type and device that it takes."
            ) from error
        return _relax(Explorer(replica, example, included, excluded), expected)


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


def _relax(explorer: Explorer, expected: Any) -> fx.GraphModule:
    model, example = explorer.replica.model, explorer.example
    graph, traces = explorer.run()

    uses = reduce(or_, (trace.uses for trace in traces))  # the most in any one run
    sites, obstacles = find_sites(graph, model, uses)
    sites = [site for site in sites if explorer.is_chosen(site)]
    left = explorer.skipped | {k: v for k, v in obstacles.items() if k not in explorer.skipped}
    if not sites and not searched_junctions(model):
        raise _nothing_to_search(left)
    junctions = insert_junctions(graph, model, sites, uses)
    relaxed = _assemble(graph, model, junctions, traces)
    protect_sources(relaxed)
    relaxed.meta["skipped"] = {name: why for name, why in left.items() if name not in junctions}

    _check(relaxed, example, expected, training=False)
    _check_elsewhere(relaxed, model, example)
    for junction in junctions.values():
        weight = junction.layer.weight
        junction.alpha = nn.Parameter(weight.new_zeros(len(junction.sources)), weight.requires_grad)
    return relaxed


def _in_its_precision(model: nn.Module, example: Example) -> Example:
    """A task's example is as its loader made it, whatever the model's device and precision."""
    try:
        _outputs(model, example, training=False)
    except (RuntimeError, ValueError):
        return placed_like(model, example)
    return example


def _assemble(
    graph: fx.Graph, model: nn.Module, junctions: dict[str, Junction], traces: list[Trace]
) -> fx.GraphModule:
    """A module with just the parts that `graph` names."""
    parts: dict[str, Any] = {MODE: Mode().train(model.training), **dict(model.named_modules())}
    parts |= junctions | held_tensors(model)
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


def _outputs(model: nn.Module, example: Example, *, training: bool) -> Any:
    """The output, and the next random numbers outside PyTorch: a graph never draws those."""
    example = example.cloned()
    with rehearsal(model, training), torch.no_grad():
        output = model(*example.args, **example.kwargs)
        return output, random.random(), np.random.random()


def _check_elsewhere(relaxed: nn.Module, model: nn.Module, example: Example) -> None:
    """Compares them in both modes, at the first other size, and length, that both accept."""
    for training, others in product((False, True), (example.others, example.lengths)):
        for other in others():
            try:
                expected = _outputs(model, other, training=training)
            except Exception:  # Many models take some sizes only.
                continue
            if _check(relaxed, other, expected, training=training):
                break


def _check(relaxed: nn.Module, example: Example, expected: Any, *, training: bool) -> bool:
    """Raises if the outputs differ. False if the relaxed model declines the input."""
    try:
        if _same(_outputs(relaxed, example, training=training), expected):
            return True
        fault = "computes something else"
    except DenseNASError:
        return False
    except Exception as error:
        fault = f"raises {describe(error)}"
    shape = "×".join(map(str, example.tensors[0].shape))
    raise DenseNASError(
        f"Once traced, the model {fault} in {'train' if training else 'eval'} mode at {shape}. "
        "Code around a concatenation may keep state, or use NumPy, TorchScript or Python's random: "
        "move it into a module of its own, or exclude the block."
    )


def _same(actual: Any, expected: Any) -> bool:
    ours, theirs = leaves(actual), leaves(expected)
    return ours.keys() == theirs.keys() and all(_close(ours[at], theirs[at]) for at in ours)


def _close(actual: Any, expected: Any) -> bool:
    if not isinstance(actual, Tensor) or not isinstance(expected, Tensor):
        return type(actual) is type(expected) and actual == expected
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    if not expected.is_floating_point() or not expected.numel():
        return torch.equal(actual, expected)
    share = max(1e-4, 8 * torch.finfo(expected.dtype).eps)
    scale = expected.nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(actual, expected, rtol=0, atol=share * scale, equal_nan=True)
