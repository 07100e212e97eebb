"""`derive` on supernets: the threshold rule, and budgets through the same engine as `shrink`."""

import copy
import itertools

import numpy as np
import pytest
import torch
from torch import fx, nn

import densenas
from densenas.darts.threshold import threshold_states
from densenas.deploy import latency
from densenas.deploy.latency import Stopwatch
from densenas.deploy.runtimes import EagerTorch
from densenas.deploy.runtimes.base import Target
from densenas.quality.recognition import MEASURES
from densenas.search_spaces.crdn import CascadeSpace
from densenas.shrinking.calibration import moments
from densenas.shrinking.calibration.positions import Sample
from densenas.shrinking.config import Rule
from densenas.shrinking.cost.meters import Latency
from densenas.shrinking.importance.brain_surgeon import Surgeon
from densenas.shrinking.pipeline import Shrinker
from densenas.space.derived import untrained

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
def test_a_budget_is_used_and_never_exceeded(trained, cost, tmp_path):
    shrinker = Shrinker(*trained, device="cpu")
    for share in (20, 45, 70, 100):
        rule = Rule(budget=f"{share}%", cost=cost)
        found = shrinker.derive(rule)
        assert isinstance(found.model, fx.GraphModule)
        assert parameter_count(found.model) == found.cost.params
        assert share - 3 < 100 * found.cost[rule.measure] / found.dense_cost[rule.measure] <= share
        found.genotype.save(tmp_path / "genotype.json")
        again = untrained(
            small_asdcn(blocks=2, channels=6), densenas.Genotype.load(tmp_path / "genotype.json")
        )
        again.load_state_dict(found.model.state_dict())
        assert distance(again, found.model, trained[1]) == 0
        assert shrinker.adopt(found.genotype).cost == found.cost


def test_a_threshold_leaves_a_protected_junction_whole(trained):
    states = densenas.derive(*trained, threshold=1, protect="*.0.layer3").genotype.junctions
    assert set(states["blocks.0.layer3"].values()) == {"full"}
    assert "cut" in states["blocks.1.layer3"].values()


def test_an_impossible_budget_is_refused_with_the_smallest(trained):
    # Head, tail and fusions, and one pointwise connection for each of six layers.
    least = 168 + 660 + 78 + 2 * 150 + 6 * 42
    with pytest.raises(densenas.DenseNASError, match=f"smallest possible budget is {least} "):
        densenas.derive(*trained, budget=least - 1, moves="connection")
    assert densenas.derive(*trained, budget=least, moves="connection").cost.params == least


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
    data = [make(x) for x in torch.randn(12, 32, 6, *size)]
    return densenas.Distillation(model, data, data)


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
def test_a_source_that_copies_another_is_cut_for_free(layer, size):
    model = Mix(layer())
    weight = model.mix.layer.weight.data
    weight[:, 4:] = 0.8 * weight[:, :2]
    task = regression(model, size, lambda x: torch.cat([x[:, :4], 2 * x[:, :2]], 1))
    found = densenas.derive(model, task, budget=parameter_count(model) - 3 - weight.numel() // 3)
    assert found.genotype.junctions["mix"]["b"] == "full"
    assert found.genotype.count("cut") == 1
    assert densenas.validate(found.model, task)["error"] < 0.02


def every_row(gradient):
    return Sample(torch.arange(len(gradient)), torch.ones(len(gradient)), gradient.shape)


def test_predicted_losses_are_those_of_least_squares(monkeypatch):
    monkeypatch.setattr(moments, "DAMPING", 0)
    monkeypatch.setattr(moments, "SCARCITY", 0)
    monkeypatch.setattr(
        "densenas.shrinking.calibration.statistics.drawn",
        lambda _, gradient, __: every_row(gradient),
    )
    model, mixing = Mix(nn.Linear(6, 3)), torch.eye(6) + torch.randn(6, 6) / 4
    engine = Shrinker(model, regression(model, (), lambda x: x @ mixing + 1), device="cpu")._engine(
        Rule()
    )
    ((layer, sensitivity),) = engine.sensitivities.items()
    x = torch.cat([chunk[0] for chunk in engine.fitted]).double()
    y, root = x @ layer.weight.constant.double().T, sensitivity.statistics.root()[0].double()

    def least_squares(kept):
        design = torch.cat([x[:, kept], torch.ones(len(x), 1)], 1)
        error = y - design @ torch.linalg.lstsq(design, y).solution
        return float((error @ root).square().sum()) / len(x)

    surgeon = Surgeon(sensitivity)
    assert surgeon.losses(np.array([[0, 1], [4, -1]])) == pytest.approx(
        [least_squares([2, 3, 4, 5]), least_squares([0, 1, 2, 3, 5])], rel=1e-3
    )
    surgeon.keep(np.arange(6) != 4)
    more = least_squares([2, 3, 5]) - least_squares([0, 1, 2, 3, 5])
    assert surgeon.losses(np.array([[0, 1]])) == pytest.approx([more], rel=1e-3)


def test_a_block_that_nothing_reads_falls_away():
    model = CascadeSpace(blocks=1, units=2, layers=2, channels=4, growth=4)
    model.cascade.crsdb1.link2.layer.weight.data[:, 8:] = 0
    block = parameter_count(model.cascade.crsdb1.rsdb2)
    found = densenas.derive(
        model, upscaling_task(), budget=parameter_count(model) - block, moves="connection"
    )
    assert not any("rsdb2" in name for name in found.model.state_dict())
    assert found.fidelity.error < 1e-2


def test_a_branch_of_a_space_is_dropped_whole(trained):
    model, task = copy.deepcopy(trained[0]), trained[1]
    model.blocks[0].fusion.layer.weight.data *= 1e-4
    found = densenas.derive(model, task, budget="70%", moves="branch")
    assert found.genotype.removed == [f"blocks.0.layer{n}" for n in (1, 2, 3)]
    assert found.fidelity.error < 1e-2


def test_the_steps_of_a_junction_lose_what_it_does():
    model, task = Tabular(), tabular_task()
    densenas.search(model, task, steps=100, lr=1e-2, device="cpu")
    found = densenas.derive(model, task, budget="70%")
    x = torch.cat([x for x, _ in itertools.islice(task.batches("all", 0), 6)])
    assert (found.model.eval()(x).argmax(1) == model.eval()(x).argmax(1)).float().mean() > 0.85


def test_a_nan_in_the_data_is_named():
    model = Mix(nn.Linear(6, 2))
    with pytest.raises(densenas.DenseNASError, match="data holds a NaN"):
        densenas.derive(model, regression(model, (), lambda x: x / x.round() * 0), budget="70%")


def test_crowded_junctions_get_half_unless_asked_otherwise():
    model, task = small_asdcn(layers=10, channels=2), upscaling_task()
    with pytest.warns(UserWarning, match="10 sources.*budget is 50%"):
        assert densenas.derive(model, task, repair=False).rule.budget == "50%"
    assert densenas.derive(model, task, threshold=0.05).rule.budget is None
    with pytest.warns(UserWarning, match="cut nothing"):
        assert densenas.derive(small_asdcn(), task).rule.threshold == 0.1


def test_a_front_goes_from_dense_down(trained):
    points = list(Shrinker(*trained, device="cpu").front(Rule()))
    sizes = [point.cost.params / point.dense_cost.params for point in points]
    assert len(sizes) == 10 and sizes == sorted(sizes, reverse=True)
    assert sizes[0] == 1 and sizes[-1] <= 0.1
    assert points[1].fidelity.error < points[-1].fidelity.error


class Clock:
    """Stands in for a machine on which time is an overhead and a little for each weight."""

    def __init__(self, monkeypatch):
        self.now = 0.0
        monkeypatch.setattr(latency.time, "perf_counter", lambda: self.now)
        monkeypatch.setattr(EagerTorch, "runner", lambda _, network, *__: lambda: self.run(network))
        # Its layers alone seem twice as quick as they are, which the stopwatch must correct.
        monkeypatch.setattr(
            Target,
            "layer_seconds",
            lambda _, probes: {p: 5e-5 * np.prod(p.weight_shape) for p in probes},
        )

    @staticmethod
    def seconds(network):
        return 0.05 + 1e-4 * parameter_count(network)

    def run(self, network):
        self.now += self.seconds(network)


def test_one_measuring_serves_many_budgets_and_another_runtime(trained, monkeypatch):
    clock, stages = Clock(monkeypatch), []

    class TenTimesAsFast(EagerTorch):
        def runner(self, network, inputs, target):
            return lambda: setattr(clock, "now", clock.now + clock.seconds(network) / 10)

    shrinker = Shrinker(*trained, device="cpu", callbacks=[stages.append])
    rule = Rule(budget="50%", cost="latency")
    target = Target(TenTimesAsFast(), torch.device("cpu"))
    watch = Stopwatch(trained[0], shrinker.example, target)
    planner = shrinker.planner(rule, Latency(shrinker.original(rule), watch))
    found = [shrinker.near(planner, rule, share, quick=share > 0.6) for share in (0.8, 0.6)]
    assert found[1].cost.params < found[0].cost.params < found[0].dense_cost.params
    for each in found:
        assert each.timing.seconds == pytest.approx(clock.seconds(each.model) / 10)
    assert sum(p.stage == "measure" and p.step == 1 for p in stages) == 1


def test_a_latency_budget_follows_the_measurements(trained, monkeypatch):
    Clock(monkeypatch)
    found = densenas.derive(*trained, budget="60%", cost="latency")
    dense = 0.05 + 1e-4 * found.dense_cost.params
    assert 0.56 * dense < Clock.seconds(found.model) <= 0.6 * dense
    assert found.timing.speed_up == pytest.approx(dense / Clock.seconds(found.model))
    assert Clock.seconds(densenas.derive(*trained, budget="300ms", cost="latency").model) <= 0.3
    with pytest.raises(densenas.DenseNASError, match=r"smallest possible budget measures \d\d"):
        densenas.derive(*trained, budget="5%", cost="latency")


@pytest.mark.parametrize(("max_drop", "is_taken"), [(1e-9, False), (1e9, True)])
def test_the_faster_of_two_as_good_is_taken(trained, monkeypatch, max_drop, is_taken):
    for measure in MEASURES.values():
        monkeypatch.setattr(measure, "default_max_drop", max_drop)
    faster = densenas.derive(*trained, budget="35%", moves="connection,branch")
    assert (densenas.derive(*trained, budget="35%").genotype == faster.genotype) == is_taken
