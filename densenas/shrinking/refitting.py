"""Fits one layer, from what it reads now to what the original wrote."""

import os
from typing import NamedTuple

import torch
from torch import Tensor

from densenas.graph.layer import Layer
from densenas.shrinking.masking import Fit, kept_matrix
from densenas.shrinking.measuring import Statistics
from densenas.shrinking.moments import Moments, cholesky, gram, rough
from densenas.shrinking.plan import Plan
from densenas.shrinking.sampling import inverse_slope

ROUNDS, RECTIFIED_ROUNDS = int(os.environ.get("RNDS", 2)), int(os.environ.get("RELU", 4))
"""Each fits what the last one left, which undoes some of the damping, and lets the blocks of a
layer that is too wide for one covariance allow for each other."""

OVERSHOOT = float(os.environ.get("OVER", 1.8))
"""Before a ReLU about half of the rows pull, so a longer step comes nearer. Below 2 is stable."""


class Rows(NamedTuple):
    features: Tensor
    """(groups, rows, features)."""
    weights: Tensor
    targets: Tensor
    """(rows, outputs), with the original's shortcut."""
    wanted: Tensor
    """The same, less the shortcut that this network has."""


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
    matrix, weights = kept_matrix(plan, layer).float(), rows.weights / rows.weights.sum()
    kept = torch.from_numpy(plan.keep[layer.outputs]).to(matrix.device)
    centred = layer.offset is not None

    def grouped(values: Tensor) -> Tensor:
        return values.view(len(values), layer.groups, -1).transpose(0, 1)

    error, parts = grouped(rows.wanted * kept), list[_Block]()
    for indices in blocks:
        whole = len(indices) == matrix.shape[2]
        features = rows.features if whole else rows.features.index_select(2, indices)
        moments = Moments(centred=centred)
        moments.add(features, weights)
        mean, covariance = moments.result()
        parts.append(_Block(indices, rough(features.sub_(mean)), mean, cholesky(covariance)))
        error -= parts[-1].features @ rough(matrix[..., indices]).mT
    level = torch.zeros_like(error[:, :1])
    room = None if quick else _room(layer, rows.targets)
    rounds = 1 if quick else ROUNDS if room is None else RECTIFIED_ROUNDS
    for done in range(rounds):
        # `error` is what the output lacks, and `due` is the part of that which matters.
        due = error.clone()
        if done and room is not None:
            # Where the ReLU gave zero, any output below zero is right.
            signs, slack = grouped(room[0][None]), grouped(room[1])
            due = torch.where(slack > 0, (due * signs + slack).clamp_max_(0) * signs, due)
            due *= OVERSHOOT
        shift = (weights @ due)[:, None] * centred
        level += shift
        error -= shift
        due -= shift
        for part in parts:
            pull = rough(due * weights[:, None]).mT @ part.features
            change = torch.cholesky_solve(pull.float().mT, part.factor)
            matrix[..., part.indices] += change.mT
            if done + 1 < rounds or part is not parts[-1]:
                added = part.features @ rough(change)
                error -= added
                due -= added
    matrix *= kept.view(layer.groups, -1, 1)
    if layer.name in plan.ranks:
        matrix = _through_bottleneck(matrix, parts, statistics, plan.ranks[layer.name])
    offset = level - sum(part.mean @ matrix[..., part.indices].mT for part in parts)
    like = layer.weight.constant
    return Fit(layer.as_weight(matrix).to(like), offset.flatten().to(like) if centred else None)


class _Block(NamedTuple):
    indices: Tensor
    features: Tensor
    """Less their mean."""
    mean: Tensor
    factor: Tensor
    """The Cholesky factor of their damped covariance."""


def _room(layer: Layer, targets: Tensor) -> tuple[Tensor, Tensor] | None:
    """Before a ReLU: the sign of each channel's slope, and how far each target is below zero."""
    sequel = layer.sequel
    if sequel is None or not sequel.is_rectified or layer.pooled:
        return None
    below = -torch.addcmul(sequel.intercept, targets, sequel.slope)
    return sequel.slope.sign(), below.clamp_min_(0).mul_(inverse_slope(sequel.slope).abs())


def _through_bottleneck(
    matrix: Tensor, parts: list[_Block], statistics: Statistics, rank: int
) -> Tensor:
    """The matrix of that rank with the least loss: a projection of the outputs, weighted by G."""
    whitened = torch.cat([matrix[..., part.indices] @ part.factor for part in parts], 2)
    weighted = statistics.weighted(whitened)[0]
    if len(weighted) <= weighted.shape[1]:
        left = _top(gram(weighted.T[None])[0], rank)
        right = torch.nn.functional.normalize(weighted.T @ left, dim=0, eps=1e-30)
    else:
        right = _top(gram(weighted[None])[0], rank)
    # In whitened features, the bottleneck reads the directions `right`.
    reads = torch.zeros(matrix.shape[2], right.shape[1], device=matrix.device)
    for part, own in zip(parts, right.split([len(part.indices) for part in parts]), strict=True):
        reads[part.indices] = torch.linalg.solve_triangular(part.factor[0].T, own, upper=True)
    return (whitened @ right) @ reads.T


def _top(square: Tensor, rank: int) -> Tensor:
    return torch.linalg.eigh(square.cpu())[1][:, -rank:].to(square.device)
