"""Weighted means and covariances of a layer's features, and how far they can be trusted."""

import os

import numpy as np
import torch
from torch import Tensor

DAMPING = float(os.environ.get("DAMP", 0.003))
SCARCITY = float(os.environ.get("SCAR", 0.1))
"""Each feature is damped by its variance times DAMPING + SCARCITY × features / rows."""

BATCHED_ROWS = 2048
"""A product over fewer rows than this is bound by memory."""


def gram(rows: Tensor) -> Tensor:
    """rowsᵀ · rows for each group. NumPy computes half of a symmetric product, and torch all."""
    if not rows.is_cpu or rows.shape[2] < 128:
        return rows.mT @ rows
    products = rows.new_empty(len(rows), rows.shape[2], rows.shape[2])
    for own, product in zip(rows.contiguous().numpy(), products.numpy(), strict=True):
        np.matmul(own.T, own, out=product)
    return products


def rough(matrix: Tensor) -> Tensor:
    """In the precision in which products are quickest, for those whose rounding averages out."""
    is_quicker = torch.cpu._is_avx512_bf16_supported() and matrix.is_cpu
    return matrix.bfloat16() if is_quicker else matrix


class Moments:
    """Of rows shaped (groups, rows, features). Without `centred` the mean counts as zero."""

    def __init__(self, *, centred: bool) -> None:
        self.centred, self.total = centred, 0.0
        self._squares, self._waiting = 0.0, list[tuple[Tensor, Tensor]]()
        self._sums: list[Tensor] = []

    def add(self, rows: Tensor, weights: Tensor) -> None:
        self._waiting.append((rows, weights))
        self.total += float(weights.sum())
        self._squares += float(weights.square().sum())
        if sum(len(own) for _, own in self._waiting) >= min(BATCHED_ROWS, rows.shape[2]):
            self._multiply()

    def result(self) -> tuple[Tensor, Tensor]:
        """The mean, and the damped covariance. Call it once."""
        self._multiply()
        shift, sums, products = self._sums
        self._sums, mean = [], sums / self.total
        covariance = products.div_(self.total).baddbmm_(mean.mT, mean, alpha=-1)
        variances = covariance.diagonal(dim1=1, dim2=2)
        rows = self.total**2 / self._squares
        # A feature that the samples never showed varying may still do so.
        varying = variances.where(variances > 1e-12 * variances.amax(1, keepdim=True), torch.nan)
        typical = variances.clamp_min(0) + 1e-2 * varying.nanquantile(0.25, 1, keepdim=True).nan_to_num()
        variances += (DAMPING + SCARCITY * variances.shape[1] / rows) * typical + 1e-20
        return shift + mean, covariance

    def _multiply(self) -> None:
        if not self._waiting:
            return
        rows = torch.cat([own for own, _ in self._waiting], 1)
        weights = torch.cat([own for _, own in self._waiting])
        self._waiting = []
        # Sums near zero keep their digits.
        shift = self._sums[0] if self._sums else rows.mean(1, keepdim=True) * self.centred
        roots = weights.sqrt()
        rows.sub_(shift).mul_(roots[:, None])
        sums, products = (roots @ rows)[:, None] * self.centred, gram(rows)
        if self._sums:
            sums, products = self._sums[1].add_(sums), self._sums[2].add_(products)
        self._sums = [shift, sums, products]


def cholesky(covariance: Tensor) -> Tensor:
    """Damps further, in place, where rounding has left a matrix indefinite."""
    for extra in (1e-3, 1e-2, 1e-1):
        factor, failed = torch.linalg.cholesky_ex(covariance)
        if not failed.any():
            return factor
        diagonal = covariance.diagonal(dim1=-2, dim2=-1)
        diagonal += extra * diagonal.abs().mean()
    return torch.linalg.cholesky(covariance)
