"""Carries out a genotype's changes on a model's own modules, in place."""

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, fx, nn

from densenas.graph.attributes import is_size
from densenas.graph.layer import PLAIN_LAYERS, is_transposed_linear
from densenas.graph.sized_calls import Resize, ResizedMethod
from densenas.graph.token_merging import MergingForward
from densenas.space.aliasing import mutates_input
from densenas.space.baking import bake, computes_weights
from densenas.space.changes import Change, indices, spans
from densenas.space.genotype import GenotypeError
from densenas.space.junction import Junction
from densenas.space.skipping import SkippedForward
from densenas.space.thin_layers import Constant, Joined, linear, thinned
from densenas.space.tracing import trace
from densenas.space.unpacked_attention import UnpackedAttention, can_unpack, leave_fused_paths

Changes = Mapping[str, Change]
REPLACEMENTS: dict[str, Callable[[nn.Module, dict[str, Any]], nn.Module]] = {}
"""For each of a change's `moves`, what builds the new module from the old one and its settings."""


def narrow(model: nn.Module, changes: Changes) -> None:
    """Drops channels: slices the tensors, and sets the attributes that hold their sizes."""
    sliced: dict[int, Tensor] = {}
    for path, change in changes.items():
        if not change.keep and not change.sizes:
            continue
        module = _module(model, path)
        for name, kept in change.keep.items():
            tensor = module._parameters.get(name, module._buffers.get(name))
            runs = [spans(text) for text in kept]
            if tensor is None or tensor.ndim != len(runs) or _exceeds(runs, tensor.shape):
                raise _misfit(path, f"has no tensor '{name}' of that size")
            sliced[id(tensor)] = _sliced(tensor, runs)
        for name, size in change.sizes.items():
            old: Any = vars(module).get(name)
            if not is_size(old) or isinstance(old, int) != isinstance(size, int):
                raise _misfit(path, f"has no size '{name}'")
            vars(module)[name] = type(old)(size)
    # By identity, so that tied weights stay tied.
    for module in model.modules():
        for held in (module._parameters, module._buffers):
            held |= {name: sliced[id(old)] for name, old in held.items() if id(old) in sliced}


def replace_layers(model: nn.Module, changes: Changes, *, fill: bool = True) -> None:
    """After `narrow`: folds, cuts, factorises and removes layers."""
    new: dict[int, nn.Module] = {}
    for path, change in changes.items():
        if change.baked:
            if not computes_weights(module := _module(model, path)):
                raise _misfit(path, "has no weight norm or other parametrisation")
            bake(module)
        if change.unpacked:
            if not can_unpack(packed := _module(model, path)):
                raise _misfit(path, "is no plain nn.MultiheadAttention")
            new[id(packed)] = UnpackedAttention(packed)  # type: ignore[arg-type]
        if change.folded or change.removed or change.rank or change.full or change.pointwise:
            module = _module(model, path)
            new[id(module)] = _replacement(module, path, change, fill)
        for name, settings in change.moves.items():
            if name not in REPLACEMENTS:
                raise _misfit(path, f"needs the move '{name}', which has not been defined")
            module = _module(model, path)
            new[id(module)] = REPLACEMENTS[name](new.get(id(module), module), settings)
    for module in list(model.modules()):
        module._modules |= {name: new.get(id(old), old) for name, old in module._modules.items()}
    leave_fused_paths(model)


def resize_calls(model: nn.Module, changes: Changes) -> None:
    for path, change in changes.items():
        by_method: dict[str, list[Resize]] = defaultdict(list)
        for resize in change.calls:
            by_method[resize.method].append(resize)
        for name, resizes in by_method.items():
            module = _module(model, path)
            if isinstance(module, fx.GraphModule) or name in vars(module):
                raise _misfit(path, f"holds a size in its {name}, which is not its own Python")
            if not callable(getattr(type(module), name, None)):
                raise _misfit(path, f"has no method '{name}'")
            vars(module)[name] = ResizedMethod(module, name, resizes)


def skip_blocks(model: nn.Module, changes: Changes) -> None:
    for path, change in changes.items():
        if change.skipped:
            if not isinstance(_module(model, f"{path}.{change.skipped.constant}"), Constant):
                raise _misfit(path, f"cannot be skipped while '{change.skipped.constant}' remains")
            block = _module(model, path)
            vars(block)["forward"] = SkippedForward(block, change.skipped)


def merge_tokens(model: nn.Module, changes: Changes) -> None:
    percents = {path: change.merged for path, change in changes.items() if change.merged}
    for path in percents:
        if not isinstance(_module(model, path), nn.Linear):
            raise _misfit(path, "is no linear layer")
    if percents:
        prefix = max(changes[path].prefix for path in percents)
        vars(model)["forward"] = MergingForward(model, percents, prefix)


def narrowed_supernet(supernet: nn.Module, changes: Changes) -> fx.GraphModule:
    """A traced copy, with its channels and branches dropped and its connections still whole."""
    module = copy.deepcopy(trace(supernet))
    narrow(module, changes)
    for node in module.graph.nodes:
        junction = module.get_submodule(node.target) if node.op == "call_module" else None
        if not isinstance(junction, Junction):
            continue
        each = sum(junction.widths) // junction.channels
        widths = [width // each for width in junction.widths]
        junction.sources = dict(zip(junction.sources, widths, strict=True))
        if changes.get(f"{node.target}.layer", Change()).removed:
            module.set_submodule(node.target, Constant(junction.layer, bias=True))
            first, *others = node.all_input_nodes
            node.args, node.kwargs = (first,), {}
            # Left in the graph, a ReLU in place would pass for a side effect that must stay.
            for source in (x for x in others if not x.users and mutates_input(x)):
                if all(len(x.users) == 1 for x in source.all_input_nodes):
                    module.graph.erase_node(source)
    module.recompile()
    module.training = supernet.training
    return module


def _replacement(module: Any, path: str, change: Change, fill: bool) -> nn.Module:
    if change.folded and isinstance(module, Junction):
        return Joined(module)
    if change.folded:
        folded = _module(module, change.folded)
        return folded.requires_grad_(any(p.requires_grad for p in module.parameters()))
    if is_transposed_linear(module):
        weight = nn.Parameter(module.weight.detach().T, module.weight.requires_grad)
        module = linear(weight, module.bias).train(module.training)
    if type(module) not in PLAIN_LAYERS or getattr(module, "groups", 1) != 1:
        if change.removed:
            return nn.Identity()
        raise _misfit(path, "is no plain convolution or linear layer")
    if change.removed:
        return Constant(module, bias=not change.unread)
    full, pointwise, width = spans(change.full), spans(change.pointwise), module.weight.shape[1]
    if _exceeds([full, pointwise], [width, width]) or (change.rank or 0) > module.weight.numel():
        raise _misfit(path, "has too few channels")
    if (change.rank and pointwise) or (change.split and isinstance(module, nn.Linear)):
        raise _misfit(path, "cannot have such a low-rank factorisation")
    full = full or ([] if pointwise else [(0, width)])
    return thinned(module, full, pointwise, change.rank, split=change.split, fill=fill)


def _sliced(tensor: Tensor, runs: list[list[tuple[int, int]]]) -> Tensor:
    kept = tensor.detach()
    for dim, along in enumerate(runs):
        if along:
            kept = kept.index_select(dim, torch.tensor(indices(along), device=kept.device))
    return nn.Parameter(kept, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else kept


def _exceeds(runs: list[list[tuple[int, int]]], sizes: Any) -> bool:
    pairs = zip(runs, sizes, strict=True)
    return any(not start < end <= size for along, size in pairs for start, end in along)


def _module(model: nn.Module, path: str) -> nn.Module:
    try:
        return model.get_submodule(path)
    except AttributeError:
        raise _misfit(path, "is missing") from None


def _misfit(path: str, problem: str) -> GenotypeError:
    return GenotypeError(
        f"The genotype does not fit this network: '{path}' {problem}. "
        "Use the network and options that it was made for.",
        path,
    )
