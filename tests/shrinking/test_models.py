"""Models as people really write them shrink as well as their plain twins do."""

import copy
import io
import threading
from contextlib import nullcontext
from functools import partial
from itertools import pairwise

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import densenas
from densenas import DenseNASError, shrink
from densenas.shrinking import engine
from densenas.shrinking.apply.masks import Fit
from densenas.tasks.distillation import inputs_of

from toys import assert_same_state, parameter_count

pytestmark = pytest.mark.filterwarnings("ignore:On .* samples held out")


def mlp(*widths):
    layers = [(nn.Linear(a, b), nn.Tanh()) for a, b in pairwise(widths)]
    return nn.Sequential(*[layer for pair in layers for layer in pair][:-1])


@torch.no_grad()
def error(small, model, x):
    return float((small(x) - model(x)).float().norm() / model(x).float().norm())


def data(count=256):
    return torch.randn(count, 6, generator=torch.Generator().manual_seed(count))


@pytest.mark.parametrize("frozen", ["0", "2", "4", "0 2"])
def test_requires_grad_changes_nothing_and_is_kept(frozen):
    model = mlp(6, 32, 32, 3)
    plain = shrink(model, data(), budget="50%").model
    for name in frozen.split():
        model.get_submodule(name).requires_grad_(False)
    small = shrink(model, data(), budget="50%").model
    assert_same_state(small.state_dict(), plain.state_dict())
    for name, parameter in small.named_parameters():
        assert parameter.requires_grad == (name[0] not in frozen)


STASH = {}


class Skip(nn.Module):
    """Keeps its first activation somewhere, and runs its first part in some context."""

    local = threading.local()

    def __init__(self, home=None, context=nullcontext, detaches=False):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b, self.c = mlp(6, 32, 16), mlp(16, 32, 16), mlp(16, 32, 4)
        self.home, self.context, self.detaches = home, context, detaches
        if home == "buffer":
            self.register_buffer("scratch", torch.zeros(512, 16), persistent=False)

    def forward(self, x):
        with self.context():
            first = self.a(x)
        first = (first.detach() if self.detaches else first).float()
        homes = {None: {}, "self": vars(self), "global": STASH, "thread": vars(self.local)}
        if self.home == "buffer":
            self.scratch.detach_()[: len(x)].copy_(first)
            return self.c(self.b(first) * self.scratch[: len(x)])
        homes[self.home]["kept"] = first
        return self.c(self.b(first) * homes[self.home]["kept"])


class InferenceOnly(Skip):
    @torch.inference_mode()
    def forward(self, x):
        return super().forward(x)


class Checkpointing(Skip):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def test_steps_are_refused_at_once_where_forward_takes_no_gradients():
    stages = []
    with pytest.raises(DenseNASError, match="no_grad or inference_mode"):
        shrink(InferenceOnly(), data(), budget="50%", steps=5, callbacks=[stages.append])
    assert stages == []


@pytest.mark.parametrize(
    "make",
    [
        *(partial(Skip, home) for home in ("self", "global", "thread")),
        partial(Skip, context=partial(sdpa_kernel, SDPBackend.MATH)),
        partial(Skip, context=torch.no_grad),
        partial(Skip, context=torch.inference_mode),
        partial(Skip, detaches=True),
        InferenceOnly,
        Checkpointing,
    ],
)
def test_state_and_contexts_in_forward_change_nothing(make):
    plain, small = (shrink(model, data(), budget="50%").model for model in (Skip(), make()))
    assert_same_state(small.state_dict(), plain.state_dict(), atol=1e-5, rtol=1e-4)
    assert torch.backends.cuda.flash_sdp_enabled() and torch.is_grad_enabled()


@pytest.mark.parametrize(
    "options", [{"home": "buffer"}, {"context": partial(torch.autocast, "cpu")}]
)
def test_a_scratch_buffer_and_autocast_are_repaired(options):
    model = Skip(**options)
    repaired, dropped = (shrink(model, data(), budget="60%", repair=on) for on in (True, False))
    assert repaired.model.a[0].out_features < 32
    assert error(repaired.model, model, data(99)) < 0.3 * error(dropped.model, model, data(99))
    assert not torch.is_autocast_enabled("cpu")


def test_a_repair_that_is_worse_than_none_is_not_handed_over(monkeypatch):
    model, repair = mlp(6, 32, 32, 3), engine.repair

    def ruinous(*args):
        return {name: Fit(-fit.weight) for name, fit in repair(*args).items()}

    monkeypatch.setattr(engine, "repair", ruinous)
    rule = {"budget": "80%", "moves": "width"}
    asked, without = (shrink(model, data(), repair=on, **rule).model for on in (True, False))
    assert_same_state(asked.state_dict(), without.state_dict())


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.up, self.down = nn.Linear(inputs, 96), nn.Linear(96, outputs)

    def forward(self, x):
        return self.down(self.up(x).tanh())


class SecondHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(6, 24), Block(24, 40), Block(40, 3)])
        self.other = nn.Linear(64, 2)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x

    def rare(self, x):
        first = self.blocks[0](x)
        return self.other(torch.cat([first, self.blocks[1](first)], 1))


class Skipping(nn.Module):
    """Every layer runs on the usual data. Far from it, the middle one is left out."""

    def __init__(self):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(6, 40), mlp(40, 48, 40), nn.Linear(40, 3)

    def forward(self, x):
        hidden = self.first(x)
        return self.last(hidden + 0 if x.mean() > 5 else self.middle(hidden))


@pytest.mark.parametrize("reader", ["slice", "buffer"])
def test_another_method_may_read_through_a_slice_or_a_buffer(reader):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = nn.Linear(8, 64)
            self.head, self.narrow = nn.Linear(64, 64), nn.Linear(16, 2) if reader == "slice" else 0
            self.register_buffer("centres", torch.randn(5, 64) if reader == "buffer" else None)

        def forward(self, x):
            return self.head(self.first(x).relu())

        def other(self, x):
            x = self.first(x).relu()
            return self.narrow(x[:, :16]) if self.narrow else x @ self.centres.T

    model, x = Net(), torch.randn(256, 8)
    small = densenas.shrink(model, x, budget="80%").model
    torch.testing.assert_close(small.other(x), model.other(x), atol=0.02, rtol=0)


def test_a_head_that_only_another_method_calls_still_works():
    model = SecondHead()
    found = shrink(model, data(), budget="50%", moves="width")
    assert error(found.model.rare, model.rare, data(99)) < 0.1
    assert "'other' did not run" in found.pinned["blocks.0.down"]


def test_a_branch_that_the_samples_never_take_reads_the_same_channels():
    small = shrink(Skipping(), data(), budget="40%", moves="width")
    kept = [small.genotype.changes[name].keep["bias"] for name in ("first", "middle.2")]
    assert kept[0] == kept[1] and small.model(data() + 9).shape == (256, 3)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.gate = nn.Linear(6, 16), nn.Linear(6, 4, bias=False)
        self.experts = nn.ModuleList(Block(16, 3) for _ in range(4))

    def forward(self, x):
        hidden, chosen, output = self.trunk(x), self.gate(x).argmax(1), x.new_zeros(len(x), 3)
        for number, expert in enumerate(self.experts):
            if (rows := chosen == number).any():
                output[rows] = expert(hidden[rows])
        return output


def test_every_expert_that_the_samples_reach_is_shrunk_and_repaired():
    model = Experts()
    small = shrink(model, data(512), budget="50%", moves="width").model
    assert all(expert.up.out_features < 96 for expert in small.experts)
    assert error(small, model, data(99)) < 0.1


def test_what_inference_code_overwrites_still_has_its_gradient():
    class Overwriting(nn.Sequential):
        def forward(self, x):
            return self[2](self[0](x).tanh().mul_(2)) / 2

    class Plain(nn.Sequential):
        def forward(self, x):
            return self[2](self[0](x).tanh() * 2) / 2

    layers = mlp(6, 48, 3)
    ours, plain = (shrink(m(*layers), data(), budget="30%").model for m in (Overwriting, Plain))
    assert_same_state(ours.state_dict(), plain.state_dict(), atol=1e-4, rtol=1e-3)


class SecondStage(nn.Module):
    """Its second network gets only the rows that are far out, and so mostly none."""

    def __init__(self):
        super().__init__()
        self.usual, self.rare = mlp(6, 64, 3), mlp(6, 24, 3)

    def forward(self, x):
        output, far = self.usual(x), x[:, 0] > 6
        return output.index_put([far], self.rare(x[far]))


@pytest.mark.parametrize("first", [0, 9], ids=["never", "only when it is recorded"])
def test_a_layer_that_ran_on_no_rows_is_not_cut_for_free(first):
    model, x = SecondStage(), data(4096)
    x[0, 0] = first
    small = shrink(model, x, budget="70%", samples=64).model
    assert_same_state(small.rare.state_dict(), model.rare.state_dict())


def test_a_branch_that_runs_but_is_never_selected_is_not_cut_for_free():
    class Selecting(SecondStage):
        def forward(self, x):
            return torch.where(x[:, :1] > 6, self.rare(x), self.usual(x))

    model = Selecting()
    small = shrink(model, data(), budget="70%").model
    assert_same_state(small.rare.state_dict(), model.rare.state_dict())


class Conditioned(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.classes, self.rest = nn.Linear(6, 48), nn.Embedding(3, 48), mlp(48, 24, 3)

    def forward(self, x, kind=None, gain=None, y=None):
        hidden = self.first(x) + (0 if kind is None else self.classes(kind))
        output = self.rest(hidden.tanh() * (1 if gain is None else gain))
        return output if y is None else (output - y).square().mean()


def test_optional_tensors_in_a_tuple_are_passed_but_a_target_is_not():
    def batch(count):
        return data(count), torch.arange(count) % 3, 2 + torch.rand(count, 1), torch.ones(count, 3)

    model, fresh = Conditioned(), batch(99)[:3]
    small = shrink(model, [batch(256)], budget="60%", moves="width").model
    assert small.classes.embedding_dim < 48
    assert (small(*fresh) - model(*fresh)).norm() < 0.2 * model(*fresh).norm()


def test_labels_are_not_taken_for_a_mask_or_for_positions():
    class Text(nn.Embedding):
        def forward(self, ids, attention_mask=None, position_ids=None):
            return super().forward(ids if position_ids is None else ids + position_ids)

    ids = torch.arange(8).view(2, 4)
    batches = (ids, ids), (ids, ids > 1), (ids, ids > 1, ids), (ids, ids > 1, ids, ids)
    assert [len(inputs_of(Text(16, 2), batch)) for batch in batches] == [1, 2, 2, 3]


WRITES = {
    "copy": lambda batch, x: batch[:, :6].copy_(x),
    "rows": lambda batch, x: [row.copy_(sample) for row, sample in zip(batch, x, strict=True)],
    "add": lambda batch, x: batch.view(-1).add_(x.flatten()),
    "data": lambda batch, x: batch.data.copy_(x),
    "out": lambda batch, x: torch.mul(x, 1, out=batch[:]),
}


@pytest.mark.parametrize("how", WRITES)
def test_a_write_through_a_view_is_followed(how):
    class Batching(nn.Sequential):
        def forward(self, x):
            WRITES[how](batch := torch.zeros(x.shape), x)
            return super().forward(batch)

    plain = mlp(6, 32, 32, 3)
    ours, theirs = (shrink(m, data(), budget="50%").model for m in (Batching(*plain), plain))
    assert_same_state(ours.state_dict(), theirs.state_dict(), atol=1e-5, rtol=1e-4)


class Caching(nn.Sequential):
    level, cached = 5, None

    def forward(self, x):
        self.cached = self.cached or {"level": self.level}
        return super().forward(x)


def test_a_size_that_a_first_run_stores_is_a_plain_integer():
    model = Caching(*mlp(6, 32, 3))
    model.level = 5
    small = shrink(model, data(), budget="50%").model
    small(data())
    assert type(small.cached["level"]) is int


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "norm",
    [
        *(parametrizations.weight_norm, parametrizations.spectral_norm),
        *(parametrizations.orthogonal, nn.utils.weight_norm, nn.utils.spectral_norm),
        partial(prune.l1_unstructured, name="weight", amount=0.3),
    ],
)
def test_computed_weights_shrink_save_and_load(norm, tmp_path):
    def make():
        layers = [norm(m) if isinstance(m, nn.Linear) else m for m in mlp(6, 48, 48, 3)]
        layers[0].requires_grad_(False)
        return nn.Sequential(*layers)

    model, x = make(), data(99)
    model(x)  # the older spectral norm needs a step of training mode
    before = model.eval()(x)
    small = shrink(model, data(), budget="50%").model
    assert model(x).equal(before) and error(small, model, x) < 0.15
    assert parameter_count(small) <= parameter_count(model) / 2
    assert (small[0].weight.requires_grad, small[4].weight.requires_grad) == (False, True)
    torch.save(copy.deepcopy(small), io.BytesIO())
    densenas.save(small, tmp_path / "small.safetensors")
    assert densenas.load(tmp_path / "small.safetensors", into=make())(x).equal(small(x))


def test_the_callers_precision_settings_change_nothing_and_stay():
    model = mlp(6, 32, 32, 3)
    plain = shrink(model, data(), budget="50%").model
    with torch.backends.flags(fp32_precision="tf32"), torch.autocast("cpu"):
        small = shrink(model, data(), budget="50%").model
        assert torch.backends.cudnn.conv.fp32_precision == "tf32"
        assert torch.is_autocast_enabled("cpu")
    assert torch.backends.cuda.matmul.fp32_precision == "none"
    assert_same_state(small.state_dict(), plain.state_dict())


class Hungry(nn.Sequential):
    calls_left = 0

    def forward(self, x):
        Hungry.calls_left -= 1
        if Hungry.calls_left == 0:
            torch.empty(2**60, dtype=torch.uint8)
        return super().forward(x)


def test_a_want_of_memory_is_named_whenever_it_comes():
    model, Hungry.calls_left = Hungry(*mlp(6, 16, 3)), 0
    shrink(model, data(16), budget="50%")
    for call in range(1, 1 - Hungry.calls_left, 2):
        Hungry.calls_left = call
        with pytest.raises(DenseNASError, match="ran out of memory on cpu"):
            shrink(model, data(16), budget="50%")
