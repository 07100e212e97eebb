"""Which samples are measured on, judged on and trained on. A sample's first value is its number."""

import itertools
import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.utils import data as loading

import densenas
from densenas.shrinking import finetune
from densenas.shrinking.calibration import drawing
from densenas.shrinking.calibration.samples import CalibrationSet

from toys import assert_same_state

SORTED = torch.arange(6000.0)[:, None]
READER = nn.Linear(1, 1)


def numbers(batches):
    return [int(number) for (x,) in batches for number in x[:, 0]]


def drawn(data, samples=100, model=READER):
    return numbers(CalibrationSet(model, data, samples).split([1], 16)[0])


def mlp(*widths):
    layers = [nn.Linear(a, b) for a, b in itertools.pairwise(widths)]
    return nn.Sequential(*[part for layer in layers for part in (layer, nn.ReLU())][:-1])


def in_order(size):
    return loading.BatchSampler(range(len(SORTED)), size, drop_last=False)


def refilled():
    buffer = torch.empty(50, 1)
    return (buffer.copy_(batch) for batch in SORTED.split(50))


def as_task(train):
    return densenas.Distillation(READER, train, [SORTED[:4]])


@pytest.mark.parametrize(
    "data",
    [
        lambda: SORTED,
        lambda: list(SORTED.split(2000)),
        lambda: loading.DataLoader(SORTED, 1000),
        lambda: loading.DataLoader(SORTED, batch_sampler=in_order(1000)),
        lambda: loading.DataLoader(SORTED.split(1000), None),
        refilled,
        lambda: as_task(list(SORTED.split(2000))),
        lambda: as_task(loading.DataLoader(SORTED, batch_sampler=in_order(1000))),
    ],
)
def test_samples_come_from_all_of_sorted_data(data):
    found = drawn(data())
    assert len(found) == len(set(found)) == 100
    assert all(8 <= sum(number // 1000 == sixth for number in found) <= 28 for sixth in range(6))


def test_an_endless_stream_is_read_for_a_stretch_even_if_it_repeats():
    assert 1000 < max(drawn((SORTED[:50] + at for at in itertools.count(0, 50)), 10)) < 2000
    assert sorted(drawn(itertools.repeat(SORTED[:3]), 5)) == [0, 1, 2]


def test_large_samples_are_fewer(monkeypatch):
    monkeypatch.setattr(drawing, "MOST_BYTES", 4 * 30)
    assert len(drawn(SORTED)) == 30


@given(
    st.lists(st.lists(st.integers(0, 30), min_size=1, max_size=9), min_size=1), st.integers(1, 40)
)
def test_no_sample_is_in_two_parts(batches, samples):
    data = [torch.tensor(batch).float()[:, None] for batch in batches]
    parts = CalibrationSet(READER, data, samples).split([6, 1, 1], 4)
    found, there_are = numbers(itertools.chain(*parts)), set(itertools.chain(*batches))
    assert len(found) == len(set(found) & there_are) == min(samples, len(there_are))
    assert len(numbers(parts[2])) == (len(found) > 1) * -(-len(found) // 8)
    assert parts[0] and all(len(x) <= 4 for part in parts for (x,) in part)


def test_a_text_is_a_duplicate_however_it_is_padded():
    class Reader(nn.Embedding):
        def forward(self, input_ids, attention_mask):
            return super().forward(input_ids * attention_mask).sum(1)

    ids, batches = torch.randint(2, 50, (6, 4)), []
    for padding in [(0, 1), (0, 5), (3, 0)]:
        padded = F.pad(ids, padding, value=1)
        batches.append({"input_ids": padded, "attention_mask": (padded > 1).long()})
    assert CalibrationSet(Reader(50, 2), batches, 100).count == 6


def test_duplicates_do_not_flatter_the_result():
    model, x = mlp(16, 64, 64, 4), torch.randn(1000, 16)
    with warnings.catch_warnings(action="ignore"):
        small = densenas.shrink(model, [x[:16]] * 32, budget="20%")
    true = float(((small.model(x) - model(x)).square().mean() / model(x).var()).sqrt().detach())
    assert small.fidelity.samples == 2
    assert small.fidelity.error > true / 2


def test_the_steps_of_a_sequence_are_not_taken_for_samples():
    steps_first = [torch.randn(7, 3, 2) for _ in range(4)]

    class Causal(nn.Linear):
        def forward(self, x):
            return super().forward(x).cumsum(0)

    (found,) = CalibrationSet(Causal(2, 2), steps_first, 100).split([1], 2)
    assert sorted(x.tolist() for (x,) in found) == sorted(x.tolist() for x in steps_first)


class Evens(loading.Sampler):
    def __iter__(self):
        return iter(range(0, 200, 2))


class CountedEvens(Evens):
    indices = range(200)

    def __len__(self):
        return 100


@pytest.mark.parametrize(
    "options",
    [
        {"sampler": Evens()},
        {"sampler": CountedEvens()},
        {"sampler": loading.WeightedRandomSampler([1.0, 0] * 100, 20)},
        {"sampler": loading.SubsetRandomSampler(torch.arange(0, 200, 2))},
        {"batch_sampler": loading.BatchSampler(CountedEvens(), 8, drop_last=False)},
    ],
)
def test_rows_that_a_sampler_excludes_are_never_read(options):
    calibration = CalibrationSet(READER, loading.DataLoader(SORTED[:200], **options), 150)
    assert sorted(numbers(calibration.split([1], 16)[0])) == list(range(0, 200, 2))
    trained_on = numbers(itertools.islice(calibration.training([], 16, 0), 14))
    assert set(trained_on) == set(range(0, 200, 2))


class Augmented(loading.Dataset):
    def __len__(self):
        return 96

    def __getitem__(self, at):
        return at + 0.9 * torch.rand(1)


@pytest.mark.parametrize("wrap", [lambda loader: loader, as_task])
def test_steps_augment_anew_and_never_meet_what_is_held_out(wrap):
    calibration = CalibrationSet(READER, wrap(loading.DataLoader(Augmented(), 8, shuffle=True)), 32)
    _, held = calibration.parts([1, 1])
    batches = list(itertools.islice(calibration.training(held, 16, 0), 15))
    assert set(numbers(batches)) == set(range(96)) - set(numbers(row.inputs for row in held))
    assert len(torch.cat([x for (x,) in batches]).unique()) == 15 * 16


@pytest.mark.parametrize("data", [lambda: SORTED[:800], lambda: iter(SORTED[:800].split(50))])
def test_steps_mix_all_the_data_and_not_only_the_samples(data):
    calibration = CalibrationSet(READER, data(), 20, spare=800)
    batches = list(itertools.islice(calibration.training([], 16, 0), 50))
    assert sorted(numbers(batches)) == list(range(800))
    assert min(float(x.std()) for (x,) in batches) > 100


def test_steps_learn_from_the_teacher_that_is_given():
    model, data = mlp(8, 32, 4), list(torch.randn(16, 32, 8))
    task = densenas.Distillation(mlp(8, 32, 4), data, data[:4])
    small = densenas.shrink(model, task, budget="60%", steps=100)
    assert small.metric.after < 0.6 * small.metric.before
    assert small.metric.after == pytest.approx(densenas.validate(small.model, task)["error"])
    assert not small.fidelity.ruined


def test_ctrl_c_in_the_steps_keeps_the_best_so_far():
    def interrupt(progress):
        if progress.stage == "retrain" and progress.step == 45:
            raise KeyboardInterrupt

    model, x = mlp(8, 32, 32, 4), torch.randn(600, 8)
    options = {"budget": "40%", "repair": False}
    with warnings.catch_warnings(action="ignore"):
        untrained = densenas.shrink(model, x, **options)
    with pytest.warns(UserWarning) as caught:
        stopped = densenas.shrink(model, x, **options, steps=100, callbacks=[interrupt])
    assert "stopped" in str(caught[0].message)
    assert stopped.fidelity.error < 0.8 * untrained.fidelity.error
    assert all(weight.requires_grad for weight in stopped.model.parameters())


def test_steps_that_gained_only_by_luck_are_undone():
    scores = iter([0.8, 0.7, 0.81, 0.75, 0.74, 0.73])
    x = torch.randn(32, 8)

    class Lucky(densenas.Task):
        def evaluate(self, candidate):
            return {"score": next(scores) if candidate is model else 0.5}

    model = mlp(8, 16, 1)
    task = Lucky(
        [(x, x[:, :1])], [(x, x[:, :1])], F.mse_loss, metrics={"score": 0}, maximize="score"
    )
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    assert not finetune.recover(model, task, 10, 0, torch.device("cpu"))
    assert_same_state(model.state_dict(), before)
