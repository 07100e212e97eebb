import copy

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_structure

from densenas import relax


@pytest.fixture
def net():
    """Makes a module from a forward function, with `a` and `b` from 3 channels to 4 and 2."""

    def make(forward, **parts):
        model = type("Net", (nn.Module,), {"forward": forward})()
        defaults = {"a": nn.Conv2d(3, 4, 3, padding=1), "b": nn.Conv2d(3, 2, 1)}
        for name, part in (defaults | {"out": nn.Conv2d(6, 5, 3, padding=1)} | parts).items():
            setattr(model, name, part)
        return model

    return make


@pytest.fixture
def assert_same():
    def check(relaxed, model, *args, **kwargs):
        for training in (False, True):
            outputs = []
            for module in (relaxed, model):
                module = copy.deepcopy(module).train(training)
                torch.manual_seed(1)
                outputs.append(module(*copy.deepcopy(args), **copy.deepcopy(kwargs)))
            assert tree_structure(outputs[0]) == tree_structure(outputs[1])
            torch.testing.assert_close(*outputs, rtol=1e-5, atol=1e-5)

    return check


@pytest.fixture
def count():
    return lambda model: sum(p.numel() for n, p in model.named_parameters() if "alpha" not in n)


@pytest.fixture
def exactly(assert_same, count):
    """Relaxes an image model, and holds the result to its parameters and its outputs."""

    def check(model, sizes=((8, 8), (11, 13)), **options):
        relaxed = relax(model, torch.randn(1, 3, *sizes[0]), **options)
        for size in sizes:
            assert_same(relaxed, model, torch.randn(3, 3, *size))
        assert count(relaxed) == count(model)
        return relaxed

    return check
