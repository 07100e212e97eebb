"""`shrink` as a user calls it."""

import copy
import io
import itertools
import warnings
from dataclasses import dataclass

import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional

import densenas
from densenas import DenseNASError, shrink
from densenas.deploy.latency import Stopwatch, Timing
from densenas.graph.recording import Recording
from densenas.shrinking.calibration import positions as sampling
from densenas.shrinking.cost import meters
from densenas.shrinking.cost.prices import parameter_prices

from blocks import BLOCKS, Dense, Distilling, FusedAttention, Residual, Stack, conv, pictures
from toys import assert_same_state, parameter_count, small_asdcn, tabular_task, upscaling_task


def mlp(*widths):
    layers = [nn.Linear(a, b) for a, b in itertools.pairwise(widths)]
    return nn.Sequential(*[each for layer in layers for each in (layer, nn.Tanh())][:-1])


def rows(width, batches=8):
    return list(torch.randn(batches, 64, width))


def error(small, model, x):
    with torch.no_grad():
        return float(
            (small.eval()(x) - model.eval()(x)).norm() / model(x).std() / model(x).numel() ** 0.5
        )


@pytest.fixture(scope="module")
def everything():
    torch.manual_seed(0)
    model = Stack(BLOCKS).eval()
    before = copy.deepcopy(model.state_dict())
    return model, before, shrink(model, pictures(), budget="60%")


def test_the_result_is_of_the_same_class_and_uses_its_budget(everything):
    model, before, found = everything
    assert type(found.model) is Stack
    assert 0.56 < parameter_count(found.model) / parameter_count(model) <= 0.6
    assert found.cost.params == parameter_count(found.model)
    assert found.model.features(torch.randn(1, 3, 9, 7)).shape[2:] == (9, 7)
    assert_same_state(model.state_dict(), before)


def test_the_result_copies_pickles_and_trains(everything):
    small, x = everything[2].model, torch.randn(3, 3, 7, 5)
    torch.save(small, file := io.BytesIO())
    file.seek(0)
    for twin in (copy.deepcopy(small), torch.load(file, weights_only=False)):
        assert twin(x).equal(small(x))
        twin.train()(x).square().sum().backward()
        assert all(parameter.grad is not None for parameter in twin.parameters())
    assert all(parameter.grad is None for parameter in small.parameters())


@pytest.mark.parametrize("dynamo", [True, False])
def test_a_result_with_resized_calls_exports_to_onnx(dynamo, tmp_path):
    model = Distilling(8).eval()
    found = shrink(model, list(torch.randn(4, 8, 8, 6, 6)), budget="40%", moves="width")
    assert found.genotype.changes[""].calls
    x = torch.randn(1, 8, 6, 6)
    torch.onnx.export(found.model, (x,), tmp_path / "m.onnx", input_names=["x"], dynamo=dynamo)
    (output,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(output), found.model(x), atol=1e-5, rtol=1e-4)


def test_fidelity_is_what_other_samples_show(everything):
    model, _, found = everything
    assert found.fidelity.samples == 4
    assert found.fidelity.error == pytest.approx(
        error(found.model, model, torch.randn(64, 3, 6, 6)), rel=0.3
    )


def test_the_summary_adds_up(everything):
    model, _, found = everything
    weights = [p.numel() for p in found.model.parameters() if p.ndim > 1]
    assert sum(layer.params[0] for layer in found.layers) == sum(weights)
    assert sum(layer.params[1] for layer in found.layers) == sum(
        p.numel() for p in model.parameters() if p.ndim > 1
    )
    assert f"to {found.cost.params:,}" in str(found)


def test_copies_of_channels_go_for_free():
    model = mlp(6, 16, 12)
    for parameter in model[0].parameters():
        parameter.data[8:] = parameter.data[:8]
    found = shrink(model, rows(6), budget=parameter_count(mlp(6, 8, 12)), moves="width")
    assert found.model[0].out_features == 8
    assert error(found.model, model, torch.randn(200, 6)) < 0.02


@pytest.mark.parametrize("percent", [61, 72, 83])
def test_a_dead_channel_does_not_spoil_a_width(percent):
    torch.manual_seed(percent)
    model = mlp(8, 256, *[64] * 12, 4)
    with torch.no_grad():
        model[4].weight[:, 0] = 0
    small = shrink(model, rows(8), budget=f"{percent}%", moves=["width"]).model
    assert small[2].out_features % 16 == 0


def test_a_bottleneck_goes_where_it_saves_more_than_its_call_costs():
    def bottlenecks(side):
        torch.manual_seed(0)
        model = nn.Sequential(
            conv(3, 64), nn.Tanh(), conv(64, 64), nn.Tanh(), conv(64, 64), nn.Tanh(), conv(64, 3)
        )
        data = list(torch.randn(4, 4, 3, side, side))
        small = shrink(model, data, budget="75%", cost="multi-adds").model
        return sum(isinstance(own, nn.Conv2d) for own in small.modules()) - 4

    assert bottlenecks(64) > 0
    assert bottlenecks(8) == 0


@pytest.mark.parametrize(
    ("seconds", "budget"),
    [
        (lambda share: share**0.3, 62),
        (lambda share: share, 62),
        (lambda share: share**2.5, 62),
        (lambda share: 0.85 + 0.15 * share, 90),
        (lambda share: 0.88 if share < 0.2 else 0.905 + 0.095 * share**8, 90),
        (lambda share: 0.88 if share < 0.3 else 1, 90),
    ],
)
def test_a_latency_budget_is_met_and_used_where_the_estimates_are_off(monkeypatch, seconds, budget):
    model = mlp(8, *[64] * 12, 4)

    def timing(self, network):
        return Timing(seconds(parameter_count(network) / parameter_count(model)), 1)

    def shares_of_parameters(original, *_):
        prices = parameter_prices(original.network)
        prices.scale = 1 / parameter_count(model)
        return prices

    monkeypatch.setattr(Stopwatch, "dense_timing", lambda self: Timing(1, 1))
    monkeypatch.setattr(Stopwatch, "time", timing)
    monkeypatch.setattr(meters, "latency_prices", shares_of_parameters)
    found = shrink(model, rows(8), budget=f"{budget}%", cost="latency", moves=["width"])
    assert budget - 5 <= 100 * timing(None, found.model).seconds <= budget
    assert parameter_count(found.model) > 0.1 * parameter_count(model)


def test_a_layer_of_low_rank_is_factorised_for_free():
    model = mlp(48, 48)
    model[0].weight.data = torch.randn(48, 8) @ torch.randn(8, 48)
    found = shrink(model, rows(48), budget=2 * 8 * 48 + 48)
    assert found.layers[0].rank == 8
    assert error(found.model, model, torch.randn(200, 48)) < 1e-2


def test_a_branch_that_adds_a_constant_is_dropped_for_free():
    model = Stack([Residual, Residual]).eval()
    model.blocks[1].second.weight.data *= 1e-5
    found = shrink(model, pictures(), budget=parameter_count(model) - 1440)
    assert [layer.name for layer in found.layers if layer.removed] == [
        "blocks.1.first",
        "blocks.1.second",
    ]
    assert error(found.model, model, torch.randn(8, 3, 6, 6)) < 0.02


def test_a_head_that_nothing_reads_is_dropped_for_free():
    model = FusedAttention(8)
    model.proj.weight.data[:, 4:8] = 0
    found = shrink(model, list(torch.randn(4, 8, 8, 4, 4)), budget="70%", moves="heads")
    assert found.genotype.changes["proj"].keep["weight"] == [None, "0-3,8-11"]
    assert found.model.num_heads == 2
    assert error(found.model, model, torch.randn(8, 8, 5, 5)) < 1e-2


def test_connections_that_carry_nothing_go_for_free():
    model = Dense(8).eval()
    weight = model.layers[2][2].weight.data
    weight[:, 8:12] = 0
    weight[:, :8] *= torch.tensor([[0, 0, 0], [0, 1, 0], [0, 0, 0]])
    budget = parameter_count(model) - 4 * (4 * 9 + 8 * 8)
    found = shrink(model, list(torch.randn(4, 8, 8, 6, 6)), budget=budget, moves="connection")
    (layer,) = [own for own in found.layers if own.moves]
    assert (layer.name, layer.inputs, layer.pointwise) == ("layers.2.2", (12, 16), 8)
    assert found.model.layers[2][0].num_features == 12
    assert error(found.model, model, torch.randn(8, 8, 5, 5)) < 1e-2


@pytest.mark.parametrize("block", [6144, 16], ids=["whole", "in blocks"])
def test_repair_reaches_the_layers_behind_a_change(monkeypatch, block):
    monkeypatch.setattr(sampling, "WIDEST_BLOCK", block)
    model, x = mlp(6, 40, 40, 40, 3), torch.randn(500, 6)
    options = {"budget": "60%", "moves": "width", "protect": "6"}
    model[6].register_forward_hook(lambda *_: None)
    repaired, dropped = (shrink(model, rows(6), repair=on, **options) for on in (True, False))
    assert error(repaired.model, model, x) < 0.3 * error(dropped.model, model, x)
    assert_same_state(repaired.model[6].state_dict(), model[6].state_dict())


def test_little_memory_holds_fewer_samples_at_a_layer(monkeypatch):
    model, data, replay, most = mlp(6, 40, 3), rows(6), Recording.replay, {}
    for memory in (2**30, 30_000):
        replayed = set()

        def counted(recording, *args, replayed=replayed):
            replayed.add(recording)
            return replay(recording, *args)

        monkeypatch.setattr(Recording, "replay", counted)
        monkeypatch.setattr(sampling, "PAUSED_BYTES", memory)
        assert shrink(model, data, budget="50%").fidelity.error < 0.2
        most[memory] = len(replayed)
    assert most == {2**30: 8, 30_000: 3}


def test_a_generator_is_read_and_the_stages_are_reported():
    given = []

    def batches():
        for batch in rows(6, 100):
            given.append(batch)
            yield batch, "a label"

    stages = []
    shrink(
        mlp(6, 16, 2),
        batches(),
        budget="60%",
        samples=150,
        callbacks=[lambda p: stages.append(p.stage)],
    )
    assert len(given) == 100
    assert {"measure", "choose", "repair"} <= set(stages)


@dataclass
class Answer:
    scores: torch.Tensor
    note: str


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = mlp(6, 32, 4)

    def forward(self, left, right, gain=1.0):
        return Answer(gain * self.inner(left - right), "text")


@pytest.mark.parametrize(
    "batch",
    [lambda a, b: (a, b, torch.zeros(64)), lambda a, b: {"label": b[:, 0], "right": b, "left": a}],
    ids=["tuple", "dict"],
)
def test_batches_fill_the_arguments_of_forward(batch):
    model, (a, b) = TwoInputs(), rows(6, 2)
    small = shrink(model, [batch(*rows(6, 2)) for _ in range(8)], budget="60%").model
    assert (small(a, b).scores - model(a, b).scores).norm() < 0.15 * model(a, b).scores.norm()


class SequenceFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(8, 2, 64)

    def forward(self, x):
        return self.layer(x)


def test_sequence_first_batches_are_not_divided():
    model = SequenceFirst().eval()
    found = shrink(model, list(torch.randn(16, 10, 4, 8)), budget="70%")
    assert found.model.layer.linear1.out_features < 64


class Opaque(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.channels, self.gain = channels, nn.Parameter(torch.rand(channels) + 0.5)

    def forward(self, x):
        return x @ self.gain.diag()


class Ruled(Opaque):
    pass


def test_what_has_no_rule_is_pinned_and_named_until_one_is_registered():
    def model(kind):
        return nn.Sequential(nn.Linear(4, 32), kind(32), nn.Linear(32, 4))

    with pytest.raises(
        DenseNASError, match=r"smallest possible budget is 324 (.|\n)*0: matmul in '1'"
    ):
        shrink(model(Opaque), rows(4), budget="50%", moves="width")
    densenas.register_rule(Ruled, densenas.LayerRule(-1, {"gain": 0}, inputs=("channels",)))
    small = shrink(model(Ruled), rows(4), budget="50%", moves="width").model
    assert small[1].channels == len(small[1].gain) == small[0].out_features < 32


class ScaledByWidth(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.rest = nn.Linear(4, 64), mlp(64, 64, 4)

    def forward(self, x):
        hidden = self.first(x)
        return self.rest(hidden * 64 / hidden.shape[1])


def test_python_that_depends_on_a_width_is_found_out():
    found = shrink(ScaledByWidth(), rows(4), budget="40%", moves="width")
    assert found.model.first.out_features == 64
    assert found.pinned["first"] == "with fewer of its channels, the model computes something else"


class WithAuxiliaryHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head, self.aux = nn.Linear(4, 32), nn.Linear(32, 4), nn.Linear(32, 2)

    def forward(self, x):
        hidden = self.body(x).tanh()
        return (self.head(hidden), self.aux(hidden)) if self.training else self.head(hidden)


def test_a_layer_that_runs_only_in_training_is_narrowed_too():
    small = shrink(WithAuxiliaryHead(), rows(4), budget="50%", moves="width").model
    assert small.training
    assert small(torch.randn(5, 4))[1].shape == (5, 2)
    assert small.aux.in_features == small.body.out_features < 32


def test_the_stream_of_a_layer_norm_narrows_when_nothing_else_can():
    model = nn.Sequential(nn.Embedding(500, 32), nn.LayerNorm(32), nn.Linear(32, 3))
    model[2].weight.data[:, ::2] = 0
    tokens = list(torch.randint(500, (8, 16, 10)))
    found = shrink(model, tokens, budget="70%")
    assert found.model[1].normalized_shape == (found.model[0].embedding_dim,) != (32,)
    assert error(found.model, model, tokens[0]) < 0.25


class Reparameterised(nn.Module):
    """In eval mode it computes one kernel from two, on every call."""

    def __init__(self):
        super().__init__()
        self.wide, self.point, self.merged = (
            conv(8, 8, bias=False),
            conv(8, 8, 1, bias=False),
            conv(8, 8, bias=False),
        )

    def forward(self, x):
        if self.training:
            return self.wide(x) + self.point(x)
        self.merged.weight.data = self.wide.weight.data + functional.pad(
            self.point.weight.data, [1] * 4
        )
        return self.merged(x)


def test_a_block_that_computes_its_kernel_is_folded():
    model = Stack([lambda _: Reparameterised()])
    found = shrink(model, pictures(), budget="60%")
    assert type(found.model.blocks[0]) is nn.Conv2d
    assert error(found.model, model, torch.randn(4, 3, 6, 6)) < 1e-5


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_the_result_has_the_precision_of_the_model(dtype):
    model = mlp(6, 32, 32, 3).to(dtype)
    small = shrink(model, rows(6), budget="60%").model
    assert {parameter.dtype for parameter in small.parameters()} == {dtype}
    assert error(small.double(), model.double(), torch.randn(100, 6).double()) < 0.1


def test_a_model_that_is_all_frozen_is_repaired_and_stays_frozen():
    model = mlp(6, 32, 32, 3).requires_grad_(False)
    with torch.inference_mode():
        found = shrink(model, rows(6), budget="50%", steps=10)
    assert not any(parameter.requires_grad for parameter in found.model.parameters())
    assert found.fidelity.error < 0.1


def test_layers_that_share_a_weight_still_do():
    model = mlp(4, 32, 16, 16, 16, 4)
    model[6].weight = model[4].weight
    small = shrink(model, rows(4), budget="50%").model
    assert small[6].weight is small[4].weight
    assert error(small, model, torch.randn(100, 4)) < 0.2


class Keywords(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = mlp(6, 32, 4)

    def forward(self, x, shift=None, gain=None, **others):
        return self.inner((x + shift) * gain)


def test_an_item_that_forward_does_not_name_leaves_the_others_their_names():
    model, x, one = Keywords(), torch.randn(100, 6), torch.ones(64, 1)
    data = [{"x": own, "gain": one, "shift": 0 * one, "index": one} for own in rows(6)]
    assert error(shrink(model, data, budget="60%").model.inner, model.inner, x) < 0.2


class Merging(nn.Linear):
    """Adds to its weight in eval mode, as a low-rank adapter does."""

    def train(self, mode=True):
        self.weight.data *= 2.0 ** (self.training - mode)
        return super().train(mode)


def test_a_layer_that_changes_with_its_mode_is_left_alone():
    model = nn.Sequential(Merging(6, 32), nn.Tanh(), nn.Linear(32, 4))
    before = copy.deepcopy(model.state_dict())
    small = shrink(model, rows(6), budget="70%").model
    assert_same_state(model.state_dict(), before)
    assert small.training and error(small, model, torch.randn(100, 6)) < 0.2


class Habits(nn.Module):
    """It samples, writes into a slice, has an old weight norm, and needs targets to train."""

    def __init__(self):
        super().__init__()
        self.first, self.part = nn.utils.weight_norm(nn.Linear(6, 8)), nn.Linear(4, 4)
        self.rest, self.spare = mlp(8, 64, 4), nn.Linear(8, 2)

    def forward(self, x, targets=None):
        assert targets is not None or not self.training
        z = self.first(x)
        z[:, :4] = self.part(z[:, :4])
        return self.rest(z + torch.randn_like(z))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_habits_of_other_peoples_models():
    found = shrink(Habits(), rows(6), budget="70%")
    assert found.fidelity.error < 0.15
    assert found.pinned["spare.weight"].startswith("it never ran")


def test_steps_leave_what_is_protected():
    model = mlp(6, 32, 32, 32, 3)
    small = shrink(model, rows(6), budget="40%", protect="0", steps=30).model
    assert_same_state(small[0].state_dict(), model[0].state_dict())
    assert small[0].weight.requires_grad


def test_a_ruined_result_says_so():
    model = mlp(32, 32, 32)
    with pytest.warns(UserWarning, match="RUINED"):
        assert "RUINED" in str(shrink(model, rows(32), budget="10%"))


def test_steps_bring_the_result_closer():
    model, data = Stack([Residual, Distilling]).eval(), pictures(8)
    before, after = (shrink(model, data, budget="25%", steps=n).fidelity.error for n in (0, 100))
    assert after < 0.9 * before


@pytest.mark.filterwarnings("error:.*RUINED")
def test_steps_use_the_loss_of_a_task():
    """The model has learnt the opposite labels, so that matching it would be the wrong cure."""
    model, task = mlp(8, 32, 2), tabular_task()
    densenas.retrain(model, task, steps=100, lr=1e-2, device="cpu")
    for parameter in model[2].parameters():
        parameter.data = parameter.data.flip(0)
    before, after = (
        densenas.validate(shrink(model, task, budget="60%", steps=n).model, task) for n in (0, 300)
    )
    assert before["accuracy"] < 0.3 < 0.6 < after["accuracy"]


def test_a_space_keeps_its_class_and_a_result_can_be_shrunk_again():
    model, task = small_asdcn(channels=8), upscaling_task()
    with warnings.catch_warnings(action="ignore"):
        once = shrink(model, task, budget="70%")
        twice = shrink(once.model, task, budget="70%")
    again = densenas.extract(small_asdcn(channels=8), twice.genotype)
    again.load_state_dict(twice.model.state_dict())
    x = torch.rand(1, 3, 5, 5)
    assert type(again) is type(model) and again(x).equal(twice.model(x))
    assert twice.cost.params <= 0.7 * once.cost.params


def test_the_same_seed_gives_the_same_result():
    model, data = Stack([Dense, Residual]).eval(), pictures()
    first, second = (shrink(model, data, budget="50%", cost=c) for c in ("multi-adds", "macs"))
    assert_same_state(first.model.state_dict(), second.model.state_dict())
    assert 0.46 < first.cost.multi_adds / first.dense_cost.multi_adds <= 0.5


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([], {}, "no batch"),
        ([torch.full((4, 6), torch.nan)], {}, "NaN"),
        ([torch.ones(4, 5)], {}, "does not run on the data"),
        (None, {}, "Task or an iterable"),
        (rows(6), {"protect": ["nothing"]}, "has no module 'nothing'"),
        (rows(6), {"moves": ["depth"]}, "moves"),
        (rows(6), {"steps": -1}, "steps"),
    ],
)
def test_mistakes_are_named(data, options, message):
    with pytest.raises(DenseNASError, match=message):
        shrink(mlp(6, 16, 2), data, budget="50%", **options)


@pytest.mark.gpu
@pytest.mark.parametrize("home", ["cpu", "cuda"])
def test_a_gpu_gives_as_good_a_result_where_the_model_was(home):
    model, data = Stack(BLOCKS).eval().to(home), pictures(8)
    on_cpu, on_gpu = (
        shrink(model, data, budget="60%", device=d, steps=10) for d in ("cpu", "cuda")
    )
    assert {p.device.type for found in (on_cpu, on_gpu) for p in found.model.parameters()} == {home}
    assert on_gpu.fidelity.error < 2 * on_cpu.fidelity.error + 0.01
