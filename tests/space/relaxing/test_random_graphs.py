"""A derived network is the original with weights zeroed, for any graph and any genotype."""

import copy

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from densenas import extract, relax
from densenas.space.wiring import Wiring

STEPS = {
    "norm": nn.BatchNorm2d,
    "instance": lambda width: nn.InstanceNorm2d(width, affine=True),
    "slopes": nn.PReLU,
    "relu": lambda width: nn.ReLU(inplace=True),
    "pool": lambda width: nn.AvgPool2d(3, 1, 1),
}


class Stage(nn.Module):
    """Reads some earlier features, and adds its concatenation and its layers' outputs to them."""

    def __init__(self, draw, parts):
        super().__init__()
        self.picks = draw(st.lists(st.sampled_from(range(len(parts))), min_size=1, max_size=3))
        self.parts = [width for pick in self.picks for width in parts[pick]]
        total = sum(self.parts)
        names = draw(st.lists(st.sampled_from(list(STEPS)), max_size=2))
        self.steps = nn.Sequential(*(STEPS[name](total) for name in names))
        self.keeps_concatenation = "relu" not in names and len(self.parts) < 5
        self.layers = nn.ModuleList(conv(draw, total) for _ in range(draw(st.integers(1, 2))))
        self.splits = draw(st.booleans())
        for layer in self.layers:
            width = layer.out_channels
            parts += [[1], [width - 1]] if self.splits else [[width]]
        parts += [self.parts] if self.keeps_concatenation else []

    def forward(self, features):
        joined = torch.cat([features[pick] for pick in self.picks], 1)
        shared = self.steps(joined)
        for layer in self.layers:
            y = layer(shared).tanh()
            features += y.split([1, y.shape[1] - 1], 1) if self.splits else [y]
        return [*features, joined] if self.keeps_concatenation else features


def conv(draw, channels):
    size, dilation = draw(st.sampled_from([1, 3, 5])), draw(st.integers(1, 2))
    return nn.Conv2d(
        channels,
        draw(st.integers(2, 4)),
        size,
        padding=dilation * (size // 2),
        dilation=dilation,
        bias=draw(st.booleans()),
        padding_mode=draw(st.sampled_from(["zeros", "reflect", "circular"])),
    )


class Graph(nn.Module):
    def __init__(self, draw):
        super().__init__()
        parts = [[3]]
        self.stages = nn.ModuleList(Stage(draw, parts) for _ in range(draw(st.integers(1, 4))))
        self.parts = [width for widths in parts for width in widths]
        stride, padding = draw(st.integers(1, 2)), draw(st.integers(0, 2))
        self.last = nn.Conv2d(sum(self.parts), 2, 3, stride, padding)

    def forward(self, x):
        features = [x]
        for stage in self.stages:
            features = stage(features)
        return self.last(torch.cat(features, -3))


def mask(layer, widths, alpha, states):
    gates = len(widths) * alpha.softmax(0)
    for weight, gate, state in zip(layer.weight.split(widths, 1), gates, states, strict=True):
        kept = torch.full_like(weight, state == "full")
        middle = weight.shape[-1] // 2
        kept[:, :, middle, middle] = state != "cut"
        weight *= gate * kept


@settings(max_examples=60)
@given(st.data())
@torch.no_grad()
def test_derived_equals_masked_and_is_counted_right(data):
    model = Graph(data.draw).double().train(data.draw(st.booleans()))
    for vector in model.state_dict().values():
        if vector.ndim == 1:
            vector.uniform_(0.5, 1.5)
    supernet, masked = relax(model, torch.randn(1, 3, 6, 6).double()), copy.deepcopy(model)
    wiring = Wiring(supernet)
    assert len(wiring.junctions) == sum(isinstance(m, nn.Conv2d) for m in model.modules())

    chosen = {}
    for name, junction in wiring.junctions.items():
        kept = ["full", "pointwise"] if junction.has_pointwise else ["full"]
        states = [data.draw(st.sampled_from(["cut", *kept])) for _ in junction.sources]
        states[data.draw(st.integers(0, len(states) - 1))] = data.draw(st.sampled_from(kept))
        chosen[name] = dict(zip(junction.sources, states, strict=True))
        owner = model.get_submodule(name.partition(".layers")[0]) if name != "last" else model
        mask(masked.get_submodule(name), owner.parts, junction.alpha.normal_(), states)
    genotype = wiring.genotype(chosen)
    derived = extract(supernet, genotype)

    x = torch.randn(2, 3, 7, 9).double()
    torch.testing.assert_close(derived(x), masked(x))
