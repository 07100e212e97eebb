import re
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
