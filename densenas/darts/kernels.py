"""Quicker derivatives for steps of α: the gates' without the weights', and second ones."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable
from torch.overrides import TorchFunctionMode, has_torch_function

from densenas.space.convolution import OUTPUT, Convolution, add_bias
from densenas.space.junction import Junction


@contextmanager
def probed(junctions: Iterable[Junction]) -> Iterator[None]:
    """Within it, α gets its gradient from the sources' and no layer's weight needs one."""
    # Steps stand between a source and its gate, which the probe cannot see past.
    plain = [junction for junction in junctions if not len(junction.steps)]
    for junction in plain:
        junction.probe = _probe
    try:
        yield
    finally:
        for junction in plain:
            del junction.probe


def _probe(alpha: Tensor, sources: Sequence[Tensor]) -> Sequence[Tensor]:
    return _GateProbe.apply(alpha.log_softmax(0), *sources)


class _GateProbe(Function):
    """Passes sources through, and gives log(gate) its gradient: ⟨source, gradient to that source⟩.

    The gates can then be folded into the weights as constants, which need no gradient.
    """

    @staticmethod
    def forward(ctx: Any, log_gates: Tensor, *sources: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*sources)
        return tuple(source.view_as(source) for source in sources)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        return torch.stack(list(map(_dot, ctx.saved_tensors, gradients))), *gradients


def _dot(a: Tensor, b: Tensor) -> Tensor:
    if a.ndim == 4 and a.dtype == b.dtype and a.is_cpu:
        a, b = a.permute(0, 2, 3, 1), b.permute(0, 2, 3, 1)
        if a.is_contiguous() and b.is_contiguous():
            return torch.dot(a.flatten(), b.flatten())
    return (a * b).sum()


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
