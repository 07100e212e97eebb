"""Weighted means and covariances of a layer's features, and how far they can be trusted."""

import torch
from torch import Tensor

DAMPING, SCARCITY = 0.003, 0.3
"""Each feature is damped by its variance times DAMPING + SCARCITY × features / rows.
Less follows the samples more closely, and the rest of the data less."""

BATCHED_ROWS, MOST_ROWS = 256, 2048
"""A product over fewer rows is bound by memory, and a copy of more would leave the cache."""

BANDS, NARROWEST_BAND = 8, 128
"""A symmetric product is made in bands up to the diagonal, for little over half the work. SciPy's
is a fifth quicker on one thread, but on more its idle threads take the cores from torch's."""


def lowered(matrix: Tensor) -> Tensor:
    """In the precision in which products are quickest, for those whose rounding averages out."""
    is_quicker = torch.cpu._is_avx512_bf16_supported() and matrix.is_cpu
    return matrix.bfloat16() if is_quicker else matrix


class Gram:
    """The sum of rowsᵀ · rows, for rows shaped (groups, rows, features). It holds only bands."""

    def __init__(self) -> None:
        self._bands: list[Tensor] = []

    def add(self, rows: Tensor) -> None:
        step, end = max(NARROWEST_BAND, rows.shape[2] // BANDS), 0
        for at, columns in enumerate(rows.split(step, 2)):
            end += columns.shape[2]
            if at == len(self._bands):
                self._bands.append(rows.new_zeros(len(rows), columns.shape[2], end))
            self._bands[at].baddbmm_(columns.mT, rows[..., :end])

    def result(self) -> Tensor:
        """Call it once."""
        groups, _, size = self._bands[-1].shape
        whole = self._bands[-1].new_empty(groups, size, size)
        while self._bands:
            _, height, end = (band := self._bands.pop()).shape
            start = end - height
            corner = band[..., start:].tril_()
            corner += corner.tril(-1).mT
            whole[:, start:end, :end], whole[:, :start, start:end] = band, band[..., :start].mT
        return whole


def gram(rows: Tensor) -> Tensor:
    (total := Gram()).add(rows)
    return total.result()


class Moments:
    """Of rows shaped (groups, rows, features). Without `centred` the mean counts as zero."""

    def __init__(self, *, centred: bool) -> None:
        self.centred, self._total, self._squares = centred, 0.0, 0.0
        self._waiting: list[tuple[Tensor, Tensor]] = []
        self._products, self._sums = Gram(), list[Tensor]()

    def add(self, rows: Tensor, weights: Tensor) -> None:
        self._waiting.append((rows, weights))
        if sum(len(weights) for _, weights in self._waiting) >= BATCHED_ROWS:
            self._multiply()

    def result(self, taken_off: Tensor | float = 0.0) -> tuple[Tensor, Tensor]:
        """The mean with what was `taken_off` the rows, and the damped covariance. Call it once."""
        self._multiply()
        shift, mean = self._sums[0] + taken_off, self._sums[1] / self._total
        covariance = self._products.result().div_(self._total).baddbmm_(mean.mT, mean, alpha=-1)
        variances = covariance.diagonal(dim1=1, dim2=2)
        rows = self._total**2 / self._squares
        # A feature that the samples never showed varying may still do so.
        varying = variances.where(variances > 1e-12 * variances.amax(1, keepdim=True), torch.nan)
        floor = 1e-2 * varying.nanquantile(0.25, 1, keepdim=True).nan_to_num()
        share = DAMPING + SCARCITY * variances.shape[1] / rows
        rounding = 1e-9 * (shift + mean)[:, 0].square()
        variances += share * (variances.clamp_min(0) + floor) + rounding + 1e-20
        return shift + mean, covariance

    def _multiply(self) -> None:
        for_now, self._waiting = self._waiting, []
        if not for_now:
            return
        each, weights = zip(*for_now, strict=True)
        rows, weight = each[0] if len(each) == 1 else torch.cat(each, 1), torch.cat(weights)
        self._total += float(weight.sum())
        self._squares += float(weight.square().sum())
        if not self._sums:  # sums near zero keep their digits
            shift = rows[:, :MOST_ROWS].float().mean(1, keepdim=True) * self.centred
            self._sums = [shift, torch.zeros_like(shift)]
        roots_by_part = weight.sqrt().split(MOST_ROWS)
        for some, roots in zip(rows.split(MOST_ROWS, 1), roots_by_part, strict=True):
            scaled = (some - self._sums[0]).mul_(roots[:, None])
            self._sums[1] += (roots @ scaled)[:, None] * self.centred
            self._products.add(scaled)


def cholesky(covariance: Tensor) -> Tensor:
    """Damps further, in place, where rounding has left a matrix indefinite."""
    for extra in (1e-6, 1e-4, 1e-2, 1):
        factor, failed = torch.linalg.cholesky_ex(covariance)
        if not failed.any():
            return factor
        diagonal = covariance.diagonal(dim1=-2, dim2=-1)
        diagonal += extra * covariance.abs().amax() + 1e-30
    return torch.linalg.cholesky(covariance)


def solve(factor: Tensor, right: Tensor) -> Tensor:
    """As `cholesky_solve`, which older versions of torch lack on Apple's GPUs."""
    half = torch.linalg.solve_triangular(factor, right, upper=False)
    return torch.linalg.solve_triangular(factor.mT, half, upper=True)


def inverted(factor: Tensor) -> Tensor:
    """The inverse of the matrix that has this Cholesky factor."""
    return torch.cholesky_inverse(factor.cpu() if factor.is_mps else factor).to(factor.device)
