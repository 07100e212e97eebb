import io

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from densenas.deploy.rewrites.channel_groups import PINNED, ChannelGroups
from densenas.deploy.rewrites.editing import graph_bytes, note_shapes, tidy
from densenas.deploy.rewrites.rescaling import fold, rescale
from densenas.deploy.rewrites.structure import FOR_INTEGERS, LESS_WORK, prepared

STEPS = ["conv", "point", "depthwise", "grouped", "norm", "relu", "leaky", "silu", "concatenate"]
STEPS += ["dense", "sum", "difference", "split", "slice", "gate", "offset", "average", "maximum"]


def norm(width):
    layer = nn.BatchNorm2d(width)
    for tensor in (layer.weight, layer.bias, layer.running_mean):
        tensor.data.normal_()
    layer.running_var.uniform_(0.2, 3)
    return layer


class RandomNetwork(nn.Module):
    """Each step reads the latest tensor, and some also an earlier one."""

    def __init__(self, steps):
        super().__init__()
        self.steps, self.layers = steps, nn.ModuleDict()
        self(torch.randn(1, 3, 6, 6))
        self.eval()

    def layer(self, name, make):
        if name not in self.layers:
            self.layers[name] = make().eval()
        return self.layers[name]

    def conv(self, name, x, outputs, kernel, groups=1):
        def make():
            return nn.Conv2d(x.shape[1], outputs, kernel, padding=kernel // 2, groups=groups)

        return self.layer(name, make)(x)

    def step(self, name, kind, x, other):
        width = int(x.shape[1])
        match kind:
            case "conv" | "point":
                return self.conv(name, x, 6, 3 if kind == "conv" else 1)
            case "depthwise" | "grouped":
                return self.conv(name, x, width, 3, width if kind == "depthwise" else 2 - width % 2)
            case "norm":
                return self.layer(name, lambda: norm(width))(x)
            case "relu" | "silu":
                return getattr(functional, kind)(x)
            case "leaky":
                return functional.leaky_relu(x, 0.1)
            case "concatenate":
                return torch.cat([other, x], 1)
            case "dense":
                first = self.conv(name, x, 2, 3)
                second = self.conv(f"{name}b", torch.cat([x, first], 1), 2, 1)
                return torch.cat([x, first, second], 1)
            case "sum" | "difference":
                other = other if other.shape[1] == width else self.conv(name, other, width, 1)
                return x + other if kind == "sum" else x - other
            case "split" if width > 2:
                kept, rest = x.split((2, width - 2), 1)
                return torch.cat([self.conv(name, rest, 4, 1), kept], 1)
            case "slice" if width > 2:
                return x[:, 1::2]
            case "gate":
                return x * self.conv(name, other.mean((2, 3), keepdim=True), width, 1).sigmoid()
            case "offset":
                return 0.5 * x + torch.arange(width).view(-1, 1, 1).float()
            case "average" | "maximum":
                return (functional.avg_pool2d if kind == "average" else functional.max_pool2d)(
                    x, 3, 1, 1
                )
        return x

    def forward(self, x):
        made = [self.conv("first", x, 6, 3)]
        for number, (kind, source) in enumerate(self.steps):
            made.append(self.step(f"s{number}", kind, made[-1], made[source % len(made)]))
        pooled = functional.avg_pool2d(self.conv("transition", made[-1], 5, 1), 2)
        return self.layer("head", lambda: nn.Linear(5, 4))(pooled.relu().mean((2, 3)))


def graph_of(model, x, free):
    options = {"input_names": ["input"], "dynamic_axes": {"input": free}, "opset_version": 20}
    torch.onnx.export(model, (x,), file := io.BytesIO(), dynamo=False, **options)
    return prepared(file.getvalue(), {"input": x.numpy()})


def apply(model, rewrites):
    """With no check of its own, so that a wrong one shows."""
    for rewrite in rewrites:
        for node in list(model.graph):
            rewrite(node)
        tidy(model)


def assert_computes(graph, model, x):
    onnx.checker.check_model(graph_bytes(graph), full_check=True)
    (made,) = onnxruntime.InferenceSession(graph_bytes(graph)).run(None, {"input": x.numpy()})
    expected = model(x).detach().numpy()
    np.testing.assert_allclose(made, expected, rtol=0, atol=2e-4 * max(1, np.abs(expected).max()))


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=20)
@given(st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 9)), min_size=3, max_size=12))
def test_rewrites_and_any_scales_leave_a_random_network_as_it_was(steps):
    torch.manual_seed(0)
    model, x = RandomNetwork(steps), torch.randn(2, 3, 6, 6)
    graph = graph_of(model, x, [0, 2, 3])
    apply(graph, LESS_WORK + FOR_INTEGERS)
    assert not {"BatchNormalization", "AveragePool"} & {node.op_type for node in graph.graph}

    groups, random = ChannelGroups(graph.graph), np.random.default_rng(0)
    scale, offset = random.uniform(0.2, 5, groups.count), random.normal(size=groups.count)
    scale[PINNED] = 1
    assert groups.read_by(groups.layers[-1]).all(), "what the head reads can always be rescaled"
    fold(groups, scale, offset * groups.shiftable)
    assert_computes(graph, model, torch.randn(3, 3, 9, 8))

    rescale(graph, [{"input": x.numpy()}], 64)
    assert_computes(graph, model, torch.randn(3, 3, 9, 8))


class PooledStem(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.layer, self.head = (
            nn.Conv2d(3, 4, 3),
            nn.Conv2d(4, 2, 1),
            nn.Conv2d(6, 2, 1),
        )

    def forward(self, x):
        x = functional.max_pool2d(self.stem(x).relu(), 2)
        return self.head(torch.cat([x, self.layer(x)], 1))


@pytest.mark.filterwarnings("ignore")
def test_a_rectified_source_can_be_centred_like_the_others():
    model, x = PooledStem().eval(), torch.randn(2, 3, 8, 8)
    apply(graph := graph_of(model, x, [0]), FOR_INTEGERS)
    groups = ChannelGroups(graph.graph)
    assert groups.shiftable[groups.read_by(groups.layers[-1])].all()
    rescale(graph, [{"input": x.numpy()}], 64)
    assert_computes(graph, model, torch.randn(3, 3, 8, 8))


class ClassToken(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.attend, self.norm, self.read = nn.Linear(8, 8), nn.LayerNorm(8), read
        self.mlp = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 8))

    def forward(self, x):
        x = x + (x @ x.transpose(1, 2)).softmax(-1) @ self.attend(x)
        return self.read(x + self.mlp(self.norm(x)))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("read", "tokens"),
    [(lambda x: x[:, 0], 1), (lambda x: x[:, -1], 1), (lambda x: x[:, 0] + x.mean(1), 5)],
)
def test_the_last_layers_compute_only_the_token_that_is_read(read, tokens):
    model, x = ClassToken(read).eval(), torch.randn(2, 5, 8)
    graph = graph_of(model, x, [0, 1])
    apply(graph, LESS_WORK)
    note_shapes(graph, {"input": x.numpy()})
    (gelu,) = (node for node in graph.graph if node.op_type == "Gelu")
    assert gelu.outputs[0].meta["shape"] == (2, tokens, 32)
    rescale(graph, [{"input": x.numpy()}], 64)
    assert_computes(graph, model, torch.randn(3, 7, 8))
