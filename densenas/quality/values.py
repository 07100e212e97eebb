"""Any numbers. Each column or channel counts by its own spread, and the worst one is the drop."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from densenas.graph.nested import TreePath
from densenas.quality.measure import KEPT_VALUES, Kind, Measure, Observation, Positions, difference
from densenas.quality.outputs import Outputs, real_tokens

FEWEST_ROWS = 8
"""With fewer, a column's spread is not known, and the whole tensor's stands for it."""
FAINTEST_ACTIVATION = 0.1
"""Of the typical spread. Among probabilities and rectified features, some are all but constant."""


class Values(Measure[tuple[Positions, Tensor]]):
    name: ClassVar[Kind] = "values"
    ruinous_drop = 0.3  # R² then falls by 0.09

    def __init__(self, path: TreePath, seen: Sequence[Observation]) -> None:
        super().__init__(path, seen)
        self.axis = _channel_axis(path, seen)
        kept = (self.reference(batch, compact=True) for batch in seen)
        self.spreads = _spreads([x[positions.weights > 0] for positions, x in kept])

    def reference(self, original: Observation, compact: bool) -> tuple[Positions, Tensor]:
        x = original.outputs[self.path]
        most = KEPT_VALUES // x.shape[self.axis] if compact and x.ndim > 2 else None
        positions = Positions.of(x, self.axis, original.inputs, most)
        return positions, positions(x)

    def residuals(self, outputs: Outputs, reference: tuple[Positions, Tensor]) -> list[Tensor]:
        positions, original = reference
        channels, spreads = original.shape[2], self.spreads.to(original.device)
        spreads = spreads if len(spreads) == channels else spreads.square().mean().sqrt()
        errors = difference(positions(outputs[self.path]), original) / spreads
        return [errors * (positions.weights[..., None] / channels).sqrt()]

    def statistics(self, outputs: Outputs, reference: tuple[Positions, Tensor]) -> Tensor:
        squares = self.residuals(outputs, reference)[0].square().sum(1)
        if squares.shape[1] != len(self.spreads):
            return squares.sum(1, keepdim=True).expand(-1, len(self.spreads))
        return squares * squares.shape[1]

    def drop(self, means: Tensor) -> Tensor:
        return means.amax(-1).sqrt()

    def worst(self, means: Tensor, is_one_of_several: bool) -> str:
        column = f"its worst column, {int(means.argmax())}" * (len(means) > 1)
        return " of ".join(filter(None, [column, super().worst(means, is_one_of_several)]))

    @classmethod
    def describe(cls, drop: float, low: float, high: float) -> str:
        return f"its error is {drop:.1%} ({low:.1%} to {high:.1%}) of the original's spread"


class Prototypes(Values):
    """The maps that a detector's masks are mixed from. A mask is their sign, so the drop is the
    share of their variance that is error."""

    name = "detections"

    def drop(self, means: Tensor) -> Tensor:
        return means.mean(-1)

    def worst(self, means: Tensor, is_one_of_several: bool) -> str:
        return "its masks"


def _channel_axis(path: TreePath, seen: Sequence[Observation]) -> int:
    x = seen[0].outputs[path]
    if x.ndim < 3 or real_tokens(seen[0].inputs, x) is not None:
        return -1
    if x.ndim > 3:
        return -1 if x.shape[-1] <= 4 < x.shape[1] else 1

    def evidence(axis: int) -> tuple[bool, bool, float]:
        """Channels are as many in each batch, and differ more in scale than time steps do."""
        sizes = {batch.outputs[path].shape[axis] for batch in seen}
        scales = x.float().nan_to_num(0, 0, 0).transpose(0, axis).flatten(1).norm(dim=1)
        return len(sizes) == 1, sizes == {1}, float(scales.clamp_min(1e-20).log().std(correction=0))

    return max((-1, 1), key=evidence)


def _spreads(batches: list[Tensor]) -> Tensor:
    """The standard deviation of each column of (rows, columns), or one for all of them."""
    if len({x.shape[1] for x in batches}) > 1 or sum(map(len, batches)) < FEWEST_ROWS:
        batches = [x.reshape(-1, 1) for x in batches]
    rows = torch.cat(batches).cpu().double().nan_to_num(torch.nan, torch.nan, torch.nan)
    means = rows.nanmean(0)
    spreads = (rows - means).square().nanmean(0).sqrt().nan_to_num()
    typical = float(spreads.square().mean().sqrt())
    if len(spreads) > 8 and not (rows < 0).any() and (rows.max() <= 1 or rows.min() == 0):
        spreads = spreads.clamp_min(FAINTEST_ACTIVATION * typical)
    is_constant = ~(spreads > 1e-6 * means.abs())
    stand_in = means.abs().nan_to_num().clamp_min(typical)
    return torch.where(is_constant, torch.where(stand_in > 0, stand_in, 1), spreads).float()
