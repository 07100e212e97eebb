"""Fits one layer, from what it reads now to what the original wrote (He et al., 2017).

It minimises Σ weight·‖W·x + b − y‖² over rows x of features and y of outputs, damped towards the
original W. Before a ReLU, a negative y is a bound and not a target (Zhang et al., 2015).
"""

from typing import NamedTuple

import torch
from torch import Tensor

from densenas.graph.layer import Layer
from densenas.shrinking.apply.masks import Fit, kept_matrix
from densenas.shrinking.calibration.moments import Moments, cholesky, lowered, solve
from densenas.shrinking.calibration.positions import inverse_slope
from densenas.shrinking.calibration.statistics import Statistics
from densenas.shrinking.search.plan import Plan

ROUNDS, QUICK_ROUNDS = 4, 2
"""Each fits what the last one left. That undoes some of the damping, and lets the blocks of a
layer that is too wide for one covariance allow for each other. Time grows in proportion."""

LONGEST_STEP, LEAST_GAIN = 2.0, 0.01
"""Rounds end once one takes less than this share off the error of the rows that are held back."""


class Rows(NamedTuple):
    shift: Tensor | float
    features: Tensor
    """(groups, rows, features), less `shift`."""
    weights: Tensor
    targets: Tensor
    """(rows, outputs), with the original's shortcut."""
    wanted: Tensor
    """The same, less the shortcut that this network has."""
    held_back: Tensor
    """These rows, of separate samples, only tell how far to follow the others."""


class FeatureBlock(NamedTuple):
    """Some features less their mean, the weight that reads them, and their damped covariance."""

    features: Tensor
    weight: Tensor
    mean: Tensor
    covariance: Tensor
    factor: Tensor


class Regression:
    """Of one layer. It overwrites `rows`. `indices` divide the features into blocks."""

    def __init__(
        self, plan: Plan, rows: Rows, indices: list[Tensor], statistics: Statistics, quick: bool
    ) -> None:
        layer = statistics.layer
        self.layer, self.statistics, self._form = layer, statistics, plan.form(layer)
        self._matrix, self._indices = kept_matrix(plan, layer).float(), indices
        self._kept = torch.from_numpy(plan.keep[layer.outputs]).to(self._matrix.device)
        weights = checks = rows.weights
        if rows.held_back.any() and not rows.held_back.all():
            weights, checks = weights * ~rows.held_back, weights * rows.held_back
        self._weights, self._checks = weights / weights.sum(), checks
        """Rows count by the first for the direction of a step, and by the second for its length."""
        self._centred, self._rounds = layer.offset is not None, QUICK_ROUNDS if quick else ROUNDS
        self.blocks = [self._block(rows, some) for some in indices]
        self.slack = None if quick else relu_slack(layer, rows.targets)
        self._wanted = layer.by_group(rows.wanted.mul_(self._kept))

    def _block(self, rows: Rows, indices: Tensor) -> FeatureBlock:
        features, weight = rows.features, self._matrix[..., indices]
        if len(indices) < features.shape[2]:
            features = features.index_select(2, indices)
        shift = rows.shift[..., indices] if isinstance(rows.shift, Tensor) else 0.0
        (moments := Moments(centred=self._centred)).add(features, self._weights)
        mean, covariance = moments.result(shift)
        features.sub_((mean - shift).to(features))
        return FeatureBlock(features, weight, mean, covariance, cholesky(covariance))

    def fit(self) -> Fit:
        layer, matrix, like = self.layer, self._matrix, self.layer.weight.constant
        unsolved = [move for move in self._form if not move.refit(self)]
        if len(unsolved) == len(self._form):
            self.solve(self.blocks)
        for indices, block in zip(self._indices, self.blocks, strict=True):
            matrix[..., indices] = block.weight
        weight = layer.as_weight(matrix * self._kept.view(layer.groups, -1, 1))
        for move in unsolved:
            weight = move.masked(weight)
        for indices, block in zip(self._indices, self.blocks, strict=True):
            self._level -= block.mean @ layer.as_matrix(weight)[..., indices].mT
        return Fit(weight.to(like), self._level.flatten().to(like) if self._centred else None)

    def solve(self, blocks: list[FeatureBlock], *, with_slack: bool = True) -> None:
        """Changes the weights of `blocks` in place, and finds the mean of the output."""

        def product(a: Tensor, b: Tensor) -> float:
            return float(torch.linalg.vecdot(a, b).sum(0) @ self._checks)

        slack, weights = self.slack if with_slack else None, self._weights
        error, self._level = self._wanted.clone(), torch.zeros_like(self._wanted[:, :1])
        for block in blocks:
            error -= block.features @ lowered(block.weight).mT
        if not blocks:  # a dropped branch leaves its mean
            self._level += (weights @ error)[:, None] * self._centred
        for done in range(self._rounds):
            gain = 0.0
            for block in blocks:
                due, longest = error, 1.0
                if done and slack is not None:
                    # Where the ReLU gave zero, any output below zero is right.
                    signs, below = slack
                    due = torch.addcmul(below, error, signs).clamp_max_(0).mul_(signs)
                    due, longest = torch.where(below > 0, due, error, out=due), LONGEST_STEP
                shift = (weights @ due)[:, None] * self._centred
                self._level += shift
                error.sub_(shift)
                due = error if due is error else due.sub_(shift)
                pull = lowered(due * weights[:, None]).mT @ block.features
                change = solve(block.factor, pull.float().mT)
                added = (block.features @ lowered(change)).float()
                along = product(due, added)
                step = longest * min(max(along / max(product(added, added), 1e-30), 0), 1)
                gain += step * along / max(product(due, due), 1e-30)
                block.weight.add_(change.mT, alpha=step)
                error.sub_(added, alpha=step)
                del due, added  # each is as large as all the targets
            if gain < LEAST_GAIN and (done or slack is None):
                break


def relu_slack(layer: Layer, targets: Tensor) -> tuple[Tensor, Tensor] | None:
    """Before a ReLU: the sign of each channel's slope, and how far each target is below zero.

    It overwrites `targets`.
    """
    epilogue = layer.epilogue
    if epilogue is None or not epilogue.is_rectified or layer.pooled:
        return None
    below = torch.addcmul(epilogue.intercept, targets, epilogue.slope, out=targets).neg_()
    below.clamp_min_(0).mul_(inverse_slope(epilogue.slope).abs())
    return layer.by_group(epilogue.slope.sign()[None]), layer.by_group(below)
