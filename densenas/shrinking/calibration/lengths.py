"""Texts from many batches, padded anew so that they join into few batches with little padding."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from densenas.graph.nested import map_tensors, tensors
from densenas.quality.outputs import named_inputs
from densenas.shrinking.calibration.drawing import DataRow

MOST_TOGETHER = 32
"""Texts of one padded length. More would share less of their real one."""


def padded_alike(rows: Sequence[DataRow], most: int) -> Sequence[DataRow]:
    """Only where the data shows that the model takes several lengths, and padding on the right."""
    masks = [mask for row in rows if (mask := _mask(row)) is not None]
    if len(masks) < len(rows) or len({mask.shape for mask in masks}) < 2:
        return rows
    if all(mask.all() for mask in masks):
        return rows
    lengths = {row: int(mask.sum()) for row, mask in zip(rows, masks, strict=True)}
    ordered, step = sorted(rows, key=lengths.__getitem__), min(most, MOST_TOGETHER)
    runs = (ordered[start : start + step] for start in range(0, len(ordered), step))
    return [_at_length(row, lengths[run[-1]]) for run in runs for row in run]


def _mask(row: DataRow) -> Tensor | None:
    """Of a text that has nothing but a value for each token, and any padding at its end."""
    mask = named_inputs(row.inputs, ()).get("attention_mask")
    if mask is None or mask.shape[:-1] != (1,) or not mask[0, : int(mask.sum())].all():
        return None
    is_plain = all(x.shape == mask.shape for x in tensors(row.inputs).values())
    return mask if is_plain and mask.any() and not row.shared else None


def _at_length(row: DataRow, length: int) -> DataRow:
    mask = _mask(row)

    def padded(x: Tensor) -> Tensor:
        filler = torch.zeros_like(x[:, -1:]) if x is mask else x[:, -1:]
        return torch.cat([x, filler.expand(1, length)], 1)[:, :length]

    return replace(row, inputs=map_tensors(padded, row.inputs))
