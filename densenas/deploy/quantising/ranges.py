"""The range of an activation's 256 levels, chosen by the error that rounding and clipping leave."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import networkx as nx
import numpy as np
import onnx_ir as ir
from scipy.special import expit

from densenas.deploy.quantising.operators import MOVING, rounded_outputs
from densenas.deploy.rewrites.editing import activations, attribute, readers

Curve = Callable[[np.ndarray], np.ndarray]

DROPPED_BITS = 19
"""Of a float32, to give its bin. Bins are then 6% wide at any magnitude, and need no range."""

_BINS = np.arange(2 ** (32 - DROPPED_BITS), dtype=np.uint32)
CENTRES = np.nan_to_num((_BINS << DROPPED_BITS | 1 << DROPPED_BITS - 1).view(np.float32))

MOST_VALUES = 2**16
"""Of one tensor in one run go into its histogram."""

CLIPPING_WEIGHT = 8.0
"""Rounding errors cancel in the next layer's sums. Clipping errs one way, and at the peaks."""

SHRINKAGES = 0.5 ** np.arange(0, 5, 0.25)

SHARED_RANGE = 4.0
"""A source takes a concatenation's scale unless its own is this many times finer."""


class Range(NamedTuple):
    low: float
    high: float

    def grid(self) -> tuple[np.float32, int]:
        """The step, and the level that stands for zero."""
        step = max(self.high - self.low, 1e-12) / 255
        return np.float32(step), round(-self.low / step)


class Histogram:
    def __init__(self) -> None:
        self.counts = np.zeros(len(CENTRES), np.float32)
        self.low = self.high = 0.0

    def add(self, array: np.ndarray) -> None:
        values = array.ravel()
        ends = values.min(initial=self.low), values.max(initial=self.high)
        self.low, self.high = np.nan_to_num(ends, posinf=0, neginf=0).tolist()
        stride = len(values) // MOST_VALUES | 1  # Odd, so that it meets all channels.
        bins = values[::stride].view(np.uint32) >> DROPPED_BITS
        self.counts += stride * np.bincount(bins, minlength=len(CENTRES))

    def best_range(self, curve: Curve) -> Range:
        """The error is taken behind `curve`, so a tail that it flattens is clipped for free."""
        filled = np.flatnonzero(self.counts * (np.abs(CENTRES) > 1e-30))  # Zero is exact.
        values = CENTRES[filled].astype(float).clip(self.low, self.high)
        counts, exact = self.counts[filled], curve(values)
        slopes = (curve(values * 1.01) - exact) / (0.01 * values)
        lows, highs = self.low * SHRINKAGES[:, None], self.high * SHRINKAGES[:, None]
        below = np.square(curve(np.maximum(values, lows)) - exact) @ counts
        above = np.square(curve(np.minimum(values, highs)) - exact) @ counts
        rounding = ((highs.T - lows) / 255) ** 2 / 12 * (np.square(slopes) @ counts)
        errors = rounding + CLIPPING_WEIGHT * (below[:, None] + above)
        low, high = np.unravel_index(errors.argmin(), errors.shape)
        return Range(lows[low, 0], highs[high, 0])


def curve_behind(value: ir.Value) -> Curve:
    """The activation function that alone reads `value`, or else the identity."""
    nodes = sorted(readers(value), key=lambda node: node.op_type)
    kinds = " ".join(node.op_type for node in nodes)
    if kinds == "Mul Sigmoid" and nodes[1].outputs[0] not in nodes[0].inputs:
        kinds = ""
    curves: dict[str, Curve] = {
        "LeakyRelu": lambda x: np.where(x > 0, x, attribute(nodes[0], "alpha", 0.01) * x),
        "Mul Sigmoid": lambda x: x * expit(x),
        "HardSwish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    }
    return curves.get("" if value.is_graph_output() else kinds, lambda x: x)


def shared(ranges: dict[ir.Value, Range], nodes: Iterable[ir.Node]) -> dict[ir.Value, Range]:
    """With one range for the tensors between which `nodes` only move bytes."""
    links: nx.Graph = nx.Graph()
    for node in (node for node in nodes if node.op_type in MOVING):
        whole = ranges[node.outputs[0]]
        for x in activations(node):
            fits = SHARED_RANGE * np.ptp(ranges[x]) >= np.ptp(whole)
            # A ReLU is fused only into a range that starts at zero.
            if node.op_type != "Concat" or (fits and (ranges[x].low < 0 or whole.low == 0)):
                links.add_edges_from((x, y) for y in rounded_outputs(node))
    for group in nx.connected_components(links):
        lows, highs = zip(*(ranges[x] for x in group), strict=True)
        ranges = ranges | dict.fromkeys(group, Range(min(lows), max(highs)))
    return ranges
