"""Checks that a relaxed model computes what the original does."""

import random
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from densenas.errors import DenseNASError
from densenas.graph.nested import leaves
from densenas.space.relaxing.example import Example
from densenas.space.relaxing.working_copy import describe, rehearsal


def run(model: nn.Module, example: Example, *, training: bool) -> Any:
    """The output, and the next random numbers outside PyTorch: a graph never draws those."""
    example = example.map(lambda tensor: tensor.detach().clone())
    with rehearsal(model, training), torch.no_grad():
        output = model(*example.args, **example.kwargs)
        return output, random.random(), np.random.random()


def check_elsewhere(relaxed: nn.Module, model: nn.Module, example: Example) -> None:
    """Compares them in both modes, at the first other size, and length, that both accept."""
    for training, others in product((False, True), (example.others, example.lengths)):
        for other in others():
            try:
                expected = run(model, other, training=training)
            except Exception:  # Many models take some sizes only.
                continue
            if check(relaxed, other, expected, training=training):
                break


def check(relaxed: nn.Module, example: Example, expected: Any, *, training: bool) -> bool:
    """Raises if the outputs differ. False if the relaxed model declines the input."""
    try:
        if _same(run(relaxed, example, training=training), expected):
            return True
        fault = "computes something else"
    except DenseNASError:
        return False
    except Exception as error:
        fault = f"raises {describe(error)}"
    shape = "×".join(map(str, example.tensors[0].shape))
    raise DenseNASError(
        f"Once traced, the model {fault} in {'train' if training else 'eval'} mode at {shape}. "
        "Code around a concatenation may keep state, or use NumPy, TorchScript or Python's random: "
        "move it into a module of its own, or exclude the block."
    )


def _same(actual: Any, expected: Any) -> bool:
    ours, theirs = leaves(actual), leaves(expected)
    return ours.keys() == theirs.keys() and all(_close(ours[at], theirs[at]) for at in ours)


def _close(actual: Any, expected: Any) -> bool:
    if not isinstance(actual, Tensor) or not isinstance(expected, Tensor):
        return type(actual) is type(expected) and actual == expected
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    if not expected.is_floating_point() or not expected.numel():
        return torch.equal(actual, expected)
    share = max(1e-4, 8 * torch.finfo(expected.dtype).eps)
    scale = expected.nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(actual, expected, rtol=0, atol=share * scale, equal_nan=True)
