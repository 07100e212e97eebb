"""Scores are those of the whole validation set, however it is cut into batches."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset

import densenas
from densenas import DenseNASError, Task
from densenas.tasks import validation


def f1(output, label):
    guess = output.argmax(1)
    return 2 * (guess * label).sum() / (guess.sum() + label.sum()).clamp_min(1)


class F1:
    def __init__(self):
        self.outputs, self.labels = [], []

    def update(self, output, label):
        self.outputs.append(output)
        self.labels.append(label)

    def compute(self):
        return f1(torch.cat(self.outputs), torch.cat(self.labels))


def scores(model, val, loss, **metrics):
    return densenas.validate(model, Task(val, val, loss, metrics=metrics))


@given(st.lists(st.integers(1, 9), min_size=1, max_size=5))
def test_functions_and_objects_do_not_depend_on_the_batches(sizes):
    torch.manual_seed(0)
    model, x = nn.Linear(3, 2), torch.randn(sum(sizes), 3)
    labels = (x[:, 0] > 0).long().sort().values
    loss = nn.CrossEntropyLoss(torch.tensor([1.0, 9.0]))
    val = list(zip(x.split(sizes), labels.split(sizes), strict=True))
    task = Task(val, val, loss, metrics={"function": f1, "object": F1()})
    densenas.validate(nn.Linear(3, 2), task)
    with torch.no_grad():
        whole = f1(model(x), labels).item()
        expected = {"loss": loss(model(x), labels).item(), "function": whole, "object": whole}
    assert densenas.validate(model, task) == pytest.approx(expected)


def last_step(output, target):
    return (output[-1] - target[-1]).square().mean().sqrt()


@pytest.mark.parametrize("sizes", [(4, 4, 1), (3, 3, 3), (8, 1)])
@pytest.mark.parametrize("as_loader", [False, True])
def test_sequence_first_batches(sizes, as_loader):
    model, x, y = nn.Linear(2, 1), torch.randn(5, 9, 2), torch.randn(5, 9, 1).cumsum(1)
    val = list(zip(x.split(sizes, 1), y.split(sizes, 1), strict=True))
    if as_loader:
        samples = TensorDataset(x.transpose(0, 1), y.transpose(0, 1))
        val = DataLoader(
            samples,
            sizes[0],
            collate_fn=lambda rows: [pad_sequence(part) for part in zip(*rows, strict=True)],
        )
        assert Task(val, val, functional.mse_loss).example()[0].shape == (5, 1, 2)
    expected = [f(model(x), y).item() for f in (functional.mse_loss, last_step)]
    found = scores(model, val, functional.mse_loss, last=last_step)
    assert list(found.values()) == pytest.approx(expected)


def test_sequences_of_unequal_length_are_scored_by_token_or_by_sequence_as_the_function_does():
    def loss(output, tokens):
        return functional.cross_entropy(output.flatten(0, 1), tokens.flatten())

    def first_token(output, tokens):
        return output[:, 0, 0].mean()

    model = nn.Embedding(4, 4).requires_grad_(False)
    inputs = [torch.randint(4, shape) for shape in [(3, 2), (3, 9), (1, 5)]]
    val = [(x, x.masked_fill(x == 0, -100).index_fill(1, torch.tensor(0), 1)) for x in inputs]
    every, labels = (torch.cat([x.flatten() for x in part]) for part in zip(*val, strict=True))
    assert scores(model, val, loss, first=first_token) == pytest.approx(
        {
            "loss": functional.cross_entropy(model(every), labels).item(),
            "first": model(torch.cat([x[:, 0] for x in inputs]))[:, 0].mean().item(),
        }
    )


def test_pictures_of_unequal_size_give_the_f1_of_all_their_pixels():
    model = nn.Conv2d(1, 2, 1, bias=False)
    model.weight.data = torch.tensor([-1.0, 1.0]).view(2, 1, 1, 1)
    pictures = [torch.randn(1, 1, *size) * 3 + n for n, size in enumerate([(4, 6), (9, 3), (2, 2)])]
    val = [(x, (x[:, 0] > 1).long()) for x in pictures]
    pixels = torch.cat([x.flatten() for x in pictures]).view(-1, 1, 1, 1)
    expected = f1(model(pixels), (pixels[:, 0] > 1).long()).item()
    assert scores(model, val, functional.cross_entropy, f1=f1)["f1"] == pytest.approx(expected)


def test_a_bfloat16_model_s_targets_are_not_rounded():
    val = [(torch.full((2, 1), 256.0), torch.full((2, 1), 256.75))]
    assert scores(nn.PReLU().bfloat16(), val, functional.l1_loss) == {"loss": 0.75}


def test_past_the_limit_of_memory_a_mean_is_taken_in_parts_and_another_metric_refused(monkeypatch):
    monkeypatch.setattr(validation, "HELD_BYTES", 100)
    x, labels = torch.randn(40, 2), torch.arange(40) % 8 // 4
    val = DataLoader(TensorDataset(x, labels), 4)
    found = scores(nn.Identity(), val, functional.cross_entropy, mean=lambda x, _: x.mean())
    assert found["mean"] == pytest.approx(x.mean().item())
    with pytest.raises(DenseNASError, match=r"'f1' is not a mean.*update and compute"):
        scores(nn.Identity(), val, functional.cross_entropy, f1=f1)


def test_a_function_that_pairs_samples_within_a_batch_is_averaged_over_batches():
    def contrastive(output, target):
        return functional.cross_entropy(output @ target.T, torch.arange(len(output)))

    def picked(output, target):
        return output[target[:, 0].abs().long() % 4].mean()

    val = list(zip(torch.randn(3, 4, 2), torch.randn(3, 4, 2), strict=True))
    expected = [sum(f(*batch).item() for batch in val) / 3 for f in (contrastive, picked)]
    found = scores(nn.Identity(), val, contrastive, picked=picked)
    assert list(found.values()) == pytest.approx(expected)


def test_labels_tell_a_short_batch_from_short_sequences():
    val = [(torch.ones(4, 9, 2), torch.ones(4)), (torch.ones(4, 5, 2), torch.ones(4))]
    assert Task(val, val, functional.mse_loss).example()[0].shape == (1, 9, 2)


def test_lists_with_a_sample_an_item_are_joined_as_lists():
    class Detector(nn.Linear):
        def forward(self, images):
            return [{"boxes": functional.linear(image, self.weight)} for image in images]

    def loss(output, target):
        pairs = zip(output, target, strict=True)
        return torch.stack([(a["boxes"] - b["boxes"]).norm() for a, b in pairs]).median()

    samples = [(torch.randn(n + 3, 4), {"boxes": torch.randn(n + 3, 4)}) for n in range(5)]
    val = DataLoader(samples, 2, collate_fn=lambda rows: tuple(zip(*rows, strict=True)))
    model, (images, boxes) = Detector(4, 4), zip(*samples, strict=True)
    assert scores(model, val, loss)["loss"] == pytest.approx(loss(model(images), boxes).item())


@pytest.mark.parametrize("size", [5, 50])
def test_a_metric_with_ties_is_that_of_the_whole_set(size):
    def precision(output, label):
        hits = label[output.argsort(descending=True, stable=True)]
        return (
            hits.cumsum(0) / torch.arange(1, len(hits) + 1) * hits
        ).sum() / hits.sum().clamp_min(1)

    x, y = torch.arange(200.0) % 3, (torch.arange(200) > 130).float()
    val = DataLoader(TensorDataset(x, y), size)
    found = scores(nn.Identity(), val, functional.mse_loss, precision=precision)
    assert found["precision"] == pytest.approx(precision(x, y).item())
