"""A junction's convolution as a sum over its sources, with quick derivatives of any order."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

INPUT, WEIGHT, OUTPUT = range(3)


def summed_convolution(
    sources: Sequence[Tensor], weights: Sequence[Tensor], bias: Tensor | None, layer: Any
) -> Tensor:
    """One convolution a source, so that no concatenation is made, or kept for backward."""
    geometry = layer.stride, layer.padding, layer.dilation, False, [0] * len(layer.stride), 1
    pairs = zip(sources, weights, strict=True)
    parts = (Convolution.apply(OUTPUT, geometry, source, weight, None) for source, weight in pairs)
    return add_bias(reduce(Tensor.add_, parts), bias)


def add_bias(output: Tensor, bias: Tensor | None) -> Tensor:
    return output if bias is None else output.add_(bias.view(-1, *[1] * (output.ndim - 2)))


class Convolution(Function):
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
            detached = [each.detach() if i == slot else each for i, each in enumerate(operands)]
            return Convolution.apply(slot, ctx.geometry, *detached)

        return None, None, *map(gradient_in, (INPUT, WEIGHT, OUTPUT))


def _is_asked(ctx: Any, slot: int) -> bool:
    """Whether this backward pass uses the gradient, which `needs_input_grad` does not tell."""
    node = ctx.next_functions[slot][0]
    return not node.next_functions or torch._C._will_engine_execute_node(node)
