import copy

import pytest
import torch
from torch import nn
from torch.func import functional_call

import densenas
from densenas.darts.search import Search, SearchSettings
from densenas.space import junction

from toys import (
    Tabular,
    assert_same_state,
    plainly,
    small_asdcn,
    tabular_task,
    upscaling_task,
    with_random_alpha,
)


def alphas(model):
    return {name: p.detach().clone() for name, p in model.named_parameters() if "alpha" in name}


def unrolled(model, task, train, val, rate):
    """α's gradient through a virtual step, and with that step held constant."""
    model = plainly(model)
    weights = {name: p for name, p in model.named_parameters() if "alpha" not in name}
    own = [p for name, p in model.named_parameters() if "alpha" in name]
    slopes = torch.autograd.grad(task.batch_loss(model, train), weights.values(), create_graph=True)

    def gradient(steps):
        virtual = {n: w - rate * s for (n, w), s in zip(weights.items(), steps, strict=True)}
        return torch.autograd.grad(task.loss(functional_call(model, virtual, val[0]), val), own)

    return gradient(slopes), gradient([slope.detach() for slope in slopes])


@pytest.mark.parametrize("sum_from", [0, 10**9], ids=["summed", "concatenated"])
def test_the_hessian_term_equals_unrolled_autograd(monkeypatch, sum_from):
    monkeypatch.setattr(junction, "SUM_FROM_VALUES", sum_from)
    model = with_random_alpha(small_asdcn(tail="attention", tail_channels=4)).double()
    task, rate = upscaling_task(torch.float64), 0.1
    train, val = next(task.batches("weights", 0)), next(task.batches("alpha", 0))
    whole, direct = unrolled(model, task, train, val, rate)
    gradient = Search(model, task, SearchSettings(), device="cpu").gradient
    _, hessian = gradient.second_order_terms(train, val, rate)
    expected = [(d - w) / rate for w, d in zip(whole, direct, strict=True)]
    assert max(term.abs().max() for term in expected) > 1e-8
    torch.testing.assert_close(hessian, expected, rtol=1e-6, atol=1e-15)
    torch.testing.assert_close(
        gradient.second_order(train, val, rate), whole, rtol=1e-9, atol=1e-15
    )


def test_the_first_order_gradient_is_the_plain_one():
    model, task = with_random_alpha(small_asdcn()).double(), upscaling_task(torch.float64)
    batch = next(task.batches("alpha", 0))
    _, expected = unrolled(model, task, batch, batch, rate=0)
    ours = Search(model, task, SearchSettings(), device="cpu").gradient.first_order(batch)
    torch.testing.assert_close(ours, expected, rtol=1e-9, atol=1e-15)


@pytest.mark.parametrize("order", [1, 2])
def test_a_step_of_alpha_leaves_weights_and_statistics_alone(order):
    model, task = Tabular(), tabular_task()
    loop = Search(model, task, SearchSettings(order=order), device="cpu")
    before = copy.deepcopy(model.state_dict())
    loop.stepper.set_rate(0.1)
    loop._step_alpha((next(task.batches("weights", 0)), next(task.batches("alpha", 0))))
    moved = {key for key, value in model.state_dict().items() if not value.equal(before[key])}
    assert moved == {"second.alpha", "last.alpha"}


def test_alpha_stands_still_during_warm_up():
    model, seen = small_asdcn(), {}
    start, head = alphas(model), model.head.conv.weight.detach().clone()

    def note(progress):
        seen[progress.step] = alphas(model)

    densenas.search(model, upscaling_task(), steps=10, warmup=0.5, device="cpu", callbacks=[note])
    assert_same_state(seen[5], start)
    assert not seen[6]["blocks.0.layer3.alpha"].equal(start["blocks.0.layer3.alpha"])
    assert not model.head.conv.weight.equal(head)


class Planted(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = densenas.Junction.conv2d({f"s{n}": 2 for n in range(5)}, 2)

    def forward(self, x):
        return self.mix([x[:, 2 * n : 2 * n + 2] for n in range(5)])


def planted_task(signal):
    x, truth = torch.randn(24, 8, 10, 6, 6), nn.Conv2d(10, 2, 3, padding=1).requires_grad_(False)
    carries = torch.tensor([n in signal for n in range(5)]).repeat_interleave(2)
    truth.weight *= 4 * carries[:, None, None]
    data = [(batch, truth(batch)) for batch in x]
    return densenas.Task(data[:20], data[20:], nn.functional.mse_loss)


@pytest.mark.parametrize(("order", "signal"), [(1, {0, 3}), (2, {1, 2, 4})])
def test_it_keeps_exactly_the_sources_that_carry_signal(order, signal):
    model, task = Planted(), planted_task(signal)
    densenas.search(model, task, steps=300, lr=2e-3, order=order)
    states = densenas.derive(model, task, threshold=0.1).genotype.junctions["mix"]
    assert {source for source in states if states[source] != "cut"} == {f"s{n}" for n in signal}


def test_it_stops_early_only_once_the_genotype_has_moved_and_settled():
    task = planted_task({0, 3})
    assert densenas.search(Planted(), task, steps=400, lr=2e-3, patience=0.1).steps < 300
    assert densenas.search(Planted(), task, steps=60, alpha_lr=1e-6, patience=0.1).steps == 60


def test_the_same_seed_gives_the_same_genotype():
    def found(seed):
        torch.manual_seed(0)
        model, task = Tabular(), tabular_task()
        densenas.search(model, task, steps=20, alpha_lr=0.2, seed=seed, device="cpu")
        genotype = densenas.derive(model, task, threshold=0.3).genotype
        return genotype, genotype.shares

    assert found(1) == found(1)
    assert found(1)[1] != found(2)[1]
