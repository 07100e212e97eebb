"""Refits one layer, from what it reads now to what it wrote before."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from densenas.shrinking.features import MAX_FEATURES, Features
from densenas.space.genotype import State
from densenas.space.junction import PLAIN_LAYERS, Junction

RECTIFIED_ROUNDS = 16

Moments = dict[str, list[Tensor]]
"""For each batch norm, a batch's mean and mean square by channel."""


def refit(
    module: nn.Module,
    states: list[State],
    inputs: Sequence[Any],
    targets: Sequence[Tensor],
    *,
    rectified: bool,
) -> None:
    """Zeroes what `states` cut, and fits the rest. A `rectified` layer feeds only a ReLU."""
    layer: Any = module.layer if isinstance(module, Junction) else module
    if type(layer) not in PLAIN_LAYERS or getattr(layer, "groups", 1) != 1:
        return
    read: Callable[[Any], Tensor] = nn.Identity()
    if isinstance(module, Junction):
        states, read = states or ["full"] * len(module.sources), module.gather
        features = Features(layer, module.gated_weight(), module.widths, states)
        if module.alpha is not None:
            module.alpha.zero_()
    else:
        features = Features(layer, layer.weight, [layer.weight.shape[1]], ["full"])
    layer.weight.copy_(features.as_weight(features.weight))
    if features.size > MAX_FEATURES:
        return
    pairs = zip(inputs, targets, strict=True)
    samples = (features.sample(read(x), y, len(inputs)) for x, y in pairs)
    rows, wanted = (torch.cat(parts) for parts in zip(*samples, strict=True))
    weight, bias = _correction(features, rows, wanted, RECTIFIED_ROUNDS if rectified else 0)
    layer.weight += features.as_weight(weight)
    if layer.bias is not None:
        layer.bias += bias


def _correction(
    features: Features, rows: Tensor, wanted: Tensor, rounds: int
) -> tuple[Tensor, Tensor]:
    """The change of weight and bias: least squares, then `rounds` that allow for a ReLU."""
    present = nn.functional.linear(rows, features.weight, features.layer.bias)
    mean = features.mean(rows)
    rows -= mean
    factor = torch.linalg.cholesky(features.damped(rows.T @ rows / len(rows)))

    def fit(targets: Tensor) -> tuple[Tensor, Tensor]:
        error = targets - present
        cross = (error.T @ rows / len(rows)).cpu().double()
        return torch.cholesky_solve(cross.T, factor).T.to(rows), features.mean(error)

    weight, offset = fit(wanted)
    silent, previous = wanted <= 0, None
    for done in range(rounds):
        # Where the ReLU gave zero, any output below zero is right. Momentum speeds this up.
        output = nn.functional.linear(rows, weight, offset).add_(present)
        ahead = output if previous is None else previous.lerp_(output, 1 + done / (done + 3))
        weight, offset = fit(torch.where(silent, ahead.clamp_max(0), wanted))
        previous = output
    return weight, offset - weight @ mean


@contextmanager
def norm_inputs(layer: nn.Module | None) -> Iterator[Moments]:
    """Notes what the batch norms in `layer` read meanwhile."""
    seen: Moments = {}

    def note(name: str, _: nn.Module, args: tuple[Tensor]) -> None:
        rows = args[0].movedim(1, -1).flatten(0, -2).cpu().double()
        seen.setdefault(name, []).append(torch.stack([rows.mean(0), rows.square().mean(0)]))

    hooks = [
        norm.register_forward_pre_hook(partial(note, name))
        for name, norm in (layer.named_modules() if layer is not None else ())
        if isinstance(norm, _BatchNorm) and norm.track_running_stats
    ]
    try:
        yield seen
    finally:
        for hook in hooks:
            hook.remove()


def renormalise(layer: nn.Module, before: Moments, run: Callable[[], object]) -> None:
    """Moves each batch norm's statistics as its input has moved since `before`.

    Measuring the change, not the statistics, cancels the error of so few batches.
    """
    for name, moments in before.items():
        with norm_inputs(layer) as after:
            run()
        norm: Any = layer.get_submodule(name)
        (old_mean, old_square), (mean, square) = (
            torch.stack(each).mean(0) for each in (moments, after[name])
        )
        ratio = (square - mean**2 + norm.eps) / (old_square - old_mean**2 + norm.eps)
        bias = norm.running_mean.cpu() - old_mean
        norm.running_mean.copy_(mean + bias * ratio.sqrt())
        norm.running_var.mul_(ratio.to(norm.running_var))
