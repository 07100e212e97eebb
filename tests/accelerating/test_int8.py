import re
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from onnx import numpy_helper
from torch import nn
from torch.nn import functional

import densenas
from densenas.accelerating.bench import Bench
from densenas.deploy.onnx_graph import traced_graph
from densenas.deploy.quantising.quantiser import SAFE_LEVELS, Quantiser, Recipe
from densenas.deploy.rewrites.structure import simplified
from densenas.shrinking.search.floor import QualityFloor

pytestmark = pytest.mark.usefixtures("fewer_bytes_are_faster")


def run(file, x):
    session = onnxruntime.InferenceSession(file)
    return torch.from_numpy(session.run(None, {session.get_inputs()[0].name: x.numpy()})[0])


def error(file, model, x):
    expected = model(x).detach()
    return float((run(file, x) - expected).std() / expected.std())


def operators(file):
    return [node.op_type for node in onnx.load(file).graph.node]


def quantiser(model, x, **options):
    feeds = [{"input": part.numpy()} for part in x.split(max(1, len(x) // 4))]
    graph = traced_graph(model.eval(), [x[:1]], {"input": list(range(x.ndim))[::2]}, ["output"])
    return Quantiser(simplified(graph, feeds[0]), feeds, SAFE_LEVELS, **options)


class Dense(nn.Module):
    """Its sources differ a thousandfold in size, and norms even them out, as in DenseNet-121."""

    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Conv2d(3, 16, 3, padding=1), nn.Conv2d(64, 8, 1)
        self.norms = nn.ModuleList(nn.BatchNorm2d(16 * n, 1e-12, None) for n in range(1, 5))
        self.layers = nn.ModuleList(nn.Conv2d(16 * n, 16, 3, padding=1) for n in range(1, 4))
        for layer, size in zip(self.layers, (30, 0.03, 1), strict=True):
            layer.weight.data *= size
            layer.bias.data *= size
        self(torch.randn(64, 3, 8, 8))
        self.eval()

    def forward(self, x):
        sources = [self.stem(x)]
        for norm, layer in zip(self.norms, self.layers, strict=False):
            sources.append(layer(norm(torch.cat(sources, 1)).relu()))
        return self.head(self.norms[-1](torch.cat(sources, 1)).relu())


def test_the_faint_sources_of_a_concatenation_survive_at_any_size(tmp_path):
    model, x, file = Dense(), torch.randn(128, 3, 8, 8), tmp_path / "a.onnx"
    found = densenas.export(model, x[:1], file, int8=list(x.split(16)), max_drop=0.1)
    assert (found.precision, found.best.float_layers) == ("int8", ())
    assert error(file, model, torch.randn(3, 3, 11, 14)) < 0.04
    assert found.bytes == file.stat().st_size < found.float_bytes / 2
    assert "BatchNormalization" not in operators(file)
    onnx.checker.check_model(file, full_check=True)
    assert {node.domain for node in onnx.load(file).graph.node} == {""}
    assert not re.search(rb"/tmp|\.py", file.read_bytes())


class Fragile(nn.Module):
    """The answer is the small difference of two large outputs of one layer."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Conv2d(32, 32, 3, padding=1) for _ in range(3))
        self.fragile = nn.Conv2d(32, 8, 1)
        self.fragile.bias.data += 300

    def forward(self, x):
        return (self.fragile(self.c(self.b(self.a(x).relu()).relu()).relu()) - 300).tanh()


def test_only_the_layer_that_cannot_be_rounded_stays_in_float(tmp_path):
    model, x, file = Fragile().eval(), torch.randn(96, 32, 6, 6), tmp_path / "a.onnx"
    found = densenas.export(model, x[:1], file, int8=x, max_drop=0.1)
    assert [name.split("/")[-2] for name in found.best.float_layers] == ["fragile"]
    assert error(file, model, torch.randn(16, 32, 6, 6)) < 0.1


def test_a_failed_confirmation_leads_to_a_safer_int8_and_not_to_float(tmp_path, monkeypatch):
    confirm, bounds = QualityFloor.confirm, [0.11]

    def unlucky_once(floor, network):
        found = confirm(floor, network)
        return replace(found, bound=bounds.pop()) if bounds else found

    monkeypatch.setattr(QualityFloor, "confirm", unlucky_once)
    x = torch.randn(64, 3, 8, 8)
    found = densenas.export(Dense(), x[:1], tmp_path / "a.onnx", int8=x, max_drop=0.1)
    rejected = found.candidates[1]
    assert (rejected.loss.bound, found.precision) == (0.11, "int8")
    assert found.fidelity.loss < rejected.loss.fidelity.loss
    assert len(rejected.float_layers) < len(found.best.float_layers) < 5


def test_what_would_be_ruined_is_written_in_float(tmp_path):
    model, x, file = Dense(), torch.randn(32, 3, 8, 8), tmp_path / "a.onnx"
    with pytest.warns(UserWarning, match="It stays in float: int8 loses up to"):
        found = densenas.export(model, x[:1], file, int8=x, max_drop=1e-5)
    assert (found.precision, found.drop) == ("float32", 0)
    assert error(file, model, x) < 1e-4


def test_what_would_be_slower_is_written_in_float(tmp_path, monkeypatch):
    monkeypatch.setattr(Bench, "speed_up", lambda *_, **__: 0.9)
    model, x, file = Dense(), torch.randn(32, 3, 8, 8), tmp_path / "a.onnx"
    with pytest.warns(UserWarning, match=r"int8 is 0\.90 times as fast"):
        assert densenas.export(model, x[:1], file, int8=x, max_drop=0.5).speed_up == 1
    assert "QuantizeLinear" not in operators(file)


def test_a_tasks_metrics_are_those_of_the_file(tmp_path):
    model, x, file = Dense(), torch.randn(96, 3, 8, 8), tmp_path / "a.onnx"
    data = [(part, model(part).detach()) for part in x.split(16)]
    task = densenas.Task(data[:4], data[4:], functional.l1_loss)
    found = densenas.export(model, x[:1], file, int8=task, max_drop=0.05)
    true = float(functional.l1_loss(run(file, x[64:]), model(x[64:]).detach()))
    assert (found.precision, found.measure) == ("int8", "loss")
    assert found.float_metrics["loss"] < 1e-5 < true == pytest.approx(found.metrics["loss"], 1e-3)


def largest_weight(file):
    weights = map(numpy_helper.to_array, onnx.load(file).graph.initializer)
    return max(np.abs(w).max() for w in weights if w.dtype == np.int8 and w.shape[1:2] > (1,))


@pytest.mark.parametrize(("cpu", "largest"), [(None, 64), ("vnni", 127)])
def test_weights_have_their_eighth_bit_only_for_a_named_cpu(tmp_path, cpu, largest):
    x, file = torch.randn(32, 3, 8, 8), tmp_path / "a.onnx"
    densenas.export(Dense(), x[:1], file, int8=x, max_drop=0.2, cpu=cpu)
    assert largest_weight(file) == largest


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.norm = nn.Embedding(2000, 32), nn.LayerNorm(32)
        self.norm.weight.data[0] = 60  # as trained transformers have a few huge channels
        self.mlp = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))
        self.mlp[0].weight.data[:, 0] /= 60

    def forward(self, tokens):
        return self.mlp(self.norm(self.words(tokens)))


@pytest.mark.parametrize("dynamic", [False, True])
def test_embeddings_are_rounded_and_a_huge_channel_does_no_harm(dynamic):
    model, tokens = Text().eval(), torch.randint(2000, (64, 12))
    graph = quantiser(model, tokens).written(Recipe(dynamic=dynamic))
    assert error(graph, model, torch.randint(2000, (8, 12))) < 0.03
    assert len(graph) < 1.3 * sum(weight.numel() for weight in model.parameters())
    assert (b"DynamicQuantizeLinear" in graph) == dynamic


def test_errors_that_make_up_for_each_other_beat_rounding_to_the_nearest():
    model, x = nn.Sequential(nn.Linear(64, 16)), torch.randn(2048, 4) @ torch.randn(4, 64)

    def weight_error(**options):
        proto = onnx.load_from_string(quantiser(model, x, **options).written(Recipe()))
        held = {each.name: numpy_helper.to_array(each) for each in proto.graph.initializer}
        levels, steps, _ = next(n.input for n in proto.graph.node if n.input[0] in held)
        weight = torch.tensor(held[levels] * held[steps][:, None])
        return float((x @ (weight - model[0].weight.detach()).T).std())

    assert weight_error() < 0.5 * weight_error(time_only=True)


@given(st.integers(2, 7), st.integers(0, 3), st.integers(8, 13), st.integers(8, 13))
def test_a_stem_over_cells_gives_the_same_integers(kernel, padding, height, width):
    model, x = nn.Sequential(nn.Conv2d(3, 8, kernel, 2, padding)), torch.randn(4, 3, height, width)
    calibrated = quantiser(model, x, time_only=True)
    plain, cells = (calibrated.written(Recipe(space_to_depth=on)) for on in (False, True))
    assert b"SpaceToDepth" in cells
    assert run(cells, x).equal(run(plain, x))


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"int8": True}, "int8=task"),
        ({"max_drop": 0.01}, "goes with int8"),
        ({"int8": [torch.rand(4, 2)], "max_drop": -1}, "max_drop"),
        ({"int8": [torch.rand(4, 2)], "cpu": "pentium"}, "vnni"),
        ({"int8": [torch.rand(4, 2)], "half": True}, "half or int8"),
        ({"int8": [torch.rand(4, 3)]}, "does not run"),
    ],
)
def test_mistakes_are_refused_and_write_nothing(tmp_path, options, problem):
    with pytest.raises(densenas.DenseNASError, match=problem):
        densenas.export(nn.Linear(2, 2), torch.rand(1, 2), tmp_path / "a.onnx", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: "model.pt", "Give an nn.Module"),
        (lambda: nn.LazyLinear(2), "lazy module"),
        (lambda: torch.jit.script(nn.Linear(2, 2)), "TorchScript"),
    ],
)
def test_a_model_that_cannot_be_copied_and_followed_is_refused(tmp_path, make, problem):
    with pytest.raises(densenas.DenseNASError, match=problem):
        densenas.export(make(), torch.rand(1, 2), tmp_path / "a.onnx", int8=torch.rand(8, 2))


class OneAtATime(nn.Linear):
    def forward(self, x):
        return super().forward(x) if len(x) < 40 else -super().forward(x)


@pytest.mark.filterwarnings("ignore:This model runs other code")
def test_samples_of_a_size_that_the_file_does_not_take_are_left_out(tmp_path):
    model, file = OneAtATime(64, 64), tmp_path / "a.onnx"
    fits, longer = torch.randn(32, 5, 64), torch.randn(32, 7, 64)
    found = densenas.export(model, fits[:1], file, int8=[fits, longer], max_drop=0.5)
    assert onnxruntime.InferenceSession(file).get_inputs()[0].shape == [1, 5, 64]
    assert found.precision == "int8"
    with pytest.raises(densenas.DenseNASError, match="which the data does not fit"):
        densenas.export(model, fits[:1], file, int8=longer)


class TwoSizes(nn.Module):
    def __init__(self):
        super().__init__()
        self.fine, self.coarse = nn.Conv2d(32, 32, 3, padding=1), nn.Conv2d(32, 32, 3, 2, 1)

    def forward(self, c5):
        return (fine := self.fine(c5).relu()), self.coarse(fine).relu()


class Twice(nn.Linear):
    def forward(self, x):
        return super().forward(super().forward(x))


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (TwoSizes, (32, 6, 6)),
        (lambda: Twice(64, 64, bias=False), (5, 64)),
        (lambda: nn.Sequential(nn.Linear(1, 64), nn.Tanh(), nn.Linear(64, 64)), (1,)),
    ],
)
def test_odd_networks_are_quantised(tmp_path, make, shape):
    model, x, file = make().eval(), torch.randn(64, *shape), tmp_path / "a.onnx"
    assert densenas.export(model, x[:1], file, int8=x, max_drop=0.5).precision == "int8"
    expected = model(x)[0].detach() if make is TwoSizes else model(x).detach()
    assert (run(file, x) - expected).std() < 0.05 * expected.std()
