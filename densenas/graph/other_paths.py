"""Keeps the code that a recorded run did not reach working: early exits, experts, other methods.

What such code reads cannot be seen, only bounded. It can get hold of the values that pass through
the modules around it, and of those between a model's stages and blocks, but not of those inside a
block that it is no part of.
"""

import inspect
import math
from collections import defaultdict
from collections.abc import Sequence

from torch import Tensor, nn

from densenas.graph.channels import Channels, Labels
from densenas.graph.paths import ancestors
from densenas.graph.tape import Op, Tape, Value

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def unreached_weights(tapes: Sequence[Tape]) -> dict[str, Value]:
    return {
        name: value
        for name, value in tapes[0].held.items()
        if _is_weight(value.constant)
        if not any(_has_rows(op) for tape in tapes for op in tape.held[name].consumers)
    }


def _is_weight(x: Tensor | None) -> bool:
    """A matrix among the buffers may be one too, such as the centres of classes."""
    if x is None or x.numel() < 2:
        return False
    return isinstance(x, nn.Parameter) or (x.ndim == 2 and x.is_floating_point())


def _has_rows(op: Op) -> bool:
    return not any(0 in value.shape for value in op.outputs)


def pin_what_they_may_read(
    model: nn.Module, tapes: Sequence[Tape], channels: Channels
) -> set[Value]:
    """For the weights that no tape reached. Returns the values, which must also not fall away."""
    if not (unreached := unreached_weights(tapes)):
        return set()
    name = max(unreached, key=lambda name: max(unreached[name].shape))
    # A concatenation or a flattening may lie between, so any narrower value could be a part. A
    # method of the model may also take a slice of a wider one.
    may_slice = any(_is_named_by_a_method(model, name) for name in unreached)
    widest = math.inf if may_slice else max(unreached[name].shape)
    reason = f"'{name.rpartition('.')[0] or name}' did not run on the data, and may read it"
    scopes = {path for name in unreached for path in ancestors(name)} | set(_outside_blocks(model))
    exposed = set()
    for value in {value for tape in tapes for path in scopes for value in tape.visible[path]}:
        for labels in channels.of(value):
            if labels is not None and len(labels) <= widest:
                channels.pin(labels, reason)
                exposed.add(value)
    return exposed


def _is_named_by_a_method(model: nn.Module, weight: str) -> bool:
    """Of the nearest module around it that is not one of PyTorch's."""
    for path in reversed(ancestors(weight.rpartition(".")[0])):
        if not (kind := type(model.get_submodule(path))).__module__.startswith("torch.nn"):
            attribute = weight.removeprefix(path).lstrip(".").partition(".")[0]
            methods = dict(inspect.getmembers(kind, inspect.isfunction))
            methods.pop("__init__", None)
            return any(attribute in inspect.unwrap(x).__code__.co_names for x in methods.values())
    return False


def tie_across_branches(tape: Tape, channels: Channels) -> None:
    """Where Python decides by the data, any value may take the place of another of its width."""
    from_data: set[Value] = set()
    deciding: dict[str, Op] = {}
    for op in tape.ops:
        if any(value.floating or value in from_data for value in op.activations):
            from_data.update(op.outputs)
            if not op.outputs and op.name not in ("set", "data_ptr"):
                deciding.setdefault(op.module, op)
    for path, op in deciding.items():
        alike: dict[tuple[int, int, int], list[Labels]] = defaultdict(list)
        for value in (value for value in tape.visible[path] if value.floating):
            for dim, labels in enumerate(channels.of(value)):
                alike[value.ndim, dim, value.shape[dim]].append(labels)
        for axes in alike.values():
            channels.tie(op, *axes)


def _outside_blocks(module: nn.Module, path: str = "") -> list[str]:
    """A block is a member of a container that has a `forward` of its own."""
    paths = [path]
    for name, child in module.named_children():
        if isinstance(child, _CONTAINERS) or not isinstance(module, _CONTAINERS):
            paths += _outside_blocks(child, f"{path}.{name}".lstrip("."))
    return paths
