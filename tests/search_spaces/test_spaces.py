import copy

import pytest
import torch
from torch import nn

import densenas
from densenas.graph.cost import count
from densenas.runs.configuration.spaces import Space, installed_spaces
from densenas.search_spaces.asdcn import ASDCN
from densenas.search_spaces.crdn import CRDN
from densenas.search_spaces.gated import GatedNet
from densenas.space.wiring import Wiring
from densenas.tasks.sr.task import example_720p

from toys import parameter_count, small_asdcn


def test_the_built_in_spaces_are_registered():
    assert set(installed_spaces()) >= {"asdcb", "cascade", "crdn", "gated", "rsdb"}


@pytest.mark.parametrize("tail", ["subpixel", "attention"])
@pytest.mark.parametrize("scale", [2, 3, 4])
@pytest.mark.parametrize("name", installed_spaces())
def test_every_registered_space_keeps_the_contract(name, scale, tail):
    options = Space(name).preset("smoke")["space"] | {"tail": tail}
    assert densenas.check_space(name, scale=scale, **options) is None


def test_the_contract_catches_a_broken_space():
    class Idle(nn.Module):
        def __init__(self):
            super().__init__()
            self.used, self.idle = small_asdcn(), densenas.Junction.conv2d({"input": 3}, 3)

        def forward(self, x):
            return self.used(x)

    with pytest.raises(densenas.DenseNASError, match="nothing reads the junction 'idle'"):
        densenas.check_space(Idle)
    with pytest.raises(densenas.DenseNASError, match="×2 of 2×3×13×10 is not"):
        densenas.check_space(lambda: small_asdcn(scale=3))


@pytest.mark.parametrize(("scale", "params"), [(2, 518_163), (3, 518_163), (4, 529_179)])
def test_dense_asdcn_is_the_papers(scale, params):
    supernet = ASDCN(scale)
    dense = Wiring(supernet).dense()
    assert dense.connections == 210
    assert parameter_count(densenas.extract(supernet, dense)) == params


def test_143_connections_give_the_papers_363795_parameters():
    supernet = ASDCN()
    wiring = Wiring(supernet)
    states = copy.deepcopy(wiring.dense().junctions)
    spare = [(name, source) for name, row in states.items() for source in list(row)[1:]]
    for name, source in spare[:67]:
        states[name][source] = "cut"
    genotype = wiring.genotype(states)
    assert (genotype.connections, genotype.removed) == (143, [])
    assert parameter_count(densenas.extract(supernet, genotype)) == 363_795
    cost = count(densenas.extract(supernet, genotype), example_720p(2))
    assert cost.multi_adds == pytest.approx(90.3e9, rel=1e-3)


@pytest.mark.parametrize(("name", "connections"), [("rsdb", 144), ("cascade", 16), ("crdn", 160)])
def test_each_crdn_space_searches_its_own_part(name, connections):
    supernet = Space(name).build({"blocks": 1, "channels": 4, "growth": 2})
    assert Wiring(supernet).dense().connections == connections


def test_a_cascade_follows_equation_5():
    cascade = CRDN(blocks=1, units=2, layers=1, channels=4, growth=2).cascade.crsdb1
    for link in (cascade.link1, cascade.link2):
        nn.init.zeros_(link.alpha)
    x = torch.randn(1, 4, 5, 5)
    first = cascade.link1.layer(torch.cat([x, cascade.rsdb1(x)], 1)).relu()
    second = cascade.link2.layer(torch.cat([x, first, cascade.rsdb2(first)], 1)).relu()
    torch.testing.assert_close(cascade(x), second)


def test_cascade_and_scaling_switch_off():
    def rdn(residual_scale):
        torch.manual_seed(0)
        options = {"blocks": 1, "units": 2, "layers": 2, "channels": 4, "growth": 2}
        return CRDN(**options, cascade=False, residual_scale=residual_scale)

    assert not [name for name, _ in rdn(1).named_modules() if "link" in name]
    x = torch.randn(1, 4, 5, 5)
    scaled, whole = rdn(0.1).cascade.rsdb1(x) - x, rdn(1).cascade.rsdb1(x) - x
    torch.testing.assert_close(scaled, 0.1 * whole)


def test_a_gated_layer_reads_the_stream_as_it_is_by_then():
    block = GatedNet(blocks=1, layers=2, channels=4, growth=3).blocks[0]

    def gated(layer, *sources):
        nn.init.zeros_(layer.value.alpha)
        nn.init.zeros_(layer.gate.alpha)
        x = torch.cat(sources, 1)
        gate = layer.gate_filter(layer.gate.layer(x))
        return layer.value_filter(layer.value.layer(x)) / (1 + torch.exp(-4 * gate))

    x = torch.randn(1, 4, 5, 5)
    stream = x + block.mix1(first := gated(block.layer1, x))
    expected = stream + block.mix2(gated(block.layer2, stream, first))
    torch.testing.assert_close(block(x), expected)
