"""Gives each channel a scale and an offset of its own, folded into its writers and its readers.

A tensor of 8 bits has one step for all channels, so narrow ones get few levels, and so do the
faint sources of a concatenation. A channel x becomes (x − offset) / s. That moves range from the
activations to the weights that read them, as in cross-layer equalisation (Nagel et al., 2019) and
SmoothQuant (Xiao et al., 2023), so the scales s (C,) minimise the rounding noise of both:

    Σ tensors  (range of x / s)² / 255² · Σ channels  s² · importance
  + Σ rows of weights  (max |w · s|)² / levels² · Σ channels  variance / s² · the row's importance

This is convex in log s. A channel's importance is what an error in it adds to the layers that read
it, relative to the variance of their outputs.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from densenas.deploy.flat_model import Feed
from densenas.deploy.rewrites.channel_groups import PINNED, RECTIFIERS, ChannelGroups
from densenas.deploy.rewrites.editing import (
    constant,
    insert,
    observed,
    operands,
    replace,
    set_input,
    shape,
    sole_reader,
    tidy,
)
from densenas.deploy.rewrites.weighted_nodes import WeightedNode

POWER = 8
"""A maximum is taken as this norm. It is smooth, and leaves room for what other data may bring."""

STEPS, RATE = 40, 0.3
"""Of Adam on log s, with a rate that falls to zero: enough for a factor of 400 either way."""

FAINTEST, UNSEEN = 1e-2, 6.0
"""A channel is believed to add at least this share of what the strongest adds to the readers, or
UNSEEN / √n after only n values: one that is silent here may speak on other data. Without the
second, rare pictures are clipped in DenseNet-121's last block."""

EXTRA_NODE_GAIN = 2.0
"""A product that exists only to rescale costs time, so it must cut the noise by this factor."""


class Spread(NamedTuple):
    """Of each channel of a tensor."""

    low: Tensor
    high: Tensor
    variance: Tensor
    values: int
    """How many were seen."""


def rescale(model: ir.Model, feeds: Iterable[Feed], weight_levels: int) -> None:
    """In place. Weights will be rounded to ±`weight_levels`."""
    extra = _with_extra_gains(model.graph)
    groups = ChannelGroups(model.graph)
    if not groups.layers:
        return
    spreads = _spreads(model, groups, feeds)
    offset = _offsets(groups, spreads)
    noise = _Noise(model.graph, groups, spreads, offset, weight_levels)
    scale = noise.best_scale()
    gains = dict(zip(noise.tensors, noise(torch.ones_like(scale)) / noise(scale), strict=True))
    idle = [x for x in extra if not gains.get(x, 0) > EXTRA_NODE_GAIN]
    for x in idle:
        scale[groups.of[x].numbers] = 1
    fold(groups, scale.numpy(), offset.numpy())
    for x in idle:
        replace(x, extra[x])
    tidy(model)


def fold(groups: ChannelGroups, scale: np.ndarray, offset: np.ndarray) -> None:
    """Changes the constants so that each channel holds (x − offset) / scale."""
    scale, offset = scale.astype(np.float32), offset.astype(np.float32)
    for layer in groups.layers:
        read, written = groups.read_by(layer), groups.of[layer.output].numbers
        bias = layer.bias + layer.response(offset[read]) - offset[written]
        if (scale[read] != 1).any() or (scale[written] != 1).any():
            weight = layer.weight * scale[read].reshape(layer.groups, 1, -1, 1)
            layer.weight = weight / scale[written].reshape(layer.groups, -1, 1, 1)
        layer.bias = bias / scale[written]
    for node in groups.gains:
        written = groups.of[node.outputs[0]].numbers
        for index, shift in zip(range(1, len(node.inputs)), (0, offset[written]), strict=False):
            vector = np.asarray(constant(node.inputs[index]))
            set_input(node, index, (vector - shift) / scale[written])
    for node in groups.offsets:
        axis, numbers = groups.of[node.outputs[0]]
        for index, term in enumerate(map(constant, node.inputs)):
            if term is not None and (scale[numbers] != 1).any():
                set_input(node, index, term / scale[numbers].reshape(-1, *[1] * (-1 - axis)))


class _Noise:
    """The sum above, for each of `tensors` with the weights that read it."""

    def __init__(
        self,
        graph: ir.Graph,
        groups: ChannelGroups,
        spreads: dict[ir.Value, Spread],
        offset: Tensor,
        weight_levels: int,
    ) -> None:
        importance, rows = _importances(graph, groups, spreads)
        read = {layer.input for layer in groups.layers}
        # Between linear layers only what they read is rounded, and before a ReLU nothing is.
        self.tensors = [
            x
            for x, (axis, numbers) in groups.of.items()
            if numbers.any() and x in importance and (x in read or axis != -1)
            if not sole_reader(x, "Relu")
        ]
        self.count, columns = groups.count, [torch.zeros(5, 0, dtype=torch.float64)]
        for place, x in enumerate(self.tensors):
            numbers, weight = torch.from_numpy(groups.of[x].numbers), importance[x].sqrt()
            high, low = spreads[x].high - offset[numbers], offset[numbers] - spreads[x].low
            reach = high.maximum(low)
            faintest = max(FAINTEST, UNSEEN / spreads[x].values ** 0.5)
            floor = (faintest * (reach * weight).max() / (weight + 1e-30)).minimum(reach.max())
            parts = torch.full_like(high, place), numbers, high.maximum(floor), low, importance[x]
            columns.append(torch.stack([part.double() for part in parts]))
        places, numbers, self._high, self._low, self._importance = torch.cat(columns, 1)
        self._places, self._numbers = places.long(), numbers.long()
        self._weights = []
        for layer in groups.layers:
            # A depthwise kernel's step for each output takes up any factor.
            if layer.input in self.tensors and not layer.is_depthwise:
                largest = torch.tensor(layer.weight).abs().amax(-1)
                peaks = largest.amax(-1, keepdim=True) + 1e-30
                share = rows[layer].view_as(peaks) * (peaks / weight_levels) ** 2
                variance = spreads[layer.input].variance * layer.weight.shape[-1]
                powers = (largest / peaks).clamp(min=1e-3) ** POWER
                place, read_numbers = self.tensors.index(layer.input), groups.read_by(layer)
                self._weights.append((place, read_numbers, powers, share, variance))

    def __call__(self, scale: Tensor) -> Tensor:
        def summed(values: Tensor) -> Tensor:
            return values.new_zeros(len(self.tensors)).index_add(0, self._places, values)

        def peak(values: Tensor) -> Tensor:
            return (summed(values.clamp(min=0) ** POWER) + 1e-200) ** (1 / POWER)

        spread_out = scale[self._numbers]
        steps = (peak(self._high / spread_out) + peak(self._low / spread_out)) / 255
        noise = list(steps**2 * summed(self._importance * spread_out**2))
        for place, numbers, powers, share, variance in self._weights:
            read = scale[numbers].view(len(powers), -1, 1)
            read = read / read.detach().max()
            sums = powers @ (read.clamp(min=1e-2) ** POWER).float()
            squared_peaks = (sums + 1e-30) ** (2 / POWER)
            power = (variance.view_as(read) / read**2).sum(1, keepdim=True)
            noise[place] = noise[place] + (share * squared_peaks * power).sum()
        return torch.stack(noise) if noise else steps

    @torch.enable_grad()
    def best_scale(self) -> Tensor:
        """It starts with each channel as wide as the widest beside it."""
        reach = self._high.maximum(self._low) + 1e-30
        widest = reach.new_zeros(len(self.tensors)).scatter_reduce(0, self._places, reach, "amax")
        shares = (reach / widest[self._places]).log()
        logs = reach.new_zeros(self.count).scatter_reduce(0, self._numbers, shares, "amin")
        logs.requires_grad_()
        free = torch.arange(self.count) != PINNED
        optimiser = torch.optim.Adam([logs], betas=(0.6, 0.8), eps=1e-20)
        for step in range(STEPS if self.tensors else 0):
            optimiser.param_groups[0]["lr"] = RATE * (1 - step / STEPS)
            optimiser.zero_grad()
            self((logs * free).exp()).sum().backward()
            optimiser.step()
        return (logs.detach() * free).exp().nan_to_num(1)


def _with_extra_gains(graph: ir.Graph) -> dict[ir.Value, ir.Value]:
    """Products with 1 before linear layers whose inputs are pinned, each with its input."""
    groups, extra = ChannelGroups(graph), dict[ir.Value, ir.Value]()
    for layer in groups.layers:
        if not layer.is_convolution and len(read := groups.read_by(layer)) > 1 and not read.any():
            if (x := layer.input) not in extra:
                extra[x] = insert(layer.node, "Mul", x, np.ones(shape(x)[-1], np.float32))
                extra[x].type, extra[x].meta["shape"] = x.type, shape(x)
            set_input(layer.node, 0, extra[x])
    return {product: x for x, product in extra.items()}


def _spreads(
    model: ir.Model, groups: ChannelGroups, feeds: Iterable[Feed]
) -> dict[ir.Value, Spread]:
    axes = {x: axis for x, (axis, numbers) in groups.of.items() if numbers.any()}
    axes |= {layer.output: layer.axis for layer in groups.layers}
    runs, counts = defaultdict(list), Counter[ir.Value]()
    for arrays in observed(model, axes, feeds):
        for value, array in arrays.items():
            x = torch.from_numpy(array).movedim(axes[value], 0)
            if x.numel():
                x = x.reshape(len(x), -1)
                counts[value] += x.shape[1]
                squares = torch.linalg.vector_norm(x, dim=1) ** 2 / x.shape[1]
                runs[value].append(torch.stack([x.amin(1), x.amax(1), x.mean(1), squares]))
    spreads = {}
    for value, each in runs.items():
        lows, highs, means, squares = torch.stack(each, 1).double()
        variance = (squares.mean(0) - means.mean(0) ** 2).clamp(min=0)
        spreads[value] = Spread(lows.amin(0), highs.amax(0), variance, counts[value])
    return spreads


def _offsets(groups: ChannelGroups, spreads: dict[ir.Value, Spread]) -> Tensor:
    """The middle of each channel's range, where it may be shifted."""
    low, high = np.full(groups.count, np.inf), np.full(groups.count, -np.inf)
    for x, spread in spreads.items():
        np.minimum.at(low, groups.of[x].numbers, spread.low.numpy())
        np.maximum.at(high, groups.of[x].numbers, spread.high.numpy())
    shifted = groups.shiftable & (low <= high)
    return torch.from_numpy(np.add(low, high, out=np.zeros(groups.count), where=shifted) / 2)


def _importances(
    graph: ir.Graph, groups: ChannelGroups, spreads: dict[ir.Value, Spread]
) -> tuple[dict[ir.Value, Tensor], dict[WeightedNode, Tensor]]:
    """Of each tensor's channels, and of each layer's outputs, whose variances then sum to 1."""
    importance, rows = dict[ir.Value, Tensor](), dict[WeightedNode, Tensor]()
    layers = {layer.node: layer for layer in groups.layers}
    by_number = torch.zeros(groups.count, dtype=torch.float64)
    for node in reversed(graph):
        inputs = [x for x in operands(node) if x in spreads]
        outputs = [y for y in node.outputs if y in importance]
        if layer := layers.get(node):
            variance = spreads[layer.output].variance
            weights = importance.get(layer.output, torch.ones_like(variance))
            rows[layer] = weights / (weights @ variance + 1e-30)
            squares = torch.tensor(layer.weight).square().sum(-1)
            columns = rows[layer].view(layer.groups, 1, -1).float() @ squares
            added = {x: columns.flatten().double() for x in inputs}
        elif outputs and node not in groups.gains:
            for y in outputs:
                by_number[groups.of[y].numbers] = importance[y]
            added = {x: by_number[groups.of[x].numbers] for x in inputs}
            by_number.zero_()
            if node.op_type in RECTIFIERS:  # It passes on errors as it passes on variance.
                passed = spreads[outputs[0]].variance / (spreads[inputs[0]].variance + 1e-30)
                added[inputs[0]] *= passed.clamp(FAINTEST**1.5, 1)
        else:
            continue
        for x, more in added.items():
            if groups.of[x].numbers.any():
                importance[x] = importance.get(x, 0) + more
    return importance, rows
