import pytest
import torch
from torch import nn
from torch.func import functional_call

from densenas import DenseNASError, Junction
from densenas.space import junction as junction_module

from toys import Plain, with_random_alpha

SOURCES = {"a": 2, "b": 3, "c": 1}
LAYERS = {
    "1-D": (lambda: nn.Conv1d(6, 4, 5, stride=2, padding=1), (9,)),
    "2-D": (lambda: nn.Conv2d(6, 4, 3, padding=2, dilation=2), (7, 6)),
    "3-D": (lambda: nn.Conv3d(6, 4, 3, padding=1, bias=False), (4, 3, 5)),
    "reflect": (lambda: nn.Conv2d(6, 4, 3, padding=1, padding_mode="reflect"), (5, 5)),
    "linear": (lambda: nn.Linear(6, 4), ()),
}


@pytest.fixture(params=[0, 10**9], ids=["summed", "concatenated"])
def path(request, monkeypatch):
    monkeypatch.setattr(junction_module, "SUM_FROM_VALUES", request.param)


@pytest.fixture(params=LAYERS)
def case(request):
    layer, size = LAYERS[request.param]
    junction = with_random_alpha(Junction(SOURCES, layer())).double()
    sources = [torch.randn(2, n, *size).double().requires_grad_() for n in SOURCES.values()]
    return junction, sources


def test_equal_alpha_is_the_dense_layer():
    junction = Junction.conv2d(SOURCES, 4)
    assert junction.alpha.abs().max() <= 1e-3
    nn.init.constant_(junction.alpha, 0.7)
    sources = [torch.randn(2, n, 5, 5) for n in SOURCES.values()]
    torch.testing.assert_close(junction(sources), junction.layer(torch.cat(sources, 1)))
    assert junction.shares() == pytest.approx(dict.fromkeys(SOURCES, 1 / 3))


def test_every_path_gives_the_plain_value_and_two_derivatives(path, case):
    junction, sources = case
    leaves = [*sources, *junction.parameters()]

    def derivatives(module):
        output = module(sources)
        first = torch.autograd.grad(output.tanh().sum(), leaves, create_graph=True)
        return output, first, torch.autograd.grad(sum(g.square().sum() for g in first), leaves)

    torch.testing.assert_close(derivatives(junction), derivatives(Plain(junction)))


def test_alpha_gets_its_gradient_from_constant_weights(path, case):
    junction, sources = case
    constant = {"layer.weight": junction.layer.weight.detach()}
    leaves = [junction.alpha, *sources]
    ours = functional_call(junction, constant, (sources,)).tanh().sum()
    plain = Plain(junction)(sources).tanh().sum()
    torch.testing.assert_close(
        torch.autograd.grad(ours, leaves), torch.autograd.grad(plain, leaves)
    )


def test_a_fixed_junction_has_no_alpha():
    junction = Junction.conv2d(SOURCES, 4, searched=False)
    assert [name for name, _ in junction.named_parameters()] == ["layer.weight", "layer.bias"]


@pytest.mark.parametrize(
    ("sources", "layer", "message"),
    [
        ({}, nn.Linear(1, 1), "at least one source"),
        (SOURCES, nn.Conv2d(5, 4, 3), "6 channels, but its layer takes 5"),
        (SOURCES, nn.Conv2d(6, 4, 3, groups=2), "grouped"),
    ],
)
def test_a_layer_that_does_not_fit_is_refused(sources, layer, message):
    with pytest.raises(DenseNASError, match=message):
        Junction(sources, layer)
