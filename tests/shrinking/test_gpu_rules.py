"""The rules of GPUs, imposed on the CPU."""

from types import SimpleNamespace

import onnxruntime
import pytest
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode
from torch.utils.weak import WeakIdKeyDictionary

from densenas import DenseNASError, shrink
from densenas.deploy.runtimes import RUNTIMES
from densenas.deploy.runtimes.base import Probe, Target
from densenas.graph import cost
from densenas.graph.nested import tree_leaves
from densenas.graph.running import RandomStream, _placed, seeded
from densenas.graph.tape import function_name
from densenas.shrinking.calibration.positions import drawn

from blocks import Dense, FusedAttention, Residual, Stack, pictures

CPU = torch.device("cpu")


class Apple(TorchFunctionMode):
    """What descends from a parameter is on the GPU, until `.cpu()`. That lacks some functions."""

    def __init__(self):
        super().__init__()
        self.on_gpu, self.broken = WeakIdKeyDictionary(), []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, result = function_name(func), func(*args, **kwargs or {})
        given = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        if not any(isinstance(x, nn.Parameter) or x in self.on_gpu for x in given):
            return result
        if name in ("is_mps", "is_cpu"):
            return name == "is_mps"
        if name == "cpu" or (name == "to" and "cpu" in args[1:2] and type(args[1]) is str):
            return result.detach().clone()
        for x in (x for x in tree_leaves(result) if isinstance(x, Tensor)):
            self.on_gpu[x] = None
            if x.dtype == torch.float64 or name in ("cholesky_solve", "cholesky_inverse"):
                self.broken.append(name)
        return result


def test_nothing_is_used_that_apples_gpus_lack():
    model = Stack([Residual, Dense, FusedAttention], 32).eval()
    with Apple() as apple:
        found = shrink(model, pictures(), budget="40%")
    assert {"width", "rank"} <= {move for layer in found.layers for move in layer.moves}
    assert apple.broken == []


def test_padding_is_never_drawn_where_float32_sums_wobble(monkeypatch):
    exact = Tensor.cumsum

    def wobbling(x, *args, dtype=None):
        sums = exact(x, *args)
        return sums if x.dtype == torch.float64 else sums + 1e-2 * torch.randn_like(sums)

    monkeypatch.setattr(Tensor, "cumsum", wobbling)
    monkeypatch.setattr(Tensor, "is_cpu", False)
    gradient = torch.randn(4000, 3) * (torch.arange(4000) % 2)[:, None]
    reading = SimpleNamespace(layer=SimpleNamespace(dim=-1), unpooled=None)
    sample = drawn(reading, gradient, 500)
    assert (sample.positions % 2).all() and sample.weights.isfinite().all()


class DeviceSideAsserts(TorchDispatchMode):
    fired = False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.embedding.default and isinstance(args[0], nn.Parameter):
            self.fired |= bool(args[1].max() >= len(args[0]))
        return func(*args, **kwargs or {})


class NeedsItsLength(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(30, 24), nn.Embedding(8, 24)
        self.head = nn.Linear(8 * 24, 16)

    def forward(self, ids):
        places = self.places(torch.arange(ids.shape[1]))
        return self.head((self.words(ids) + places).tanh().flatten(1))


def test_a_trial_at_a_longer_length_never_indexes_past_a_table(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda *_: None)
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda *_: None)
    monkeypatch.setattr(torch.cuda, "default_generators", [torch.Generator()])
    with DeviceSideAsserts() as device:
        shrink(NeedsItsLength(), torch.randint(30, (64, 8)), budget="80%", device="cpu")
    assert not device.fired


def test_an_expanded_tensor_is_pinned_as_a_dense_one(monkeypatch):
    like = torch.empty_like
    monkeypatch.setattr(torch, "empty_like", lambda x, pin_memory: like(x))
    monkeypatch.setattr(
        Tensor, "pin_memory", lambda x: x.new_empty_strided(x.shape, x.stride()).copy_(x)
    )
    monkeypatch.setattr(Tensor, "to", lambda x, *_, **__: x)
    x = torch.arange(3.0).expand(4, 3)
    assert _placed(x, torch.device("cuda"), None).equal(x)


def test_a_stream_resumes_the_gpus_generator_too(monkeypatch):
    gpu, device = torch.Generator(), torch.device("cuda", 0)
    monkeypatch.setattr(torch.cuda, "default_generators", [gpu])
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda _: gpu.get_state())
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda state, _: gpu.set_state(state))

    def draw():
        return torch.rand(()).item(), torch.rand((), generator=gpu).item()

    with seeded(3, device):
        expected = [draw(), draw()]
    stream, found = RandomStream(3, device), []
    for _ in range(2):
        with stream.resumed():
            found.append(draw())
        draw()
    assert found == expected


def test_cudnns_recurrent_layer_counts_as_the_cpus_does():
    lstm, x = nn.LSTM(3, 4, 2, bidirectional=True), torch.zeros(5, 2, 3)
    weights, state = [w.to("meta") for w in lstm.parameters()], torch.zeros(4, 2, 4, device="meta")
    settings = 2, 4, 0, 2, False, 0.0, False, True, [], None
    with FlopCounterMode(display=False, custom_mapping=cost._missing_formulas()) as counter:
        torch._cudnn_rnn(x.to("meta"), weights, 4, None, state, state, *settings)
    assert counter.get_total_flops() == 2 * cost.count(lstm, x).multi_adds == 2 * 10 * 32 * 19


PROBE = Probe(1, (8, 8), 4, 4, 1, (3, 3), (1, 1), False)


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_onnx_runtimes_fall_back_to_the_cpu_is_refused(monkeypatch):
    providers = ["CUDAExecutionProvider", "CPUExecutionProvider"]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: providers)
    with pytest.raises(DenseNASError, match="would time the CPU"):
        RUNTIMES["onnx"].time_layers([PROBE], Target(RUNTIMES["onnx"], torch.device("cuda", 0)))


def test_a_layer_that_is_timed_alone_is_waited_for(monkeypatch):
    waits = []
    monkeypatch.setattr(onnxruntime.IOBinding, "synchronize_outputs", lambda b: waits.append(b))
    RUNTIMES["onnx"].time_alone(PROBE, Target(RUNTIMES["onnx"], CPU))
    assert len(waits) == 6 and waits[0].copy_outputs_to_cpu()[0][0, 0, 4, 4] == 36


@pytest.mark.parametrize("name", ["torch", "onnx"])
def test_a_half_precision_model_is_timed_in_it(name):
    model, runtime = nn.Conv2d(4, 4, 3), RUNTIMES[name]
    target = Target(runtime, CPU, torch.float16)
    (output,) = tree_leaves(runtime.runner(model, torch.ones(1, 4, 8, 8), target)())
    assert torch.as_tensor(output).dtype == torch.float16
    assert len(runtime.time_layers([PROBE, PROBE._replace(sides=(), kernel=())], target)) == 2
