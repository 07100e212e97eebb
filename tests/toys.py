"""Small networks and problems that several tests use."""

import copy

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from densenas import Junction, Task
from densenas.search_spaces.asdcn import ASDCN


def small_asdcn(**options):
    return ASDCN(**{"blocks": 1, "layers": 3, "channels": 4, "tail": "subpixel"} | options)


def with_random_alpha(model):
    for name, parameter in model.named_parameters():
        if name.endswith("alpha"):
            nn.init.normal_(parameter, std=0.5)
    return model


def parameter_count(model):
    return sum(parameter.numel() for parameter in model.parameters())


def upscaling_task(dtype=torch.float32, batch=4, side=8):
    """Smooth random pictures, and their halves."""
    generator = torch.Generator().manual_seed(0)
    coarse = torch.rand(10, batch, 3, side, side, generator=generator, dtype=dtype)
    large = [functional.interpolate(x, scale_factor=2, mode="bicubic") for x in coarse]
    pairs = [(functional.avg_pool2d(x, 2), x) for x in large]
    return Task(pairs[:8], pairs[8:], functional.l1_loss)


class Tabular(nn.Module):
    """Dense connections with batch normalisation and dropout, over eight features."""

    def __init__(self, width: int = 8):
        super().__init__()
        self.first = nn.Linear(8, width)
        sources = {"input": 8, "first": width}
        steps = [nn.BatchNorm1d(8 + width), nn.ReLU(), nn.Dropout(0.1)]
        self.second = Junction(sources, nn.Linear(8 + width, width), steps=steps)
        self.norm = nn.BatchNorm1d(width)
        self.last = Junction(sources | {"second": width}, nn.Linear(8 + 2 * width, 2))

    def forward(self, x):
        first = self.first(x)
        second = self.norm(self.second([x, first])).relu()
        return self.last([x, first, second])


def tabular_task():
    x = torch.randn(256, 8, generator=torch.Generator().manual_seed(0))
    labels = (x[:, 0] * x[:, 1] + x[:, 2] > 0).long()
    return Task(
        DataLoader(TensorDataset(x[:192], labels[:192]), batch_size=32, shuffle=True),
        DataLoader(TensorDataset(x[192:], labels[192:]), batch_size=32),
        functional.cross_entropy,
        metrics={"accuracy": lambda output, label: (output.argmax(1) == label).float().mean()},
        maximize="accuracy",
    )


class Plain(nn.Module):
    """A junction by the book: scale each source by its gate, concatenate, apply the layer."""

    def __init__(self, junction, cut=()):
        super().__init__()
        self.layer, self.steps, self.alpha = junction.layer, junction.steps, junction.alpha
        self.keep = torch.tensor([source not in cut for source in junction.sources])
        self.widths, self.dim = junction.widths, junction.dim

    def forward(self, sources):
        x = self.steps(torch.cat(sources, self.dim))
        if self.alpha is not None:
            gates = len(sources) * self.alpha.softmax(0) * self.keep
            parts = zip(gates, x.split(self.widths, self.dim), strict=True)
            x = torch.cat([gate * part for gate, part in parts], self.dim)
        return self.layer(x)


def plainly(model, genotype=None):
    """A copy with plain junctions, and the gates that `genotype` cuts at zero."""
    model = copy.deepcopy(model)
    for name, junction in list(model.named_modules()):
        if isinstance(junction, Junction):
            states = genotype.junctions.get(name, {}) if genotype else {}
            cut = [source for source, state in states.items() if state == "cut"]
            model.set_submodule(name, Plain(junction, cut).train(junction.training))
    return model


def assert_same_state(ours, theirs, **tolerance):
    torch.testing.assert_close(ours, theirs, **(tolerance or {"rtol": 0, "atol": 0}))
