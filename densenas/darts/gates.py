"""The gates' gradient for first-order steps of α, without the weights' gradients."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable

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
