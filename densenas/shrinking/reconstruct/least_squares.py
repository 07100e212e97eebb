"""Fits one layer, from what it reads now to what the original wrote."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from densenas.graph.layer import Layer
from densenas.shrinking.apply.masks import Fit, kept_matrix
from densenas.shrinking.calibration.moments import Moments, cholesky, rough
from densenas.shrinking.calibration.positions import inverse_slope
from densenas.shrinking.calibration.statistics import Statistics
from densenas.shrinking.importance.spectra import by_side, directions, split_whitened
from densenas.shrinking.search.plan import Bottleneck, Plan

ROUNDS, QUICK_ROUNDS = 4, 2
"""Each fits what the last one left. That undoes some of the damping, and lets the blocks of a
layer that is too wide for one covariance allow for each other."""

LONGEST_STEP, LEAST_GAIN = 2.0, 0.01
"""Rounds end once one takes less than this share off the error of the rows that are held back."""


class Rows(NamedTuple):
    features: Tensor
    """(groups, rows, features)."""
    weights: Tensor
    targets: Tensor
    """(rows, outputs), with the original's shortcut."""
    wanted: Tensor
    """The same, less the shortcut that this network has."""
    held_back: Tensor
    """These rows, of samples of their own, only tell how far to follow the others."""


def refit(
    plan: Plan,
    layer: Layer,
    rows: Rows,
    blocks: list[Tensor],
    statistics: Statistics,
    *,
    quick: bool,
) -> Fit:
    """Least squares, damped towards the original weights. Takes `rows.features` for its own use."""
    matrix = kept_matrix(plan, layer).float()
    weights = checks = rows.weights
    if rows.held_back.any() and not rows.held_back.all():
        weights, checks = weights * ~rows.held_back, weights * rows.held_back
    weights = weights / weights.sum()
    kept = torch.from_numpy(plan.keep[layer.outputs]).to(matrix.device)
    centred, bottleneck = layer.offset is not None, plan.ranks.get(layer.name)

    def grouped(values: Tensor) -> Tensor:
        return values.view(len(values), layer.groups, -1).transpose(0, 1)

    parts = []
    for indices in blocks:
        whole = len(indices) == matrix.shape[2]
        features = rows.features if whole else rows.features.index_select(2, indices)
        parts.append(_Block.of(features, matrix[..., indices], weights, centred))
    room = None if quick else _room(layer, rows.targets)
    room = room and (grouped(room[0][None]), grouped(room[1]))
    wanted, rounds = grouped(rows.wanted * kept), QUICK_ROUNDS if quick else ROUNDS
    solve = partial(_solve, wanted=wanted, weights=weights, checks=checks, centred=centred)
    level = solve(parts, room=None if bottleneck else room, rounds=rounds)
    if bottleneck is not None:
        inner, spread = _through(bottleneck, layer, parts, statistics)
        if room is not None:
            level = solve([inner], room=room, rounds=rounds)
        for part, weight in zip(
            parts, spread(inner.weight).split([len(own) for own in blocks], 2), strict=True
        ):
            part.weight.copy_(weight)
    for indices, part in zip(blocks, parts, strict=True):
        matrix[..., indices] = part.weight
        level -= part.mean @ part.weight.mT
    like = layer.weight.constant
    weight = layer.as_weight(matrix * kept.view(layer.groups, -1, 1)).to(like)
    return Fit(weight, level.flatten().to(like) if centred else None)


class _Block(NamedTuple):
    """Some features, and the part of the weight that reads them."""

    features: Tensor
    """Less their mean."""
    weight: Tensor
    mean: Tensor
    covariance: Tensor
    """Damped."""
    factor: Tensor

    @classmethod
    def of(cls, features: Tensor, weight: Tensor, weights: Tensor, centred: bool) -> "_Block":
        moments = Moments(centred=centred)
        moments.add(features, weights)
        mean, covariance = moments.result()
        return cls(rough(features.sub_(mean)), weight, mean, covariance, cholesky(covariance))


def _solve(
    parts: list[_Block],
    wanted: Tensor,
    weights: Tensor,
    checks: Tensor,
    centred: bool,
    room: tuple[Tensor, Tensor] | None,
    rounds: int,
) -> Tensor:
    """Changes the weights of `parts` in place, and returns the mean of the output.

    Rows count by `weights` for the direction of each step, and by `checks` for its length.
    """

    def product(a: Tensor, b: Tensor) -> float:
        return float(torch.linalg.vecdot(a, b).sum(0) @ checks)

    error, level = wanted.clone(), torch.zeros_like(wanted[:, :1])
    for part in parts:
        error -= part.features @ rough(part.weight).mT
    for done in range(rounds):
        gain = 0.0
        for part in parts:
            due, longest = error, 1.0
            if done and room is not None:
                # Where the ReLU gave zero, any output below zero is right.
                signs, slack = room
                excess = torch.addcmul(slack, error, signs).clamp_max_(0).mul_(signs)
                due, longest = torch.where(slack > 0, excess, error), LONGEST_STEP
            shift = (weights @ due)[:, None] * centred
            level += shift
            due, error = due - shift, error.sub_(shift)
            pull = rough(due * weights[:, None]).mT @ part.features
            change = torch.cholesky_solve(pull.float().mT, part.factor)
            added = (part.features @ rough(change)).float()
            along = product(due, added)
            step = longest * min(max(along / max(product(added, added), 1e-30), 0), 1)
            part.weight.add_(change.mT, alpha=step)
            error.sub_(added, alpha=step)
            gain += step * along / max(product(due, due), 1e-30)
        if gain < LEAST_GAIN and (done or room is None):
            break
    return level


def _room(layer: Layer, targets: Tensor) -> tuple[Tensor, Tensor] | None:
    """Before a ReLU: the sign of each channel's slope, and how far each target is below zero."""
    sequel = layer.sequel
    if sequel is None or not sequel.is_rectified or layer.pooled:
        return None
    below = -torch.addcmul(sequel.intercept, targets, sequel.slope)
    return sequel.slope.sign(), below.clamp_min_(0).mul_(inverse_slope(sequel.slope).abs())


def _through(
    bottleneck: Bottleneck, layer: Layer, parts: list[_Block], statistics: Statistics
) -> tuple[_Block, Callable[[Tensor], Tensor]]:
    """The best bottleneck for the weights of `parts`, as the block of its second half.

    The function turns a weight of that block into one over all the features.
    """
    side, taps = (layer.kernel[-1], layer.taps) if bottleneck.split else (1, 1)
    if bottleneck.split:
        (part,) = parts
        whitened, factor = split_whitened(
            statistics.weighted(part.weight)[0], part.covariance[0], taps, side
        )
        factors = [factor]
    else:
        whitened = statistics.weighted(torch.cat([own.weight @ own.factor for own in parts], 2))[0]
        factors = [own.factor[0] for own in parts]
    found = directions(whitened, bottleneck.rank).split([len(own) for own in factors])
    reads = [
        torch.linalg.solve_triangular(a.T, b, upper=True)
        for a, b in zip(factors, found, strict=True)
    ]

    def first_half(features: Tensor, read: Tensor) -> Tensor:
        return (by_side(features, taps, side) @ read).flatten(-2)

    covariance: Any = 0
    cross: Any = 0
    features: Any = 0
    for part, read in zip(parts, reads, strict=True):
        across = first_half(part.covariance, read)
        covariance, cross = covariance + first_half(across.mT, read), cross + part.weight @ across
        features = features + first_half(part.features, rough(read))
    covariance.diagonal(dim1=1, dim2=2).add_(1e-6)  # the directions are of unit variance, or zero
    factor = cholesky(covariance)
    weight = torch.cholesky_solve(cross.mT, factor).mT

    def spread(weight: Tensor) -> Tensor:
        each = weight.unflatten(2, (side, -1)) @ torch.cat(reads).T
        return each.unflatten(3, (taps // side, -1)).transpose(2, 3).flatten(2)

    return _Block(features, weight, weight.new_zeros(()), covariance, factor), spread
