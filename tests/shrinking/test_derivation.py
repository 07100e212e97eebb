import copy
import itertools
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import densenas
from densenas.darts.threshold import threshold_states
from densenas.deploy import latency
from densenas.search_spaces.crdn import CascadeSpace
from densenas.shrinking import features, repair, sensitivity
from densenas.shrinking.calibration import Calibration
from densenas.shrinking.derivation import Deriver
from densenas.shrinking.options import Option, options
from densenas.shrinking.rule import Rule
from densenas.shrinking.selection import Selection, smallest
from densenas.space.wiring import Wiring

from toys import (
    Tabular,
    assert_same_state,
    parameter_count,
    small_asdcn,
    tabular_task,
    upscaling_task,
)


@pytest.fixture(scope="module")
def trained():
    torch.manual_seed(0)
    model, task = small_asdcn(blocks=2, channels=6), upscaling_task()
    densenas.search(model, task, steps=150, lr=5e-3, device="cpu")
    return model, task


def distance(ours, theirs, task):
    x = next(task.batches("all", 0))[0]
    return (ours(x) - theirs(x)).norm().item()


def test_the_threshold_rule_is_the_papers():
    shares = {"a": {"x": 0.1, "y": 0.0999, "z": 0.8001}, "b": {"x": 0.04, "y": 0.06}}
    assert threshold_states(shares, 0.1) == {
        "a": {"x": "full", "y": "cut", "z": "full"},
        "b": {"x": "cut", "y": "full"},
    }


@pytest.mark.parametrize("cost", ["params", "multi-adds"])
def test_a_budget_is_used_and_never_exceeded(trained, cost):
    deriver = Deriver(*trained)
    for share in (30, 45, 70, 100):
        rule = Rule(budget=f"{share}%", cost=cost, repair=False)
        found = deriver.derive(rule)
        assert parameter_count(found.model) == found.cost.params
        used = 100 * found.cost[rule.measure] / found.dense_cost[rule.measure]
        assert share - 7 < used <= share


def test_an_impossible_budget_is_refused_with_the_smallest(trained):
    # Head, tail and fusions, and one pointwise connection for each of six layers.
    least = 168 + 660 + 78 + 2 * 150 + 6 * 42
    with pytest.raises(densenas.DenseNASError, match=f"smallest possible budget is {least} "):
        densenas.derive(*trained, budget=least - 1)
    assert densenas.derive(*trained, budget=least).cost.params == least


def test_deriving_leaves_the_supernet_alone(trained):
    model, task = trained
    before = copy.deepcopy(model.state_dict())
    densenas.derive(model, task, budget="40%")
    assert_same_state(model.state_dict(), before)
    assert model.training


@pytest.mark.parametrize("rule", [{"budget": "50%"}, {"threshold": 0.34}])
def test_repair_brings_the_network_closer_to_the_supernet(trained, rule):
    model, task = trained
    repaired = densenas.derive(model, task, **rule)
    dropped = densenas.derive(model, task, **rule, repair=False)
    assert repaired.genotype == dropped.genotype
    assert distance(repaired.model, model, task) < 0.7 * distance(dropped.model, model, task)


class Mix(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.mix = densenas.Junction({"a": 2, "b": 2, "c": 2}, layer)

    def forward(self, x):
        return self.mix([x[:, :2], x[:, 2:4], x[:, 4:]])


def regression(model, size, make=lambda x: x):
    data = [make(x) for x in torch.randn(12, 16, 6, *size)]
    return densenas.Distillation(model, data, data)


@pytest.mark.parametrize("widest", [6000, 20], ids=["exact", "projected"])
@pytest.mark.parametrize(
    ("layer", "size"),
    [
        (lambda: nn.Conv1d(6, 2, 5, 2, 3, 2, padding_mode="circular"), (30,)),
        (lambda: nn.Conv2d(6, 2, 3, padding=1, bias=False), (6, 7)),
        (lambda: nn.Conv3d(6, 2, 3, (1, 2, 1), 1, padding_mode="reflect"), (4, 5, 3)),
        (lambda: nn.Linear(6, 2), ()),
    ],
    ids=["1-D", "2-D", "3-D", "linear"],
)
def test_a_source_that_copies_another_is_cut_for_free(monkeypatch, layer, size, widest):
    monkeypatch.setattr(features, "MAX_COLUMNS", widest)
    model = Mix(layer())
    weight = model.mix.layer.weight.data
    weight[:, 4:] = 0.8 * weight[:, :2]
    task = regression(model, size, lambda x: torch.cat([x[:, :4], 2 * x[:, :2]], 1))
    budget = parameter_count(model) - 3 - weight.numel() // 3
    found = densenas.derive(model, task, budget=budget)
    assert found.genotype.junctions["mix"]["b"] == "full"
    assert found.genotype.count("cut") == 1
    assert densenas.validate(found.model, task)["error"] < 0.02


def test_predicted_losses_are_those_of_least_squares(monkeypatch):
    monkeypatch.setattr(features, "DAMPING", 0)
    model = Mix(nn.Linear(6, 3)).double()
    mixing = torch.randn(6, 6).double()
    task = regression(model, (), lambda x: x.double() @ mixing + 1)
    wiring, batches = Wiring(model), Calibration(model, task, 0)
    ((name, measured),) = sensitivity.sensitivities(wiring, batches)
    x = torch.cat(list(batches))
    y = model(x).detach()
    for option in options(model.mix, measured, lambda s: wiring.junction_cost(name, s).params):
        kept = torch.tensor([s != "cut" for s in option.states.values()]).repeat_interleave(2)
        design = torch.cat([x[:, kept], torch.ones(len(x), 1)], 1)
        error = y - design @ torch.linalg.lstsq(design, y).solution
        expected = (error @ measured.curvature * error).sum() / len(x)
        assert option.loss == pytest.approx(expected.item(), rel=1e-5, abs=1e-25)


def test_little_memory_gives_the_same_genotype(trained, monkeypatch):
    roomy = densenas.derive(*trained, budget="50%").genotype
    monkeypatch.setattr(sensitivity, "MEMORY", 1)
    monkeypatch.setattr(repair, "MEMORY", 1)
    assert densenas.derive(*trained, budget="50%").genotype == roomy


@given(st.integers(0, 1000), st.floats(0, 1))
def test_the_choice_is_the_best_of_all_when_layers_fall_away(seed, share):
    wiring = Wiring(CascadeSpace(blocks=1, units=2, layers=1, channels=4, growth=2))
    rng, offered = random.Random(seed), {}
    for name, junction in wiring.junctions.items():
        rows = list(itertools.product(["full", "cut"], repeat=len(junction.sources)))[:-1]
        offered[name] = [
            Option(dict(zip(junction.sources, row, strict=True)), row.count("cut") + rng.random())
            for row in rows
        ]

    def loss(genotype):
        states = genotype.junctions
        return sum(o.loss for name in offered for o in offered[name] if o.states == states[name])

    everything = [
        wiring.genotype({name: o.states for name, o in zip(offered, choice, strict=True)})
        for choice in itertools.product(*offered.values())
    ]
    costs = [wiring.cost(genotype).params for genotype in everything]
    assert wiring.cost(smallest(wiring, "params")).params == min(costs)
    limit = round(min(costs) + share * (max(costs) - min(costs)))
    best = min(loss(g) for g, cost in zip(everything, costs, strict=True) if cost <= limit)
    found = Selection(wiring, offered, "params").within(limit)
    assert wiring.cost(found).params <= limit
    assert loss(found) == pytest.approx(best, rel=2e-3)


def test_normalisation_statistics_fit_the_derived_network():
    model, task = Tabular(), tabular_task()
    densenas.search(model, task, steps=100, lr=1e-2, order=2, device="cpu", seed=0)
    x = torch.cat([x for x, _ in itertools.islice(task.batches("all", 0), 6)])
    model.eval().norm.train()
    torch.optim.swa_utils.update_bn([model.second([x, model.first(x)])], model.norm)
    states = {"second": {"input": "cut", "first": "full"}}
    deriver = Deriver(model, task)
    genotype = deriver.wiring.genotype(deriver.wiring.dense().junctions | states)
    derived, seen = deriver.network(genotype, repair=True).eval(), []
    derived.norm.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    derived(x)
    torch.testing.assert_close(derived.norm.running_mean, seen[0].mean(0), atol=1e-3, rtol=0)
    torch.testing.assert_close(derived.norm.running_var, seen[0].var(0), atol=0, rtol=0.01)
    assert not model.norm.running_var.allclose(seen[0].var(0), rtol=0.1)


def test_crowded_junctions_get_half_unless_asked_otherwise():
    model, task = small_asdcn(layers=10, channels=2), upscaling_task()
    with pytest.warns(UserWarning, match="10 sources.*budget is 50%"):
        assert densenas.derive(model, task, repair=False).rule.budget == "50%"
    assert densenas.derive(model, task, threshold=0.05).rule.budget is None
    with pytest.warns(UserWarning, match="cut nothing"):
        assert densenas.derive(small_asdcn(), task).rule.threshold == 0.1


class Clock:
    """Stands in for a machine on which time is an overhead and a little for each weight."""

    def __init__(self, monkeypatch):
        self.now = 0.0
        monkeypatch.setattr(latency.time, "perf_counter", lambda: self.now)
        monkeypatch.setattr(latency, "torch_runner", lambda network, _: lambda: self.run(network))

    @staticmethod
    def seconds(network):
        return 0.05 + 1e-4 * parameter_count(network)

    def run(self, network):
        self.now += self.seconds(network)


def test_a_latency_budget_follows_the_measurements(trained, monkeypatch):
    Clock(monkeypatch)
    found = densenas.derive(*trained, budget="60%", cost="latency")
    dense = 0.05 + 1e-4 * found.dense_cost.params
    assert 0.54 * dense < Clock.seconds(found.model) <= 0.6 * dense
    assert found.timing.speed_up == pytest.approx(dense / Clock.seconds(found.model))
    assert Clock.seconds(densenas.derive(*trained, budget="300ms", cost="latency").model) <= 0.3
    with pytest.raises(densenas.DenseNASError, match="smallest possible budget measures 196ms"):
        densenas.derive(*trained, budget="10%", cost="latency")
