import re
import time
import warnings
from dataclasses import dataclass

import onnxruntime
import pytest
import torch
from torch import nn

import densenas


def outputs(path, **inputs):
    session = onnxruntime.InferenceSession(path)
    made = session.run(None, {name: x.numpy() for name, x in inputs.items()})
    return {o.name: torch.from_numpy(x) for o, x in zip(session.get_outputs(), made, strict=True)}


@dataclass
class Answer:
    logits: torch.Tensor
    loss: None
    states: tuple


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(9, 4), nn.Linear(4, 2)

    def forward(self, ids, skipped=None, *, mask, source="", **_):
        states = self.embedding(ids) * mask[..., None]
        return Answer(self.head(states.mean(1)), None, (states,))


def test_keywords_and_dataclasses_at_any_length_and_with_no_leak(tmp_path):
    model, path, ones = Reader(), tmp_path / "a.onnx", torch.ones(1, 1, dtype=torch.long)
    densenas.export(model, {"ids": ones, "mask": ones, "source": "/scans/patient-7.png"}, path)
    ids, mask = torch.randint(9, (1, 11)), torch.randint(2, (1, 11))
    expected = model(ids, mask=mask)
    torch.testing.assert_close(
        outputs(path, ids=ids, mask=mask),
        {"logits": expected.logits, "states_0": expected.states[0]},
    )
    assert not re.search(rb"patient|\.py|pkg\.torch", path.read_bytes())


class Recurrent(nn.GRU):
    def forward(self, x):
        return super().forward(x)[0]


def test_a_recurrent_layer_keeps_its_length_free_even_before_the_batch(tmp_path):
    model, x = Recurrent(3, 4), torch.rand(9, 1, 3)
    densenas.export(model, x[:4], tmp_path / "a.onnx")
    torch.testing.assert_close(outputs(tmp_path / "a.onnx", input=x), {"output": model(x)})


class DownAndUp(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Conv2d(3, 4, 3, 2, 1), nn.ConvTranspose2d(4, 3, 3, 2, 1)

    def forward(self, x):
        return self.up(self.down(x), output_size=x.size())


def test_a_transposed_convolution_may_be_given_its_output_size(tmp_path):
    model, path = DownAndUp(), tmp_path / "a.onnx"
    densenas.export(model, torch.rand(1, 3, 8, 8), path)
    for x in (torch.rand(1, 3, 8, 8), torch.rand(1, 3, 7, 12), torch.rand(1, 3, 10, 5)):
        torch.testing.assert_close(outputs(path, input=x), {"output": model(x)})


class Looping(nn.Linear):
    def forward(self, x):
        return sum(nn.Linear.forward(self, step) for step in x.unbind(1)) / int(x.shape[1])


def test_a_length_that_cannot_be_free_is_said_and_declared(tmp_path):
    model, path, x = Looping(3, 2), tmp_path / "a.onnx", torch.rand(1, 4, 3)
    with pytest.warns(UserWarning, match=r"takes only input \(1, 4, 3\)"):
        densenas.export(model, x, path)
    assert onnxruntime.InferenceSession(path).get_inputs()[0].shape == [1, 4, 3]
    torch.testing.assert_close(outputs(path, input=x), {"output": model(x)})


@pytest.fixture
def clock_of_bytes(monkeypatch):
    """A run in ONNX Runtime takes a microsecond for each byte of its file, and all else no time."""
    now, run = [0.0], onnxruntime.InferenceSession.run

    def timed(session, *args):
        now[0] += 1e-6 * len(session._model_bytes or b"")
        return run(session, *args)

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", timed)
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])


def test_int8_is_calibrated_on_the_task_and_measured(tmp_path, clock_of_bytes):
    model = nn.Sequential(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3)).eval()
    data = [100 * torch.randn(4, 3, 8, 8) for _ in range(3)]
    task, path = densenas.Distillation(model, data, data[:1]), tmp_path / "a.onnx"
    with warnings.catch_warnings(action="error", category=UserWarning):
        measured = densenas.export(model, torch.rand(1, 3, 8, 8), path, int8=task)
    made, expected = outputs(path, input=data[0])["output"], model(data[0]).detach()
    error = float((made - expected).norm() / expected.norm())
    assert measured.metrics["error"] == pytest.approx(error, rel=1e-3)
    assert measured.float_metrics["error"] < 1e-5 < error < 0.2
    assert measured.bytes == path.stat().st_size < measured.float_bytes / 2
    assert measured.seconds == pytest.approx(1e-6 * path.stat().st_size)
    assert measured.speed_up == pytest.approx(measured.float_bytes / path.stat().st_size)
    assert not re.search(rb"/tmp|\.py", path.read_bytes())


def test_int8_says_what_it_needs(tmp_path):
    with pytest.raises(densenas.DenseNASError, match="int8=task"):
        densenas.export(nn.Linear(2, 2), torch.rand(1, 2), tmp_path / "a.onnx", int8=True)


class Joining(nn.Module):
    def __init__(self, branches):
        super().__init__()
        self.first, self.second, self.branches = nn.Conv2d(3, 2, 1), nn.Conv2d(5, 3, 1), branches

    def forward(self, x):
        y = self.second(torch.cat([x, self.first(x)], 1))
        return -y if self.branches and x.shape[-1] > 4 else y


@pytest.mark.parametrize("branches", [False, True])
def test_for_inference_takes_any_class_and_freezes_no_branch(branches):
    model, x = Joining(branches), torch.rand(1, 3, 6, 6)
    fast = densenas.for_inference(model, {"x": x[..., :3]})
    torch.testing.assert_close(fast(x), model(x))
    assert sum(isinstance(m, nn.Conv2d) for m in fast.modules()) == (2 if branches else 3)
