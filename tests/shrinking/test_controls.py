import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from densenas.graph.cost import count
from densenas.runs.configuration.contract import _random_genotype
from densenas.search_spaces.crdn import CRDN
from densenas.shrinking.controls import ranked_by_alpha, rule_of_thumb, shuffled
from densenas.space.derived import extract
from densenas.space.wiring import Wiring

from toys import small_asdcn, with_random_alpha


@given(st.integers(0, 1000))
def test_controls_cost_exactly_what_the_genotype_does(seed):
    supernet = with_random_alpha(CRDN(blocks=1, units=3, layers=3, channels=4, growth=2))
    wiring, x = Wiring(supernet), torch.rand(1, 3, 4, 4)
    genotype = _random_genotype(wiring, seed)
    for control in (
        shuffled(wiring.module, genotype, seed),
        ranked_by_alpha(wiring.module, genotype),
    ):
        assert count(extract(supernet, control), x) == count(extract(supernet, genotype), x)
        assert control.count("pointwise") == genotype.count("pointwise")


def test_a_shuffle_forgets_where_the_states_were():
    wiring = Wiring(small_asdcn(layers=4))
    genotype = rule_of_thumb(wiring)
    draws = [
        shuffled(wiring.module, genotype, random.Random(n).getrandbits(16)) for n in range(100)
    ]
    full = [draw.junctions["blocks.0.layer4"]["layer3"] == "full" for draw in draws]
    assert sum(full) / len(full) == pytest.approx(4 / 10, abs=0.12)


def test_alpha_gives_the_richest_states_to_the_largest_gates():
    supernet = small_asdcn()
    supernet.blocks[0].layer2.alpha.data = torch.tensor([0.5, -0.5])
    supernet.blocks[0].layer3.alpha.data = torch.tensor([-1.0, 2.0, 0.0])
    wiring = Wiring(supernet)
    assert ranked_by_alpha(wiring.module, rule_of_thumb(wiring)).junctions == {
        "blocks.0.layer1": {"input": "full"},
        "blocks.0.layer2": {"input": "full", "layer1": "pointwise"},
        "blocks.0.layer3": {"input": "pointwise", "layer1": "full", "layer2": "pointwise"},
    }


def test_the_rule_of_thumb():
    states = rule_of_thumb(Wiring(small_asdcn())).junctions["blocks.0.layer3"]
    assert states == {"input": "pointwise", "layer1": "pointwise", "layer2": "full"}
