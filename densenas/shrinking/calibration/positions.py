"""Which positions of each layer are measured, and how much of the data fits in memory at once."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from densenas.graph.layer import Layer, channel_rows
from densenas.graph.network import Network
from densenas.graph.tape import Tape
from densenas.shrinking.apply.masks import Reading

CHUNK_BYTES = 2**28
"""For all that the samples which run together write, but for the last. More is a little quicker."""
PAUSED_BYTES = 2**29
"""For those of all the samples that wait at a layer while it is repaired."""
TARGET_BYTES = 2**29
"""For the original's outputs at the sampled positions, which wait in a file."""
COVARIANCE_BYTES, CURVATURE_BYTES = 3 * 2**28, 3 * 2**27
"""For the second moments of all layers' inputs, and of their gradients."""
ROW_BYTES = 2**29
"""For the features of the layer that is being repaired."""

FEWEST_ROWS, ROWS_PER_FEATURE = 8192, 12
"""More rows fit a layer better, in proportionally more time."""
WIDEST_BLOCK, NARROWEST_BLOCK, WIDEST_CURVATURE = 6144, 256, 4096
JUNCTION_BLOCK, BLOCK_PER_OUTPUT = 1152, 128
"""A junction's block has at most the first, or the second for each output if that is more.
Otherwise time would grow as the cube of its sources."""
WITHIN_POOL = 0.4
"""A layer behind a global average has one row a sample, which is too few. It is given a row for
each position instead: the average, moved this share of the way towards that position."""


@dataclass(frozen=True)
class Sample:
    """Some positions of one call of a layer."""

    positions: Tensor
    weights: Tensor
    shape: torch.Size
    """Of the layer's output."""

    def features(self, reading: Reading) -> Tensor:
        layer = reading.layer
        if reading.unpooled is None or layer.pooled is None:
            return layer.features(reading.x, self.positions, self.shape).float()
        rows = channel_rows(reading.unpooled, layer.pooled[1])
        means = channel_rows(reading.x, layer.dim)
        means = means[self.positions // (len(rows) // len(means))]
        return layer.by_group(means.lerp(rows[self.positions], WITHIN_POOL).float())

    def shortcut(self, reading: Reading) -> Tensor | float:
        """The other side of the layer's sum, in the units of the layer's output."""
        epilogue, other = reading.layer.epilogue, reading.shortcut
        if epilogue is None or other is None or reading.layer.pooled:
            return 0.0
        if other.numel() != self.shape.numel():
            return 0.0
        rows = channel_rows(other, reading.layer.dim).index_select(0, self.positions)
        return rows.float() * inverse_slope(epilogue.slope)


def inverse_slope(slope: Tensor) -> Tensor:
    """Zero for a channel that is scaled down so far that it cannot make up for its shortcut."""
    return torch.where(slope.abs() > 0.1 * slope.abs().mean(), 1 / slope, 0)


def drawn(reading: Reading, gradient: Tensor, count: float) -> Sample:
    """About `count` positions, the likelier the more the output depends on them.

    That also leaves out padding, which has no gradient.
    """
    layer = reading.layer
    importance = torch.linalg.vector_norm(gradient.float(), dim=layer.dim).flatten()
    importance = importance / importance.mean() if importance.any() else importance + 1
    if reading.unpooled is not None:
        each = reading.unpooled.numel() // reading.x.numel()
        importance = importance.repeat_interleave(each)
    chances = importance * (count / len(importance))
    # No chance can pass 1, so the others are raised until the expected count is reached.
    for _ in range(2):
        chances = (chances * (count / chances.clamp_max(1).sum())).clamp_max(1e6)
    chances = chances.clamp_max(1)
    hits = (running_sums(chances) + torch.rand((), device="cpu")).floor()
    positions = hits.diff(prepend=hits.new_zeros(1)).nonzero()[:, 0].to(chances.device)
    return Sample(positions, (importance / chances)[positions], gradient.shape)


def running_sums(values: Tensor) -> Tensor:
    """On the CPU. A GPU's parallel sums may rise where a value is zero, and so draw padding."""
    return values.cpu().double().cumsum(0)


def written_bytes(tape: Tape) -> int:
    values = [value for op in tape.ops if op.activations for value in op.outputs]
    return 4 * sum(math.prod(value.shape) for value in values)


def chunk_size(tape: Tape, samples: int) -> int:
    """How many samples to run at once. The tape had `samples`."""
    return math.ceil(CHUNK_BYTES / max(written_bytes(tape) / samples, 1))


class Quotas:
    """For each layer, how many chunks it is fitted to, and how many rows each of them gives.

    Args:
        scales: the size of each chunk, as a multiple of the input of the tape.
    """

    def __init__(self, network: Network, scales: list[float]) -> None:
        layers = network.layers.values()
        # A chunk that has started stays, so each layer allows for those behind it.
        held = np.maximum.accumulate(_held_bytes(network.tape)[::-1])[::-1]
        sizes = np.cumsum(scales)
        fitting = (int((sizes * held[one.calls[0].index] <= PAUSED_BYTES).sum()) for one in layers)
        self.chunks = {layer: max(1, n) for layer, n in zip(layers, fitting, strict=True)}
        wanted = {}
        for layer in layers:
            features = layer.taps * len(layer.inputs)
            rows = max(FEWEST_ROWS, ROWS_PER_FEATURE * min(features, _widest_block(layer)))
            rows = min(rows, ROW_BYTES // (4 * max(features * layer.groups, len(layer.outputs))))
            there_are = layer.rows * sizes[self.chunks[layer] - 1]
            wanted[layer] = rows if layer.pooled else min(rows, 1.5 * there_are)
        stored = 2 * sum(rows * len(layer.outputs) for layer, rows in wanted.items())
        share = min(1, TARGET_BYTES / max(stored, 1))
        self._rates = {
            layer: share * rows / sizes[self.chunks[layer] - 1] / len(layer.calls)
            for layer, rows in wanted.items()
        }
        self._scales, self.block = scales, WIDEST_BLOCK
        """The most features that share one covariance."""
        while self.block > NARROWEST_BLOCK and sum(map(self._bytes, layers)) > COVARIANCE_BYTES:
            self.block = self.block * 3 // 4
        self.covariance_bytes = sum(map(self._bytes, layers))
        widths = np.sort([len(layer.outputs) // layer.groups for layer in layers])
        too_wide = widths[4 * np.cumsum(widths**2) > CURVATURE_BYTES]
        self.widest_curvature = too_wide.min(initial=WIDEST_CURVATURE + 1) - 1
        """A layer with more outputs gets only the diagonal of its curvature."""

    def _block_of(self, layer: Layer) -> float:
        return min(self.block, _widest_block(layer))

    def _bytes(self, layer: Layer) -> float:
        features = layer.taps * len(layer.inputs)
        return 4 * layer.groups * features * min(features, self._block_of(layer))

    def rows(self, layer: Layer, chunk: int) -> float:
        return max(1.0, self._rates[layer] * self._scales[chunk])

    def blocks(self, layer: Layer, features: np.ndarray) -> list[Tensor]:
        """The indices of `features`, a mask of (taps, channels), divided by channel into blocks."""
        numbers = np.arange(features.size).reshape(features.shape)
        channels = np.flatnonzero(features.any(0))
        count = min(math.ceil(features.sum() / self._block_of(layer)), len(channels))
        parts = np.array_split(channels, count) if count else []
        device = layer.weight.constant.device  # type: ignore[union-attr]
        return [torch.tensor(numbers[:, part][features[:, part]], device=device) for part in parts]


def _widest_block(layer: Layer) -> float:
    is_junction = len(layer.sources) > 1
    return max(JUNCTION_BLOCK, BLOCK_PER_OUTPUT * len(layer.outputs)) if is_junction else math.inf


def _held_bytes(tape: Tape) -> np.ndarray:
    """What a replay holds at each operation: all that is still to be read."""
    changes = np.zeros(len(tape.ops) + 1)
    values = {value for op in tape.ops for value in op.activations}
    for value in values:
        size = 4 * math.prod(value.shape)
        changes[value.producer.index if value.producer else 0] += size
        changes[value.consumers[-1].index + 1] -= size
    return changes.cumsum()[:-1]
