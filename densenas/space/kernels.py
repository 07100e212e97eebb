"""Faster ways to the same numbers, for a junction's forward and backward passes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable
from torch.overrides import TorchFunctionMode, has_torch_function

INPUT, WEIGHT, OUTPUT = range(3)


def summed_convolution(
    sources: Sequence[Tensor], weights: Sequence[Tensor], bias: Tensor | None, layer: Any
) -> Tensor:
    """One convolution a source, so that no concatenation is made, or kept for backward."""
    geometry = layer.stride, layer.padding, layer.dilation, False, [0] * len(layer.stride), 1
    total = None
    for source, weight in zip(sources, weights, strict=True):
        part = _Convolution.apply(OUTPUT, geometry, source, weight, None)
        total = part if total is None else total.add_(part)
    assert total is not None
    return _add_bias(total, bias)


def _add_bias(output: Tensor, bias: Tensor | None) -> Tensor:
    return output if bias is None else output.add_(bias.view(-1, *[1] * (output.ndim - 2)))


class _Convolution(Function):
    """⟨conv(input, weight), output⟩ is linear in each of the three. This is its gradient in one.

    That gradient's own derivatives are again of this form, so every order runs on the three
    tuned kernels. PyTorch's second derivative convolves with image-sized kernels instead.
    """

    @staticmethod
    def forward(ctx: Any, wanted: int, geometry: Any, *operands: Any) -> Tensor:
        """The operand at `wanted` gives only a shape, and the output's may be None."""
        x, weight, y = operands
        ctx.wanted, ctx.geometry = wanted, geometry
        ctx.save_for_backward(*(None if i == wanted else each for i, each in enumerate(operands)))
        if wanted == OUTPUT:
            return torch.convolution(x, weight, None, *geometry)
        mask = [wanted == INPUT, wanted == WEIGHT, False]
        return torch.ops.aten.convolution_backward(y, x, weight, None, *geometry, mask)[wanted]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        operands = list(ctx.saved_tensors)
        operands[ctx.wanted] = gradient

        def gradient_in(slot: int) -> Tensor | None:
            if slot == ctx.wanted or not (ctx.needs_input_grad[2 + slot] and _is_asked(ctx, slot)):
                return None
            own = [each.detach() if i == slot else each for i, each in enumerate(operands)]
            return _Convolution.apply(slot, ctx.geometry, *own)

        return None, None, *map(gradient_in, (INPUT, WEIGHT, OUTPUT))


def _is_asked(ctx: Any, slot: int) -> bool:
    """Whether this backward pass uses the gradient, which `needs_input_grad` does not tell."""
    node = ctx.next_functions[slot][0]
    return not node.next_functions or torch._C._will_engine_execute_node(node)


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
    """Inside it, convolutions and concatenations get the second derivatives above."""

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
                y = _Convolution.apply(OUTPUT, geometry, x, weight.view_as(weight), None)
                return _add_bias(y, bias)
        return func(*args, **kwargs or {})


def _plain(*tensors: Tensor) -> bool:
    """Real, of one rank, and of no subclass with operations of its own."""
    return not has_torch_function(tensors) and all(
        x.is_floating_point() and x.ndim == tensors[0].ndim for x in tensors
    )


class GateProbe(Function):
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
