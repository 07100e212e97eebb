from contextlib import nullcontext

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from densenas.space.kernels import QuickSecondDerivatives


@st.composite
def layers(draw):
    return draw(st.sampled_from([nn.Conv1d, nn.Conv2d, nn.Conv3d]))(
        4,
        6,
        draw(st.integers(1, 3)),
        **draw(st.sampled_from([{"stride": 2}, {"padding": 1}, {"padding": "valid"}])),
        dilation=draw(st.integers(1, 2)),
        groups=draw(st.integers(1, 2)),
        bias=draw(st.booleans()),
        padding_mode=draw(st.sampled_from(["zeros", "reflect"])),
        dtype=torch.float64,
    )


@given(layers(), st.booleans())
def test_quick_second_derivatives_are_pytorchs(layer, only_sources):
    sides = [6] * len(layer.stride)
    sources = [torch.randn(2, n, *sides, dtype=torch.float64, requires_grad=True) for n in (1, 3)]
    leaves = [*sources, *layer.parameters()]

    def derivatives(mode):
        with mode:
            output = layer(torch.cat(sources, 1))
        first = torch.autograd.grad(output.tanh().sum(), leaves, create_graph=True)
        size = sum(gradient.square().sum() for gradient in first)
        return output, first, torch.autograd.grad(size, sources if only_sources else leaves)

    torch.testing.assert_close(derivatives(QuickSecondDerivatives()), derivatives(nullcontext()))
