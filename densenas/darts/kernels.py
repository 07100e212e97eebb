"""Quicker second derivatives, for second-order steps of α."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.overrides import TorchFunctionMode, has_torch_function

from densenas.space.convolution import OUTPUT, Convolution, add_bias


class _Concatenation(Function):
    """PyTorch's second derivative pads each part with zeros to the whole, and adds them up."""

    @staticmethod
    def forward(ctx: Any, dim: int, *parts: Tensor) -> Tensor:
        ctx.dim, ctx.widths = dim, [part.shape[dim] for part in parts]
        return torch.cat(parts, dim)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *gradient.split(ctx.widths, ctx.dim)


class QuickSecondDerivatives(TorchFunctionMode):
    """Inside it, convolutions and concatenations use `Convolution` and `_Concatenation`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        usual = not kwargs and len(args) == (2 if func is torch.cat else 7)
        if usual and func is torch.cat and _plain(*args[0]):
            return _Concatenation.apply(args[1], *args[0])
        if usual and func in (torch.conv1d, torch.conv2d, torch.conv3d):
            x, weight, bias, *steps, groups = args
            if _plain(x, weight) and all(isinstance(each, tuple) for each in steps):
                if torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64:
                    mixed = torch.get_autocast_dtype(x.device.type)
                    x, weight = x.to(mixed), weight.to(mixed)
                geometry = *steps, False, [0] * (x.ndim - 2), groups
                # Of a view, unlike of a parameter, autograd tells whether its gradient is asked.
                y = Convolution.apply(OUTPUT, geometry, x, weight.view_as(weight), None)
                return add_bias(y, bias)
        return func(*args, **kwargs or {})


def _plain(*tensors: Tensor) -> bool:
    """Real, of one rank, and of no subclass with operations of its own."""
    return not has_torch_function(tensors) and all(
        x.is_floating_point() and x.ndim == tensors[0].ndim for x in tensors
    )
