import copy

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from densenas import DenseNASError, Genotype, Junction, extract
from densenas.graph.cost import Cost, count
from densenas.search_spaces.crdn import CRDN
from densenas.space.changes import Change
from densenas.space.derived import untrained
from densenas.space.wiring import Wiring

from toys import assert_same_state, parameter_count, plainly, small_asdcn, with_random_alpha


class Pair(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.mix = Junction({"a": 2, "b": 3}, layer)

    def forward(self, a, b):
        return self.mix([a, b])


def small_crdn():
    return with_random_alpha(CRDN(blocks=2, units=2, layers=2, channels=4, growth=2))


def draw_genotype(data, wiring, states):
    junctions = {}
    for name, junction in wiring.junctions.items():
        allowed = [s for s in states if s != "pointwise" or junction.has_pointwise]
        junctions[name] = {s: data.draw(st.sampled_from(allowed)) for s in junction.sources}
        junctions[name][data.draw(st.sampled_from(list(junction.sources)))] = "full"
    return wiring.genotype(junctions)


@given(st.data())
def test_derived_equals_the_supernet_with_cut_gates_at_zero(data):
    supernet, x = small_crdn(), torch.rand(1, 3, 6, 5)
    genotype = draw_genotype(data, Wiring(supernet), ["full", "cut"])
    torch.testing.assert_close(extract(supernet, genotype)(x), plainly(supernet, genotype)(x))


@given(st.data())
def test_counted_cost_is_the_real_cost(data):
    supernet, x = small_crdn(), torch.rand(1, 3, 6, 5)
    wiring = Wiring(supernet)
    genotype = draw_genotype(data, wiring, ["full", "pointwise", "cut"])
    derived = extract(supernet, genotype)
    with FlopCounterMode(display=False) as counter:
        derived(x)
    assert count(derived, x.to("meta")) == Cost(
        parameter_count(derived), counter.get_total_flops() // 2
    )


@given(
    dims=st.integers(1, 3),
    kernel=st.sampled_from([3, 5]),
    stride=st.integers(1, 3),
    dilation=st.integers(1, 2),
    padding=st.sampled_from([0, 1, 2, 5, "same", "valid"]),
    mode=st.sampled_from(["zeros", "reflect", "replicate", "circular"]),
)
def test_pointwise_is_the_centre_tap(dims, kernel, stride, dilation, padding, mode):
    assume(padding != "same" or stride == 1)
    conv = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[dims - 1]
    model = Pair(conv(5, 2, kernel, stride, padding, dilation, padding_mode=mode))
    inputs = [torch.randn(1, channels, *(11, 10, 12)[:dims]) for channels in (2, 3)]
    derived = extract(model, Genotype({"mix": {"a": "pointwise", "b": "full"}}))
    weight, centre = model.mix.layer.weight.data, (slice(None), slice(2), *[kernel // 2] * dims)
    kept = weight[centre].clone()
    weight[:, :2] = 0
    weight[centre] = kept
    torch.testing.assert_close(derived(*inputs), model(*inputs))


def test_a_unit_that_nothing_reads_is_gone():
    supernet = small_crdn()
    states = copy.deepcopy(Wiring(supernet).dense().junctions)
    states["cascade.crsdb1.link1"]["rsdb1"] = "cut"
    genotype = Wiring(supernet).genotype(states)
    assert genotype.removed == ["cascade.crsdb1.rsdb1.layer1", "cascade.crsdb1.rsdb1.layer2"]
    assert not [key for key in extract(supernet, genotype).state_dict() if "crsdb1.rsdb1" in key]


def test_the_result_is_plain_layers_and_shares_nothing_with_its_input():
    supernet = with_random_alpha(small_asdcn(tail="attention"))
    before = copy.deepcopy(supernet.state_dict())
    derived = extract(supernet, Wiring(supernet).dense())
    assert all(type(m).__module__.startswith("torch.") for m in derived.modules())
    for parameter in derived.parameters():
        parameter.data.zero_()
    assert_same_state(supernet.state_dict(), before)


def test_from_scratch_a_thinned_layer_starts_as_one_built_that_size():
    model = Pair(nn.Conv2d(5, 400, 3))
    layer = untrained(model, Genotype({"mix": {"a": "full", "b": "cut"}})).mix.full
    assert layer.weight.std().item() == pytest.approx(
        nn.Conv2d(2, 400, 3).weight.std().item(), 0.03
    )


def test_a_layer_that_reads_the_mode_stays_live():
    class Noisy(nn.Module):
        def forward(self, x):
            return nn.functional.dropout(x, 0.5, self.training)

    supernet, x = nn.Sequential(small_asdcn(), Noisy()), torch.rand(1, 3, 4, 4)
    derived = extract(supernet, Wiring(supernet).dense())
    assert (derived.train()(x) == 0).any()
    torch.testing.assert_close(derived.eval()(x), supernet.eval()(x))


@pytest.mark.parametrize(
    ("states", "message"),
    [
        ({"mix": {"a": "cut", "b": "cut"}}, "Every source of 'mix' is cut"),
        ({"mix": {"a": "pointwise", "b": "full"}}, "cannot be pointwise"),
        ({"mix": {"a": "full"}}, "lacks the source of 'mix' named 'b'"),
        ({"mixx": {"a": "full", "b": "full"}}, "Did you mean 'mix'"),
    ],
)
def test_a_genotype_that_does_not_fit_is_refused(states, message):
    with pytest.raises(DenseNASError, match=message):
        extract(Pair(nn.Conv2d(5, 2, 1)), Genotype(states))


def test_a_model_with_no_junction_is_sent_to_relax():
    with pytest.raises(DenseNASError, match=r"densenas\.relax"):
        Wiring(nn.Sequential(nn.Linear(2, 2)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_every_thin_layer_can_be_scripted():
    def network():
        convolutions = (nn.Conv2d(8, 8, 3, padding=1) for _ in range(4))
        return nn.Sequential(*convolutions, nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 6))

    forms = {
        "rank": {"0": Change(rank=2), "1": Change(rank=2, split=True), "4": Change(rank=2)},
        "connection": {"2": Change(full="0-1,4", pointwise="6-7"), "5": Change(full="1-3")},
        "branch": {"3": Change(removed=True), "5": Change(removed=True)},
        "unread": {"3": Change(removed=True, unread=True)},
    }
    x = torch.randn(2, 8, 5, 6)
    for changes in forms.values():
        small = extract(network(), Genotype({}, changes=changes))
        assert torch.jit.script(small)(x).equal(small(x))
