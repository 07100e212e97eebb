"""A checkpoint goes on with the same work, and with no other."""

import copy
from contextlib import suppress
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, TensorDataset

import densenas
from densenas import DenseNASError, Task
from densenas.training import loop

from toys import Tabular, assert_same_state, small_asdcn, upscaling_task

X = torch.randn(200, 4, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] > X[:, 1]).long()


class Net(nn.Module):
    def __init__(self, activation=torch.relu, dropout=0.0, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.drop, self.last = nn.Linear(4, 16), nn.Dropout(dropout), nn.Linear(16, 2)
        self.activation = activation

    def forward(self, x):
        return self.last(self.drop(self.activation(self.first(x))))


def task(labels=Y, loss=functional.cross_entropy, **options):
    train = DataLoader(TensorDataset(X[:160], labels[:160]), 8, shuffle=True)
    return Task(train, [(X[160:], labels[160:])], loss, **options)


def interrupt(progress):
    if progress.step == 12:
        raise KeyboardInterrupt


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", (0, 0))
    return partial(densenas.retrain, steps=20, lr=0.02, checkpoint=tmp_path / "checkpoint")


def relabelled(index):
    return torch.where(torch.arange(200) == index, 1 - Y, Y)


@pytest.mark.parametrize(
    ("model", "problem", "cause"),
    [
        (lambda: Net(functional.gelu), task, "another network, loss or teacher"),
        (lambda: Net(dropout=0.1), task, r"drop = Dropout\(p=0\), not Dropout\(p=0.1\)"),
        (Net, lambda: task(loss=partial(functional.cross_entropy, label_smoothing=0.01)), "loss"),
        (Net, lambda: task(metrics={"one": lambda *_: 1}, maximize="one"), "not most one"),
        *((Net, partial(task, relabelled(index)), "other data") for index in (0, 77, 159, 199)),
    ],
)
def test_other_work_is_refused_with_the_cause(train, model, problem, cause):
    train(Net(), task())
    given = model()
    with pytest.raises(DenseNASError, match=cause):
        train(given, problem())
    assert_same_state(given.state_dict(), model().state_dict())


def test_another_teacher_is_refused(train):
    train(Net(), densenas.Distillation(Net(seed=1), [X], [X]))
    with pytest.raises(DenseNASError, match="teacher"):
        train(Net(), densenas.Distillation(Net(seed=2), [X], [X]))


def test_another_genotype_of_the_same_shape_is_refused(train):
    supernet = small_asdcn(layers=2)

    def keeping(source):
        states = {"input": "cut", "layer1": "cut", source: "full"}
        junctions = {"blocks.0.layer1": {"input": "full"}, "blocks.0.layer2": states}
        return densenas.extract(supernet, densenas.Genotype(junctions))

    train(keeping("input"), upscaling_task(), steps=6)
    with pytest.raises(DenseNASError, match="another network"):
        train(keeping("layer1"), upscaling_task(), steps=6)


@pytest.mark.parametrize("start_is_trained", [False, True])
def test_a_trained_model_is_never_replaced(train, start_is_trained):
    start, trained = Net(), Net(seed=1)
    for model in [trained] + [start] * start_is_trained:
        densenas.retrain(model, task(), steps=30, lr=0.01)
    train(start, task())
    before = copy.deepcopy(trained.state_dict())
    with pytest.raises(DenseNASError, match="other weights"):
        train(trained, task())
    assert_same_state(trained.state_dict(), before)


@pytest.mark.parametrize("again", ["the same object", "seeded", *range(1, 6)])
def test_the_same_program_resumes_to_the_same_end(train, again):
    whole, model, seen = Net(), Net(), []
    expected = train(whole, task(), checkpoint=None)
    with suppress(KeyboardInterrupt):
        train(model, task(), callbacks=[interrupt])
    if again != "the same object":
        model = Net(seed=0 if again == "seeded" else again)
    assert train(model, task(), callbacks=[seen.append]) == expected
    assert seen[0].step >= 10
    assert_same_state(model.state_dict(), whole.state_dict())


def test_a_finished_checkpoint_reports_the_scores_that_the_model_has(train):
    train(Net(), task(metrics={"largest": lambda output, _: output.min()}))
    model, mended = Net(), task(metrics={"largest": lambda output, _: output.max()})
    assert train(model, mended).metrics == densenas.validate(model, mended)


def test_a_search_with_another_threshold_is_refused(tmp_path):
    data = [(torch.randn(8, 8), torch.arange(8) % 2)] * 2
    search = partial(densenas.search, Tabular(), Task(data, data, functional.cross_entropy))
    search(steps=2, checkpoint=tmp_path / "checkpoint")
    with pytest.raises(DenseNASError, match=r"threshold = 0\.1, not 0\.2"):
        search(steps=2, checkpoint=tmp_path / "checkpoint", threshold=0.2)


class SometimesNoisy(Dataset):
    def __init__(self, labels):
        self.labels, self.random = labels, np.random.default_rng()

    def __len__(self):
        return 24

    def __getitem__(self, index):
        noise = self.random.normal() if self.random.random() < 0.3 else 0
        return X[index] + 0.1 * noise, self.labels[index]


@pytest.mark.parametrize("workers", [0, 1])
def test_data_with_a_generator_of_its_own_resumes_and_its_labels_still_count(train, workers):
    def noisy(labels=Y):
        own = SometimesNoisy(labels)
        loaders = DataLoader(own, 2, num_workers=workers), DataLoader(own, 8)
        return Task(*loaders, functional.cross_entropy)

    with suppress(KeyboardInterrupt):
        train(Net(), noisy(), callbacks=[interrupt])
    with pytest.raises(DenseNASError, match="other data"):
        train(Net(), noisy(relabelled(23)))
    seen = []
    train(Net(), noisy(), callbacks=[seen.append])
    assert (seen[0].step > 0, seen[-1].step) == (True, 20)


def test_monai_s_random_transforms_resume(train):
    monai = pytest.importorskip("monai")

    def noisy():
        samples = [{"x": x, "y": y} for x, y in zip(X[:32], Y, strict=False)]
        dataset = monai.data.Dataset(samples, monai.transforms.RandGaussianNoised("x", prob=0.2))
        loader = monai.data.DataLoader(dataset, batch_size=8, shuffle=True)
        val = [{"x": X, "y": Y}]
        return Task(loader, val, functional.cross_entropy, inputs="x", targets="y")

    with suppress(KeyboardInterrupt):
        train(Net(), noisy(), callbacks=[interrupt])
    assert train(Net(), noisy()).steps == 20


def test_other_inputs_with_a_generator_of_their_own_are_refused(train):
    def noisy(inputs):
        def collate(samples):
            x, y = torch.utils.data.default_collate(samples)
            return x + 0.1 * torch.tensor(random.normal(size=x.shape)).float(), y

        loader = DataLoader(TensorDataset(inputs, Y), 8, collate_fn=collate)
        return Task(loader, [(X, Y)], functional.cross_entropy)

    random = np.random.default_rng(0)
    train(Net(), noisy(X))
    train(Net(), noisy(X))
    with pytest.raises(DenseNASError, match="other data, with inputs of"):
        train(Net(), noisy(X * 100 + 5))


def test_nan_validation_data_is_named_though_accuracy_decides():
    metrics = {"accuracy": lambda output, label: (output.argmax(1) == label).float().mean()}
    problem = Task(
        [(X, Y)],
        [(X * torch.nan, Y)],
        functional.cross_entropy,
        metrics=metrics,
        maximize="accuracy",
    )
    with pytest.raises(DenseNASError, match="validation batch 1 has"):
        densenas.retrain(Net(), problem, steps=1)
