"""Recognises the channel-wise steps between a concatenation and a layer."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn

from densenas.space.channelwise import NORMS, select_channels
from densenas.space.relaxing.calls import flatten

_ALIKE = (
    *("ReLU", "ReLU6", "LeakyReLU", "ELU", "SELU", "CELU", "GELU", "SiLU", "Mish", "Softplus"),
    *("Sigmoid", "Tanh", "Hardswish", "Hardsigmoid", "Hardtanh"),
    *("Dropout", "Dropout1d", "Dropout2d", "Dropout3d", "AlphaDropout"),
)
_POOLS = ("MaxPool", "AvgPool", "AdaptiveMaxPool", "AdaptiveAvgPool")
_MODULES: dict[str, Callable[..., nn.Module]] = {
    name.lower(): getattr(nn, name)
    for name in [*_ALIKE, *(f"{pool}{rank}d" for pool in _POOLS for rank in (1, 2, 3))]
}
"""The module for each function that takes the same arguments, by name without underscores."""

_RESHAPES = ("flatten", "view", "reshape", "squeeze")
_SPATIAL = ("pad", "interpolate", "mean", "sum", "amax")


@dataclass
class Step:
    node: fx.Node
    modules: list[nn.Module] | None
    """Copies that do the same inside a junction, or None if it has to stay in the graph."""
    private: bool = False
    """Whether it has weights, statistics or randomness, so that two copies would differ."""


def as_step(node: fx.Node, root: nn.Module, axis: int) -> Step | None:
    """`node` as a step, if it treats each channel along `axis` of its first argument alone."""
    call = node.meta["call"]
    if call.shape is None or len(call.input_shapes) != 1:
        return None
    before, after = call.input_shapes[0], call.shape
    flattens = axis == 1 and after == (before[0], math.prod(before[1:]))
    if after[: axis + 1] != before[: axis + 1] and not flattens:
        return None
    if node.op == "call_module":
        return _module_step(node, root.get_submodule(str(node.target)), before, axis)
    name = getattr(node.target, "__name__", str(node.target)).replace("_", "")
    if name in ("contiguous", "clone"):
        return Step(node, [])
    if name in _RESHAPES:
        return Step(node, [nn.Flatten()] if flattens else None)
    if name in _MODULES or name in _SPATIAL:
        return Step(node, _function_as_modules(node, name, len(before)), "dropout" in name)
    return None


def _function_as_modules(node: fx.Node, name: str, rank: int) -> list[nn.Module] | None:
    args: tuple[Any, ...] = node.args[1:]
    kwargs: dict[str, Any] = {key: value for key, value in node.kwargs.items() if key != "inplace"}
    if "dropout" in name and not _is_mode(kwargs.pop("training", True)):
        return None
    if flatten((args, kwargs), fx.Node):
        return None
    if name in _MODULES:
        return [_out_of_place(_MODULES[name](*args, **kwargs))]
    options: dict[str, Any] = dict(zip(("dim", "keepdim"), args, strict=False)) | kwargs
    if name == "interpolate" and not kwargs.pop("antialias", False):
        return [nn.Upsample(*args, **kwargs)]
    if name == "mean" and 2 < rank < 6:
        axes = sorted(axis % rank for axis in flatten(options.get("dim"), int))
        if axes == list(range(2, rank)):
            pool = _MODULES[f"adaptiveavgpool{rank - 2}d"](1)
            return [pool] if options.get("keepdim") else [pool, nn.Flatten()]
    return None


def _is_mode(value: Any) -> bool:
    """Whether `value` is what the merging of both modes makes of `self.training`."""
    if not isinstance(value, fx.Node) or value.args[1:] != (False, True):
        return False
    return getattr(value.args[0], "op", None) == "call_module"


def _module_step(node: fx.Node, module: nn.Module, shape: tuple, axis: int) -> Step | None:
    stateful = bool(module.state_dict())
    if stateful and not (isinstance(module, (*NORMS, nn.PReLU)) and axis == 1):
        single_slope = isinstance(module, nn.PReLU) and module.num_parameters == 1
        if not single_slope:
            return None
    if len(node.args) != 1 or node.kwargs or has_hooks(module):
        return None
    step = _out_of_place(copy.deepcopy(module))
    try:
        channelwise, random = _try_out(copy.deepcopy(step), shape, axis)
    except Exception:  # Whatever it is, it does not take fewer channels.
        return None
    return Step(node, [step], stateful or random) if channelwise else None


def _try_out(module: nn.Module, shape: tuple, axis: int) -> tuple[bool, bool]:
    """Whether some channels alone give their part of the result, and whether it is random.

    Trying it covers the user's own activations and subclasses of norms, which no list could.
    """
    whole = nn.Sequential(module.to("cpu", torch.float32).requires_grad_(False))
    x, channels = torch.randn(2, *shape[1:]), shape[axis]
    state = torch.get_rng_state()
    copy.deepcopy(whole).train()(x.clone())
    random = not torch.equal(state, torch.get_rng_state())
    result = whole.eval()(x.clone())
    for kept in (torch.arange(0, channels, 2), torch.tensor([channels - 1])):
        part = select_channels(whole, kept, channels)(x.index_select(axis, kept))
        expected = result.unflatten(axis, (channels, -1)).index_select(axis, kept)
        if not torch.allclose(part, expected.flatten(axis, axis + 1), atol=1e-5, rtol=1e-4):
            return False, random
    return True, random


def _out_of_place(module: nn.Module) -> nn.Module:
    # A derived junction with one source left might otherwise overwrite it.
    for part in module.modules():
        if getattr(part, "inplace", False) is True:
            vars(part)["inplace"] = False
    return module


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)
