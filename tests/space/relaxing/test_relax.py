import copy
import re
from pathlib import Path

import pytest
import torch
from torch import nn

from densenas import DenseNASError, relax
from densenas.space.junction import searched_junctions
from densenas.space.relaxing.relax import skipped

X = torch.linspace(-1, 1, 48).view(1, 3, 4, 4)


@pytest.fixture
def blocks(net):
    def forward(self, x):
        return self.out(self.steps(torch.cat([self.a(x), self.b(x)], 1)))

    def block():
        steps = nn.Sequential(nn.BatchNorm2d(6), nn.Dropout())
        return net(forward, steps=steps, out=nn.Conv2d(6, 3, 1))

    return nn.Sequential(block(), block(), block())


def test_the_original_and_the_random_state_are_untouched(blocks):
    before, state = copy.deepcopy(blocks.state_dict()), torch.get_rng_state()
    relaxed = relax(blocks, X)
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(relaxed.get_submodule("0.out").steps[0].running_mean, torch.zeros(6))
    assert all(parameter.requires_grad for parameter in relaxed.parameters())
    with torch.no_grad():
        for tensor in relaxed.state_dict().values():
            tensor.add_(1)
    torch.testing.assert_close(blocks.state_dict(), before)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_the_mode_is_kept_and_the_result_trains(blocks, training, context):
    with context():
        relaxed = relax(blocks.train(training), X.clone())
    assert {module.training for module in relaxed.modules()} == {training}
    relaxed(X).square().sum().backward()
    assert all(parameter.grad is not None for parameter in relaxed.parameters())


def test_layers_that_the_model_holds_in_eval_mode_stay_there(blocks, exactly):
    class Frozen(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            self[0].eval()
            return self

    relaxed = exactly(Frozen(*blocks)).train()
    assert [j.steps[0].training for j in searched_junctions(relaxed).values()] == [0, 1, 1]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"include": ["1"]}, ["1.out"]),
        ({"include": "[02].out"}, ["0.out", "2.out"]),
        ({"exclude": ["0", "2.out"]}, ["1.out"]),
        ({"include": ["*.out"], "exclude": ["1"]}, ["0.out", "2.out"]),
    ],
)
def test_include_and_exclude(blocks, exactly, options, expected):
    relaxed = exactly(blocks, **options)
    assert list(searched_junctions(relaxed)) == expected
    assert len(skipped(relaxed)) == 3 - len(expected)


def test_nested_arguments_keywords_and_defaults(net, assert_same):
    def forward(self, images, extra, *, mask=None, gain=2.0):
        y = self.out(torch.cat([self.a(images[0]), self.b(images[1]), extra["depth"]], 1))
        return gain * y if mask is None else y * mask

    model = net(forward, out=nn.Conv2d(9, 1, 1))
    relaxed = relax(model, {"images": [X, X], "extra": {"depth": X}})
    assert list(relaxed.out.sources) == ["a", "b", "extra[depth]"]
    assert_same(relaxed, model, [X, -X], extra={"depth": X + 1})
    assert_same(relaxed, model, [X, -X], {"depth": X}, gain=3.0)
    with pytest.raises(DenseNASError, match="'mask'"):
        relaxed([X, X], {"depth": X}, mask=X)


@pytest.mark.parametrize(
    ("example", "options", "message"),
    [
        ((1, 3, 4, 4), {}, "holds no tensor"),
        ((X, X), {}, "does not fit forward"),
        (X[:, :2], {}, r"does not run on the example input: RuntimeError.*test_relax.py:\d+"),
        (X, {"exclude": ["0.ot"]}, "Did you mean '0.out'"),
        (X, {"include": ["0.a"]}, "nothing to search"),
    ],
)
def test_mistakes_are_explained(blocks, example, options, message):
    with pytest.raises(DenseNASError, match=message):
        relax(blocks, example, **options)


def test_a_model_without_concatenations():
    with pytest.raises(DenseNASError, match=r"no convolution or linear layer reads a concat"):
        relax(nn.Sequential(nn.Conv2d(3, 3, 1)), X)


def test_a_model_whose_copy_would_call_the_original(blocks):
    blocks.shortcut = lambda x: blocks[0](x)
    with pytest.raises(DenseNASError, match="would still use the original"):
        relax(blocks, X)


def test_the_guide_runs_as_printed():
    page = (Path(__file__).parents[3] / "docs" / "relax.md").read_text()
    namespace = {"__name__": "guide"}
    for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(code, namespace)
    assert searched_junctions(namespace["supernet"])
