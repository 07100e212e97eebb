"""The measure of the output's kind guides `shrink`, and is what it prints."""

from functools import partial

import pytest
import torch
import transformers as tf
from torch import nn
from torch.nn import functional as F

import densenas
from densenas.quality.judge import Judge
from densenas.shrinking.calibration.drawing import DataRow, JoinedOnDemand


class Halves(nn.Module):
    """A price near 300 and a rating near 3, each from a branch of its own."""

    def __init__(self):
        super().__init__()
        self.price, self.rating = (
            nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 1)) for _ in range(2)
        )

    def forward(self, x):
        return torch.cat([300 + 200 * self.price(x), 3 + self.rating(x)], 1)


def test_a_small_column_keeps_as_much_as_a_large_one():
    model, x = Halves().requires_grad_(False), 2 * torch.randn(1024, 8)
    small = densenas.shrink(model, x, budget="50%", samples=1024)
    errors = (small.model(x) - model(x)).square().mean(0).sqrt() / model(x).std(0)
    assert errors.max() < 2 * errors.min()
    assert small.fidelity.drop == pytest.approx(float(errors.max()), rel=0.25)


def test_the_kind_is_named_or_told_by_the_tasks_loss():
    model, x = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 5)), torch.randn(256, 8)
    named = densenas.shrink(model, x, budget="70%", outputs="embeddings")
    assert "cosine" in str(named)
    data = [(x, model(x).argmax(1))]
    metrics = {"accuracy": lambda output, label: (output.argmax(1) == label).float().mean()}
    task = densenas.Task(data, data, F.cross_entropy, metrics=metrics, maximize="accuracy")
    with pytest.warns(UserWarning, match=r"accuracy went from 1 to 0\.\d+\. It is RUINED"):
        small = densenas.shrink(model, task, budget="10%")
    assert small.fidelity.kind == "classes"
    assert small.metric.after == densenas.validate(small.model, task)["accuracy"]
    with pytest.raises(densenas.DenseNASError, match="outputs"):
        densenas.shrink(model, x, budget="70%", outputs="logits")


@pytest.mark.filterwarnings("ignore:.*RUINED")
def test_what_padding_holds_changes_nothing():
    sizes = {"hidden_size": 16, "intermediate_size": 64, "num_attention_heads": 2}
    model = tf.BertForTokenClassification(
        tf.BertConfig(vocab_size=50, num_hidden_layers=1, **sizes)
    ).eval()
    ids, mask = torch.randint(50, (64, 12)), torch.arange(12) < torch.randint(4, 13, (64, 1))
    first, second = (
        densenas.shrink(
            model,
            {"input_ids": x, "attention_mask": mask.long()},
            budget="90%",
            protect="*.embeddings",
        ).fidelity
        for x in (ids, ids * mask)
    )
    assert first.kind == "tags"
    assert 0 < first.loss == pytest.approx(second.loss, rel=0.01)


def test_steps_that_leave_a_tasks_loss_far_worse_still_warn():
    model, x = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 10)), torch.randn(1000, 16)
    model[2].weight.data *= 30
    data = list(zip(x.split(50), model(x).argmax(1).split(50), strict=True))
    task = densenas.Task(data[:16], data[16:], F.cross_entropy)
    with pytest.warns(UserWarning, match="RUINED"):
        densenas.shrink(model, task, budget="8%", steps=20)


def test_a_stream_that_is_read_only_in_part_is_said_to_be():
    stream = (torch.randn(500, 8) + level for level in range(100))
    with pytest.warns(UserWarning, match="from the first 4,000 of a longer stream"):
        densenas.shrink(Halves(), stream, budget="90%", samples=20)


def test_no_output_hides_anothers_ruin_or_interval():
    def outputs(x, noise=0.0, gain=1.0, rare=0.0):
        depth = gain * x[:, 10:] + rare * (x[:, 10:] > 2.3)
        return {"logits": 3 * x[:, :10] + noise * x[:, :10].flip(1), "depth": depth}

    judge = Judge(outputs, list(torch.randn(8, 64, 11)))
    ruined = judge(partial(outputs, noise=1.3, gain=1.25))
    assert (ruined.ruined, ruined.kind, ruined.drop < 0.25) == (True, "classes", True)
    wide = judge(partial(outputs, rare=0.2))
    found = [judge(partial(outputs, rare=0.2, noise=n / 50)) for n in range(15, 35)]
    assert any(wide.drop < each.drop < wide.high for each in found)
    assert min(each.high for each in found) == wide.high


def test_the_masks_of_a_detector_with_queries_are_judged():
    def outputs(x, sign=1):
        masks = sign * x[..., None].expand(-1, -1, -1, 7)
        return {"logits": 3 * x[..., :3], "pred_boxes": x[..., 3:].sigmoid(), "pred_masks": masks}

    assert Judge(outputs, list(torch.randn(4, 8, 10, 7)))(partial(outputs, sign=-1)).ruined


def test_batches_that_are_joined_on_demand_are_judged_as_a_list_of_them():
    def enlarged(x, step=0.0):
        return F.interpolate(x, scale_factor=2, mode="bicubic") + step

    pictures = F.interpolate(torch.rand(8, 3, 6, 6), 24, mode="bilinear")
    rows = [DataRow.of((pictures,), 0, at) for at in range(8)]
    lazy = JoinedOnDemand([rows[:4], rows[4:]])
    drops = [
        Judge(lambda x: enlarged(*x), batches)(lambda x: enlarged(*x, 0.002)).drop
        for batches in (lazy, list(lazy))
    ]
    assert drops[0] == drops[1] > 0.05
