"""A layer as a linear map: its input unfolded into rows of features."""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from densenas.space.genotype import State
from densenas.space.junction import Layer

Taps = Literal["centre", "outer"]

MAX_COLUMNS = 2500
"""The work grows with the cube of the features, so wider layers get fewer than their columns."""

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
        if len(self.columns) > MAX_COLUMNS:
            bases, blocks = zip(*map(_factorised, blocks), strict=True)  # type: ignore[assignment]
            self.basis = torch.block_diag(*bases)
        self.weight = torch.cat(blocks, 1)
        """The layer's weight over the features."""
        self.size = self.weight.shape[1]
        spans = torch.arange(self.size).split([block.shape[1] for block in blocks])
        self.groups = dict(zip(columns, spans, strict=True))
        self._generator = torch.Generator().manual_seed(0)

    @property
    def wanted_rows(self) -> int:
        """Enough to fit on, and for a narrow layer as many more as are cheap."""
        return max(4 * self.size, min(60_000, 4 * 10**10 // (self.size * len(self.columns))))

    def sample(self, x: Tensor, y: Tensor, batches: int) -> tuple[Tensor, Tensor]:
        """One batch's share of the rows wanted: features of input `x`, and output `y` there."""
        y = self.output_rows(y)
        count = math.ceil(self.wanted_rows / batches)
        positions = torch.randperm(len(y), generator=self._generator)[:count]
        positions = positions.sort().values.to(y.device)
        if isinstance(self.layer, nn.Linear):
            rows = x.reshape(-1, x.shape[-1])[positions]
        else:
            windows = _windows(self.layer, x)
            rows = windows[torch.unravel_index(positions, windows.shape[: x.ndim - 1])].flatten(1)
        rows = rows.index_select(1, self.columns)
        return rows if self.basis is None else rows @ self.basis.T, y[positions]

    def damped(self, covariance: Tensor) -> Tensor:
        """So that no fit leans on a direction that the samples hardly show."""
        covariance = covariance.cpu().double()
        diagonal = covariance.diagonal()
        floor = 1e-9 * diagonal.mean() + 1e-30
        for span in self.groups.values():  # each by its own size, since sources' scales differ
            diagonal[span] += DAMPING * diagonal[span].mean() + floor
        return covariance

    def mean(self, rows: Tensor) -> Tensor:
        """What a bias can take over: the mean, or with no bias nothing."""
        return rows.mean(0) * (self.layer.bias is not None)

    def output_rows(self, y: Tensor) -> Tensor:
        y = y if isinstance(self.layer, nn.Linear) else y.movedim(1, -1)
        return y.reshape(-1, y.shape[-1])

    def as_weight(self, change: Tensor) -> Tensor:
        """A change of the features' weight as one of the layer's."""
        full = self.layer.weight.new_zeros(self.layer.weight.shape)
        change = change.to(full)
        full.flatten(1)[:, self.columns] = change if self.basis is None else change @ self.basis
        return full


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
