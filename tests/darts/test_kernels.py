from contextlib import nullcontext

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from densenas.darts.kernels import QuickSecondDerivatives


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


class Annotated(torch.Tensor):
    """As MONAI's images are."""


@pytest.mark.parametrize(
    ("dtype", "kind"), [(torch.float32, Annotated), (torch.cfloat, torch.Tensor)]
)
def test_other_kinds_of_tensor_keep_pytorchs_derivatives(dtype, kind):
    layer, x = nn.Conv1d(2, 2, 3, dtype=dtype), torch.randn(1, 1, 5, dtype=dtype).as_subclass(kind)

    def slope(mode):
        with mode:
            output = layer(torch.cat([x, x], 1))
        return torch.autograd.grad(output.abs().sum(), layer.weight, create_graph=True)

    torch.testing.assert_close(slope(QuickSecondDerivatives()), slope(nullcontext()))
