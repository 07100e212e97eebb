import itertools
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import l1_loss, mse_loss
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

import densenas
from densenas import DenseNASError, Task


class Augmented(Dataset):
    def __len__(self):
        return 21

    def __getitem__(self, index):
        return torch.tensor([index, random.random() + torch.rand(()).item()]), 0


def take(task, part, count, seed=0, start=0):
    return [batch[0] for batch in itertools.islice(task.batches(part, seed, start), count)]


@given(st.sampled_from(["weights", "alpha", "all"]), st.integers(0, 20), st.booleans())
def test_a_stream_can_start_anywhere(part, start, own_generator):
    generator = torch.Generator() if own_generator else None
    loader = DataLoader(Augmented(), batch_size=4, shuffle=True, generator=generator)
    task = Task(loader, loader, l1_loss)
    torch.testing.assert_close(
        take(task, part, 3, start=start), take(task, part, start + 3)[start:]
    )


def test_weights_and_alpha_share_no_sample_and_retraining_has_all():
    loader = DataLoader(Augmented(), batch_size=4, shuffle=True)
    task = Task(loader, loader, l1_loss)
    weights, alpha, every = (
        set(torch.cat(take(task, part, 40))[:, 0].tolist()) for part in ("weights", "alpha", "all")
    )
    assert alpha and not weights & alpha
    assert weights | alpha == every == set(range(21))


def test_workers_never_repeat_each_others_augmentation():
    loader = DataLoader(Augmented(), batch_size=7, num_workers=2)
    noise = torch.cat(take(Task(loader, [(torch.ones(1), 0)], l1_loss), "all", 6))[:, 1]
    assert len(set(noise.tolist())) == 42


def test_a_stream_needs_its_own_samples_for_alpha():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(torch.ones(4, 2))

    loader = DataLoader(Stream(), batch_size=2)
    with pytest.raises(DenseNASError, match=r"alpha=loader"):
        Task(loader, loader, l1_loss).batches("alpha", 0)
    assert take(Task(loader, loader, l1_loss, alpha=[(torch.zeros(1),)]), "alpha", 1)[0] == 0


def test_metrics_are_means_over_samples_not_batches():
    x = torch.arange(5.0)[:, None]
    loader = DataLoader(TensorDataset(x, 0 * x), batch_size=4)
    task = Task(loader, loader, mse_loss, metrics={"mae": l1_loss}, minimize="mae")
    assert densenas.validate(nn.PReLU(), task) == pytest.approx({"loss": 6, "mae": 2})
    assert task.merit({"mae": 1}) > task.merit({"mae": 2})


def test_dict_batches_and_several_inputs_and_outputs():
    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.mix = densenas.Junction({"left": 2, "right": 2}, nn.Linear(4, 2))

        def forward(self, left, right):
            mixed = self.mix([left, right])
            return {"first": mixed[:, 0], "second": mixed[:, 1]}

    data = [
        {"name": ["a"] * 16, "r": torch.randn(16, 2), "l": x, "y": x[:, 0], "z": -x[:, 1]}
        for x in torch.randn(8, 16, 2)
    ]

    def loss(output, y, z):
        return mse_loss(output["first"], y) + mse_loss(output["second"], z)

    model, task = Two(), Task(data, data, loss, inputs=("l", "r"), targets=("y", "z"))
    densenas.search(model, task, steps=150, lr=0.05, order=2)
    found = densenas.derive(model, task, budget=6)
    assert found.genotype.junctions == {"mix": {"left": "full", "right": "cut"}}
    assert densenas.validate(found.model, task)["loss"] < 1e-3


def test_distillation_reports_the_relative_error_and_leaves_the_teacher_alone():
    teacher, student = nn.Sequential(nn.PReLU(), nn.Dropout()), nn.Linear(1, 1, bias=False)
    nn.init.constant_(student.weight, 0.75)
    data = [(torch.rand(8, 1), "a label that is not used")]
    task = densenas.Distillation(teacher, data, data)
    assert densenas.validate(student, task)["error"] == pytest.approx(0.25)
    assert teacher.training


def test_data_is_known_by_content():
    def fingerprint(value):
        data = [(torch.full((2, 2), value), torch.ones(2))]
        return Task(data, data, l1_loss).fingerprint()

    assert fingerprint(1.0) == fingerprint(1.0) != fingerprint(2.0)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([{"x": torch.ones(1)}], {}, "Name the inputs= and the targets="),
        ([{"x": torch.ones(1)}], {"inputs": "x", "targets": "y"}, "no item 'y'"),
        ([torch.ones(1)], {"maximize": "accuracy"}, "no metric 'accuracy'"),
        (iter([torch.ones(1)]), {}, "only once"),
        ([], {}, "no batch"),
    ],
)
def test_mistakes_are_named(data, options, message):
    with pytest.raises(DenseNASError, match=message):
        Task(data, data, l1_loss, **options)
