"""A layer as a linear map: its input unfolded into rows, and their moments."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from densenas.space.genotype import State
from densenas.space.junction import Layer

Taps = Literal["centre", "outer"]

MAX_FEATURES = 6000
"""Beyond this, a covariance and its inverse would take over a gigabyte."""

DAMPING = 0.01


class Features:
    """The columns of a layer's weight that `states` keep, grouped by source and taps.

    In a layer too wide for that, a group's features are what it adds to each output channel.
    """

    def __init__(
        self, layer: Layer, weight: Tensor, widths: Sequence[int], states: Sequence[State]
    ) -> None:
        self.layer = layer
        matrix = weight.detach().flatten(1)
        taps = math.prod(weight.shape[2:])
        numbers = torch.arange(matrix.shape[1], device=weight.device).view(-1, taps)
        is_centre = torch.arange(taps, device=weight.device) == taps // 2
        columns: dict[tuple[int, Taps], Tensor] = {}
        for source, (own, state) in enumerate(
            zip(numbers.split(list(widths)), states, strict=True)
        ):
            if state != "cut":
                columns[source, "centre"] = own[:, is_centre].flatten()
            if state == "full" and taps > 1:
                columns[source, "outer"] = own[:, ~is_centre].flatten()
        self.columns = torch.cat(list(columns.values()))
        blocks = [matrix[:, group] for group in columns.values()]
        self.basis: Tensor | None = None
        if len(self.columns) > MAX_FEATURES:
            bases, blocks = zip(*map(_factorised, blocks), strict=True)  # type: ignore[assignment]
            self.basis = torch.block_diag(*bases)
        self.weight = torch.cat(blocks, 1)
        """The layer's weight over the features."""
        self.size = self.weight.shape[1]
        spans = torch.arange(self.size).split([block.shape[1] for block in blocks])
        self.groups = dict(zip(columns, spans, strict=True))

    @property
    def wanted_rows(self) -> int:
        """Enough to fit on, and for a narrow layer as many more as are cheap."""
        return max(4 * self.size, min(60_000, 4 * 10**10 // self.size**2))

    def rows(self, x: Tensor, positions: Tensor) -> Tensor:
        """The features behind the rows `positions` of `output_rows`."""
        if isinstance(self.layer, nn.Linear):
            rows = x.reshape(-1, x.shape[-1])[positions]
        else:
            windows = _windows(self.layer, x)
            places = torch.unravel_index(positions, windows.shape[: x.ndim - 1])
            rows = windows[places].flatten(1)
        rows = rows.index_select(1, self.columns)
        return rows if self.basis is None else rows @ self.basis.T

    def output_rows(self, y: Tensor) -> Tensor:
        y = y if isinstance(self.layer, nn.Linear) else y.movedim(1, -1)
        return y.reshape(-1, y.shape[-1])

    def as_weight(self, change: Tensor) -> Tensor:
        """A change of the features' weight as one of the layer's."""
        full = self.layer.weight.new_zeros(self.layer.weight.shape)
        change = change.to(full)
        full.flatten(1)[:, self.columns] = change if self.basis is None else change @ self.basis
        return full


class Moments:
    """Running means and second moments of features x, and of x with targets y."""

    def __init__(self, features: Features, batches: int) -> None:
        self.features = features
        self._rows_each = math.ceil(features.wanted_rows / batches)
        self._generator = torch.Generator().manual_seed(0)
        self._count = 0
        self._shift: Any = None
        self._x: Any = 0
        self._y: Any = 0
        self._xx: Any = 0
        self._xy: Any = 0

    def add(self, inputs: Tensor, targets: Tensor) -> None:
        y = self.features.output_rows(targets)
        positions = torch.randperm(len(y), generator=self._generator)[: self._rows_each]
        positions = positions.sort().values.to(y.device)
        x, y = self.features.rows(inputs, positions), y[positions]
        if self._shift is None:  # sums near zero keep their digits
            self._shift = x.mean(0) * self.centred
        x = x - self._shift
        self._count += len(x)
        self._x += x.sum(0)
        self._y += y.sum(0)
        self._xx += x.T @ x
        self._xy += x.T @ y

    @property
    def centred(self) -> bool:
        """A bias can take over the means."""
        return self.features.layer.bias is not None

    def covariance(self) -> Tensor:
        """Damped, so that no fit leans on a direction that the samples hardly show."""
        mean = self._mean(self._x) * self.centred
        covariance = self._mean(self._xx).addr_(mean, mean, alpha=-1)
        diagonal = covariance.diagonal()
        diagonal += DAMPING * diagonal.mean() + 1e-12
        return covariance

    def fit(self) -> tuple[Tensor, Tensor]:
        """The weight and bias of the least-squares map from x to y."""
        mean_x, mean_y = self._mean(self._x), self._mean(self._y)
        cross = self._mean(self._xy) - torch.outer(mean_x, mean_y) * self.centred
        weight = torch.linalg.solve(self.covariance(), cross).T
        return weight, mean_y - weight @ (mean_x + self._shift.cpu().double())

    def _mean(self, total: Tensor) -> Tensor:
        return total.cpu().double() / self._count


def _factorised(block: Tensor) -> tuple[Tensor, Tensor]:
    """An orthonormal basis of what `block` reads, and `block` in that basis."""
    basis = torch.linalg.qr(block.T.cpu()).Q.T.to(block.device)
    return basis, block @ basis.T


def _windows(layer: nn.Conv1d | nn.Conv2d | nn.Conv3d, x: Tensor) -> Tensor:
    """A view with axes (sample, *position, channel, *tap), borders included."""
    padding_mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    x = nn.functional.pad(x, layer._reversed_padding_repeated_twice, padding_mode)
    axes = zip(layer.kernel_size, layer.stride, layer.dilation, strict=True)
    for axis, (size, stride, dilation) in enumerate(axes, start=2):
        x = x.unfold(axis, dilation * (size - 1) + 1, stride)[..., ::dilation]
    return x.movedim(1, len(layer.kernel_size) + 1)
