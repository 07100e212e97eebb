"""Published networks, as their authors wrote them."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from densenas import extract, relax
from densenas.space.wiring import Wiring

nets = pytest.importorskip("monai.networks.nets")

NARROW = {"features": (4, 4, 4, 8, 8, 4)}
NETWORKS = {
    "DenseNet121-2d": (lambda: nets.DenseNet121(2, 1, 3, growth_rate=4), 58, (45, 38)),
    "DenseNet121-3d": (lambda: nets.DenseNet121(3, 1, 3, 8, growth_rate=2), 58, (33, 37, 34)),
    "BasicUNet": (lambda: nets.BasicUNet(2, dropout=0.1, **NARROW), 4, (45, 38)),
    "BasicUNetPlusPlus": (lambda: nets.BasicUNetPlusPlus(2, **NARROW), 10, (45, 38)),
}


def halved(wiring):
    """Cuts every second source, counting from the last."""
    return wiring.genotype(
        {
            name: {s: ("full", "cut")[i % 2] for i, s in enumerate(reversed(junction.sources))}
            for name, junction in wiring.junctions.items()
        }
    )


@pytest.mark.parametrize("name", NETWORKS)
def test_relaxes_exactly_and_derives_to_less(name, assert_same, count):
    build, junctions, odd = NETWORKS[name]
    model, x = build(), torch.randn(2, 1, *odd)
    supernet = relax(model, torch.randn(1, 1, *[32] * len(odd)))
    assert_same(supernet, model, x)
    assert count(supernet) == count(model)

    wiring = Wiring(supernet)
    assert len(wiring.junctions) == junctions
    derived = extract(supernet, halved(wiring))
    assert count(derived) < count(model)
    tree_leaves(derived(x))[0].square().mean().backward()
    assert all(parameter.grad is not None for parameter in derived.parameters())
