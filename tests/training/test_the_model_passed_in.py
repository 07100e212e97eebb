"""What training does to the user's model, when it goes well and when it does not."""

import copy
import io
import math

import pytest
import torch
from rich.console import Console
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import densenas
from densenas import Task
from densenas.errors import Diverged

from toys import Tabular, assert_same_state, tabular_task


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(8, 8)
        self.second = nn.Sequential(nn.BatchNorm1d(16, affine=False), nn.Linear(16, 8))
        self.last = nn.Linear(24, 2)

    def forward(self, x):
        x = torch.cat([x, self.first(x).relu()], 1)
        return self.last(torch.cat([x, self.second(x).relu()], 1))


def classes(spoil=lambda x: None, samples=64):
    x = torch.randn(samples + 16, 8, generator=torch.Generator().manual_seed(0))
    labels = (x[:, 0] > 0).long()
    spoil(x)
    train = DataLoader(TensorDataset(x[:samples], labels[:samples]), 8)
    return Task(train, [(x[samples:], labels[samples:])], functional.cross_entropy)


@pytest.mark.parametrize("stage", [densenas.search, densenas.retrain])
@pytest.mark.parametrize(
    ("row", "value", "place"),
    [
        (61, math.nan, r"the batch of step \d+ has nan in item 0, at \[\d, 3\]"),
        (61, math.inf, r"the batch of step \d+ has inf in item 0"),
        (66, math.nan, r"validation batch 1 has nan in item 0, at \[2, 3\]"),
    ],
)
def test_a_value_that_is_not_finite_is_named_and_leaves_the_model_whole(stage, row, value, place):
    model = Tabular()
    with pytest.raises(Diverged, match=place):
        stage(model, classes(lambda x: x[row, 3].fill_(value)), steps=40, device="cpu")
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())


@pytest.mark.parametrize("stage", [densenas.search, densenas.retrain])
def test_ctrl_c_leaves_the_best_weights(stage):
    model, task, losses = Tabular(), tabular_task(), []

    def ruin_and_interrupt(progress):
        losses.extend([progress.metrics["accuracy"]] if progress.metrics else [])
        if progress.step == 15:
            nn.init.zeros_(model.last.layer.weight)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        stage(model, task, steps=20, lr=0.03, callbacks=[ruin_and_interrupt])
    assert densenas.validate(model, task)["accuracy"] == max(losses)


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize(("shuffle", "at_least"), [(True, 55), (False, 100)])
def test_later_calls_see_new_batches_and_the_program_repeats(seed, shuffle, at_least):
    x = torch.arange(100.0)[:, None]

    def program():
        torch.manual_seed(0)
        model, seen = nn.Linear(1, 1), []

        def loss(output, target):
            seen.extend(target.flatten().tolist() if torch.is_grad_enabled() else [])
            return functional.mse_loss(output, target)

        for _ in range(10):
            task = Task(DataLoader(TensorDataset(x, x), 5, shuffle=shuffle), [(x, x)], loss)
            densenas.retrain(model, task, steps=2, seed=seed)
        return seen

    assert len(set(program())) >= at_least
    assert program() == program()


def test_persistent_workers_change_nothing():
    def trained(persistent):
        torch.manual_seed(0)
        model, data = nn.Linear(2, 1), TensorDataset(torch.randn(16, 2), torch.randn(16, 1))
        loader = DataLoader(data, 2, True, num_workers=1, persistent_workers=persistent)
        densenas.retrain(model, Task(loader, loader, functional.mse_loss), steps=8, validations=2)
        return model.state_dict()

    assert_same_state(trained(True), trained(False))


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("frozen", [["second"], ["second", "last"]])
def test_a_search_leaves_frozen_layers_their_gates_and_their_statistics(order, frozen):
    model, x = Dense().eval(), torch.randn(5, 16)
    for name in frozen:
        model.get_submodule(name).requires_grad_(False)
    supernet = densenas.relax(model, x[:, :8])
    densenas.search(supernet, classes(), steps=10, order=order, alpha_lr=0.3, device="cpu")
    torch.testing.assert_close(supernet.get_submodule("second.1")(x.split(8, 1)), model.second(x))
    assert not supernet.first.weight.equal(model.first.weight)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_half_precision_model_relaxes_searches_and_learns_as_a_single_one(dtype):
    model, task, outcomes = Dense().to(dtype), classes(), []
    for own in (copy.deepcopy(model).float(), model):
        supernet = densenas.relax(own, task.example())
        options = {"steps": 40, "lr": 2e-4, "seed": 0, "order": 2, "device": "cpu"}
        outcomes.append(densenas.search(supernet, task, **options))
    assert {weight.dtype for weight in supernet.parameters()} == {dtype}
    assert outcomes[1].metrics == densenas.validate(supernet, task)
    single, half = (o.history[0]["metrics"]["loss"] - o.metrics["loss"] for o in outcomes)
    assert half == pytest.approx(single, rel=0.15)


@pytest.mark.parametrize("stage", [densenas.search, densenas.retrain])
def test_a_batch_of_one_passes_batch_normalisation(stage):
    data = [(torch.randn(size, 8), torch.arange(size) % 2) for size in (8, 8, 1)]
    model, modes = Tabular(), []
    model.norm.register_forward_hook(
        lambda norm, x, _: modes.append((len(x[0]), norm.training) * torch.is_grad_enabled())
    )
    stage(model, Task(data, data, functional.cross_entropy, alpha=data), steps=6, device="cpu")
    assert set(filter(None, modes)) == {(8, True), (1, False)}


def test_the_progress_bar_ends_each_stage_on_a_line_of_its_own():
    out = io.StringIO()
    bar = densenas.ProgressBar(Console(file=out, width=100))
    bar(densenas.Progress("[red]measure", 1, 5))
    outcome = densenas.retrain(Tabular(), tabular_task(), steps=4, callbacks=[bar])
    first, second = out.getvalue().splitlines()
    assert "[red]measure" in first and "1/5" in first
    assert "4/4" in second and f"{outcome.history[-1]['metrics']['accuracy']:.4g}" in second


def test_a_lazy_model_trains():
    history = densenas.retrain(nn.LazyLinear(2), classes(), steps=20, lr=0.05).history
    assert history[-1]["metrics"]["loss"] < history[0]["metrics"]["loss"]
