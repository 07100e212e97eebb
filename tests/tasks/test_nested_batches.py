"""Batches and outputs that are dicts, dataclasses and objects, and inputs that have names."""

from collections import UserDict, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

import densenas
from densenas import DenseNASError, Distillation, Task
from densenas.graph.nested import floating_tensors, map_tensors


@dataclass(frozen=True, slots=True)
class Pair:
    x: torch.Tensor
    y: torch.Tensor


KINDS = [dict, Pair, SimpleNamespace, UserDict, namedtuple("Named", "x y")]


@pytest.mark.parametrize("kind", KINDS)
def test_a_walk_finds_tensors_by_name_and_keeps_the_type(kind):
    value = [kind(x=torch.ones(1), y=(torch.arange(2), torch.zeros(1))), "text"]
    doubled = map_tensors(lambda tensor: 2 * tensor, value)
    assert type(doubled[0]) is type(value[0]) and doubled[1] == "text"
    assert floating_tensors(doubled) == {(0, "x"): 2, (0, "y", 1): 0}
    assert floating_tensors(value)[0, "x"] == 1


@pytest.mark.parametrize("kind", KINDS)
def test_batches_of_any_kind_train(kind):
    data = [kind(x=x, y=2 * x) for x in torch.randn(4, 8, 1)]
    model, task = nn.Linear(1, 1).double(), Task(data, data, mse_loss, inputs="x", targets="y")
    assert densenas.retrain(model, task, steps=100, lr=0.2).metrics["loss"] < 1e-2


class Heads(nn.Module):
    def __init__(self, kind, order):
        super().__init__()
        torch.manual_seed(0)
        self.kind, self.order = kind, order
        self.heads = nn.ModuleDict({name: nn.Linear(2, 2) for name in "xy"})

    def forward(self, x):
        return self.kind(**{name: self.heads[name](x) for name in self.order})


@pytest.mark.parametrize("kind", KINDS)
def test_distillation_pairs_outputs_by_name(kind):
    data, student = list(torch.randn(3, 8, 2)), Heads(kind, "yx")
    task = Distillation(Heads(dict, "xy"), data, data)
    assert densenas.validate(student, task) == {"loss": 0, "error": 0}
    nn.init.zeros_(student.heads.y.weight)
    assert densenas.retrain(student, task, steps=100, lr=0.05).metrics["error"] < 0.02
    with pytest.raises(DenseNASError, match=r"gives \{'other': \(8, 2\)\}, but its teacher"):
        densenas.validate(Heads(lambda x: {"other": x}, "x"), task)


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.mix = nn.Linear(2, 2), nn.Linear(4, 2)

    def forward(self, x, shift=None, *, mask=None):
        y = self.mix(torch.cat([x, self.first(x)], 1))
        return (y if shift is None else y + shift) * (1 if mask is None else mask)


@pytest.mark.parametrize(
    "inputs", [("x", "mask"), ("mask", "x"), ("image", "mask"), {"mask": "keep", "x": "image"}]
)
def test_inputs_that_forward_names_go_by_keyword(inputs):
    model, x, mask = Masked(), torch.randn(8, 2), torch.rand(8, 1)
    y = model(x, mask=mask).detach()
    data = [{"x": x, "image": x, "mask": mask, "keep": mask, "y": y}] * 2
    task = Task(data, data, mse_loss, inputs=inputs, targets="y")
    supernet = densenas.relax(model, task.example())
    history = densenas.search(supernet, task, steps=2, warmup=0, order=2).history
    assert history[0]["metrics"]["loss"] < 1e-12
    assert densenas.validate(model, Distillation(model, data, data))["error"] == 0


def test_one_pass_has_each_sample_once():
    sampler = WeightedRandomSampler([100] + [1] * 20, 50)
    loader = DataLoader(TensorDataset(torch.arange(21)), 4, sampler=sampler, drop_last=True)
    seen = torch.cat([x for (x,) in Task(loader, loader, torch.sum).one_pass(0)]).tolist()
    assert seen != sorted(seen) == list(range(21))
