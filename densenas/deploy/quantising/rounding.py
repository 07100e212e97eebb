"""Rounds a layer's weights, with one step for each output.

Each column's rounding error is made up for by the columns still to come, as far as the inputs'
covariance H (K×K, for K inputs times kernel positions) allows: GPTQ (Frantar et al., 2023). What
is left at the inputs' mean goes into the bias (Nagel et al., 2019).
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from densenas.deploy.rewrites.editing import attribute
from densenas.deploy.rewrites.weighted_nodes import WeightedNode

BLOCK = 576
"""Columns make up for each other in blocks of up to this many. The time grows with its square."""

ROWS = 96
"""Positions of each sample that go into the covariance."""

DAMPING = 0.03
"""Of the mean variance, on H's diagonal: it keeps few samples from being overfitted."""


class Rounded(NamedTuple):
    levels: np.ndarray
    """int8, in the stored weight's shape."""
    steps: np.ndarray
    bias: np.ndarray


class InputMoments:
    """The mean of each input channel and, if `covariance`, the diagonal blocks of H."""

    def __init__(self, layer: WeightedNode, *, covariance: bool) -> None:
        self.layer, self.positions, self.rows = layer, 0, 0
        self.width = math.prod(layer.weight.shape[2:])
        self.blocks = math.ceil(self.width / BLOCK) if covariance and layer.groups == 1 else 0
        self.total: torch.Tensor = torch.zeros(())
        self.products: torch.Tensor = torch.zeros(())
        self._random = torch.Generator().manual_seed(0)

    @property
    def mean(self) -> np.ndarray:
        return (self.total / max(self.positions, 1)).numpy()

    def add(self, array: np.ndarray) -> None:
        x = torch.from_numpy(array).nan_to_num(0, 0, 0)
        x = x if self.layer.is_convolution else x.reshape(-1, x.shape[-1], 1)
        self.total = self.total + x.sum([0, *range(2, x.ndim)])
        self.positions += x[:, 0].numel()
        if self.blocks and x.numel():
            rows = self._patches(x, ROWS * len(array))
            rows = rows - torch.from_numpy(self.mean).repeat_interleave(self.width // x.shape[1])
            rows = _in_blocks(rows, self.blocks)
            self.products = torch.baddbmm(self.products, rows.mT, rows)
            self.rows += rows.shape[1]

    def _patches(self, x: torch.Tensor, most: int) -> torch.Tensor:
        """(up to `most`, K)"""
        kernel = self.layer.stored_shape[2:] or (1,)
        dilations = attribute(self.layer.node, "dilations", [1] * len(kernel))
        spans = [(size - 1) * gap + 1 for size, gap in zip(kernel, dilations, strict=True)]
        if max(spans) > 1:
            x = functional.pad(x, [span // 2 for span in reversed(spans) for _ in range(2)])
        for axis, (span, gap) in enumerate(zip(spans, dilations, strict=True), 2):
            x = x.unfold(axis, span, 1)[..., ::gap]
        x = x.movedim(1, 1 + len(kernel))
        places = x.shape[: 1 + len(kernel)]
        drawn = torch.randperm(math.prod(places), generator=self._random)[:most]
        return x[np.unravel_index(drawn.numpy(), places)].flatten(1)


def rounded(layer: WeightedNode, moments: InputMoments, most: int, input_step: float) -> Rounded:
    """To levels of −`most` to `most`."""
    weight = layer.weight.reshape(layer.outputs, -1)
    # A bias is an int32, in steps of the weight's times the input's.
    least = np.abs(layer.bias) / (input_step * 2**30) + 1e-20
    steps = np.maximum(np.abs(weight).max(1) / most, least).astype(np.float32)
    exact = weight / steps[:, None]
    levels = _compensated(exact, moments, most) if moments.rows else exact.round()
    error = ((levels - exact) * steps[:, None]).reshape(layer.weight.shape)
    bias = layer.bias - layer.response(moments.mean, error)
    return Rounded(np.ascontiguousarray(layer.as_stored(levels.astype(np.int8))), steps, bias)


def _in_blocks(rows: torch.Tensor, blocks: int) -> torch.Tensor:
    """(N, K) as (blocks, N, K / blocks), with zeros to fill the last."""
    rows = functional.pad(rows, [0, -rows.shape[1] % blocks])
    return rows.unflatten(1, (blocks, -1)).transpose(0, 1)


def _compensated(exact: np.ndarray, moments: InputMoments, most: int) -> np.ndarray:
    covariance = moments.products.double()
    diagonal = covariance.diagonal(dim1=1, dim2=2)
    # With fewer rows than columns, most of H's directions have not been seen.
    damping = DAMPING + diagonal.shape[1] / (4 * moments.rows)
    diagonal += damping * diagonal.mean() + 1e-30
    # H = U·Uᵀ with U upper triangular, so that column j sees only the errors before it.
    upper = torch.linalg.cholesky_ex(covariance.flip(1, 2)).L.flip(1, 2)
    feedback = (upper / upper.diagonal(dim1=1, dim2=2)[:, None]).mT.float().contiguous().numpy()
    wanted = _in_blocks(torch.from_numpy(exact), moments.blocks).mT.contiguous().numpy()
    levels, errors = np.empty_like(wanted), np.empty_like(wanted)
    for start in range(0, wanted.shape[1], 32):  # One product brings in all earlier runs.
        run = slice(start, start + 32)
        aims = wanted[:, run] + feedback[:, run, :start] @ errors[:, :start]
        for column in range(start, start + aims.shape[1]):
            recent = feedback[:, column, None, start:column] @ errors[:, start:column]
            aim = (aims[:, column - start] + recent[:, 0]).round()
            levels[:, column] = np.minimum(np.maximum(aim, -most), most)
            errors[:, column] = wanted[:, column] - levels[:, column]
    return levels.reshape(-1, len(exact))[: exact.shape[1]].T
