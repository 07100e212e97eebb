"""A weight and its calls, seen as a matrix over the taps and channels of its input."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from densenas.graph.tape import Op, Place, Value

PLAIN_LAYERS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear)


def is_transposed_linear(module: nn.Module) -> bool:
    """GPT-2's `Conv1D`, whose weight is (inputs, outputs)."""
    kind = type(module)
    return (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D")


@dataclass(frozen=True)
class Source:
    """One part of a concatenation, as one layer reads it."""

    name: str
    span: slice
    """Its channels in the layer's input."""
    feeds: frozenset[str]
    """The layers and norms whose outputs reach it with no layer between."""
    value: Value = field(repr=False)


@dataclass(frozen=True)
class Join:
    """A concatenation that one layer alone reads, so that a cut source can leave it."""

    op: Op
    dim: int
    steps: list[Op]
    """The channel-wise operations between it and the layer."""
    tensors: dict[str, int]
    """Their parameters and buffers, each with the dimension that follows the channels."""


@dataclass(frozen=True)
class Epilogue:
    """What follows a layer: `slope · y + intercept` by channel, then perhaps a sum and a ReLU.

    `y` is the layer's output without its bias.
    """

    slope: Tensor
    intercept: Tensor
    is_summed: bool
    shortcut: Place | None
    """The call that made the other side of the sum, if that came before the layer."""
    is_rectified: bool


@dataclass(eq=False)
class Layer:
    """As a matrix, a weight is (groups, outputs of a group, taps × inputs of a group)."""

    name: str
    """The path of its module, or of the weight if a module holds it under another name."""
    weight: Value
    calls: list[Op]
    inputs: np.ndarray
    """The unit of each channel that one group reads."""
    outputs: np.ndarray
    """The unit of each channel that it writes."""
    offset: tuple[str, int] | None = None
    """The tensor that takes up a constant added to the output, and the sign with which it does."""
    is_fixed: bool = False
    """Its values must stay: it is protected, or something else uses them too."""
    is_replaceable: bool = False
    """It is a plain module, so that another can take its place."""
    sources: list[Source] = field(default_factory=list)
    """One for each part of a concatenation, or else a single one."""
    can_cut: bool = False
    has_pointwise: bool = False
    join: Join | None = None
    epilogue: Epilogue | None = None
    pooled: tuple[Place, int] | None = None
    """The global average that it reads, and the dimension of the channels before it."""

    @property
    def is_convolution(self) -> bool:
        return self.weight.ndim > 2

    @property
    def is_transposed(self) -> bool:
        """Whether the weight's first dimension is its inputs."""
        return self.calls[0].name.startswith(("conv_transpose", "matmul", "addmm"))

    @property
    def groups(self) -> int:
        return int(self.calls[0].arg(6, "groups", 1))

    @property
    def kernel(self) -> tuple[int, ...]:
        return self.weight.shape[2:]

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def may_split(self) -> bool:
        """Whether the last side of its kernel can become a layer of its own."""
        return self.is_replaceable and self.kernel[-1:] > (1,)

    @property
    def dim(self) -> int:
        """The dimension of the channels in its input and its output."""
        return 1 if self.is_convolution else -1

    @property
    def rows(self) -> int:
        """The positions of its output on the tape, over all calls."""
        return sum(math.prod(op.outputs[0].shape) for op in self.calls) // len(self.outputs)

    @property
    def positions(self) -> int:
        """How many MACs each weight takes part in, on the tape."""
        if not (self.is_transposed and self.is_convolution):
            return self.rows
        return sum(math.prod(op.args[0].shape) for op in self.calls) // self.weight.shape[0]

    @property
    def feature_numbers(self) -> np.ndarray:
        """The columns of its matrix, as (taps, inputs of a group)."""
        return np.arange(self.taps * len(self.inputs)).reshape(self.taps, -1)

    @cached_property
    def features_by_unit(self) -> tuple[np.ndarray, np.ndarray]:
        """The units that it reads, and the features of each, `padded`."""
        order = np.argsort(self.inputs, kind="stable")
        units, starts = np.unique(self.inputs[order], return_index=True)
        sets = [self.feature_numbers[:, some].flatten() for some in np.split(order, starts[1:])]
        free = [features for unit, features in zip(units, sets, strict=True) if unit]
        return units[units > 0], padded(free or [np.arange(0)])[: len(free)]

    def by_group(self, rows: Tensor) -> Tensor:
        """From (rows, channels) to (groups, rows, channels of a group)."""
        return rows.view(len(rows), self.groups, -1).transpose(0, 1)

    def geometry(self) -> list[tuple[int, int, int]]:
        """For each side of the kernel: the stride, the padding before, and the dilation."""
        op, sides = self.calls[0], len(self.kernel)

        def each(value: int | tuple[int, ...]) -> list[int]:
            return [int(n) for n in np.broadcast_to(value, sides)]

        dilations = each(op.arg(7 if self.is_transposed else 5, "dilation", 1))
        padding = op.arg(4, "padding", 0)
        if isinstance(padding, str):
            spans = zip(dilations, self.kernel, strict=True)
            padding = tuple(d * (k - 1) // 2 if padding == "same" else 0 for d, k in spans)
        return list(zip(each(op.arg(3, "stride", 1)), each(padding), dilations, strict=True))

    def as_matrix(self, weight: Tensor) -> Tensor:
        blocks = weight.reshape(self.groups, len(weight) // self.groups, weight.shape[1], self.taps)
        return (blocks.permute(0, 2, 3, 1) if self.is_transposed else blocks.mT).flatten(2)

    @property
    def matrix(self) -> Tensor:
        assert self.weight.constant is not None
        return self.as_matrix(self.weight.constant.detach()).float()

    def as_weight(self, matrix: Tensor) -> Tensor:
        blocks = matrix.unflatten(2, (self.taps, -1))
        blocks = blocks.permute(0, 3, 1, 2) if self.is_transposed else blocks.mT
        return blocks.reshape(self.weight.shape).contiguous()

    def features(self, x: Tensor, positions: Tensor, shape: torch.Size) -> Tensor:
        """What the weight meets at `positions` of its output: (groups, rows, features)."""
        flat = channel_rows(x, self.dim)
        if not self.is_convolution:
            return flat.index_select(0, positions)[None]
        sample, *places = torch.unravel_index(positions, (shape[0], *shape[2:]))
        index, inside = sample[:, None], torch.ones_like(sample[:, None], dtype=torch.bool)
        sides = zip(places, self.kernel, x.shape[2:], self.geometry(), strict=True)
        for place, size, length, (stride, padding, dilation) in sides:
            taps = torch.arange(size, device=x.device) * dilation - padding
            at = place[:, None] - taps if self.is_transposed else place[:, None] * stride + taps
            hits = at % stride == 0 if self.is_transposed else True
            at = at // stride if self.is_transposed else at
            inside = (inside[:, :, None] & ((at >= 0) & (at < length) & hits)[:, None]).flatten(1)
            index = (index[:, :, None] * length + at.clamp(0, length - 1)[:, None]).flatten(1)
        rows = flat.index_select(0, index.flatten())
        rows.index_fill_(0, (~inside).flatten().nonzero()[:, 0], 0)
        return rows.view(len(positions), self.taps, self.groups, -1).permute(2, 0, 1, 3).flatten(2)


def channel_rows(x: Tensor, dim: int) -> Tensor:
    """(positions, channels)."""
    return x.movedim(dim, -1).reshape(-1, x.shape[dim])


def padded(sets: Sequence[np.ndarray]) -> np.ndarray:
    """A row for each set of indices, filled up with −1."""
    table = np.full((len(sets), max(1, *map(len, sets))), -1)
    for row, indices in zip(table, sets, strict=True):
        row[: len(indices)] = indices
    return table
