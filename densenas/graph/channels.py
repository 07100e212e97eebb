"""Finds which channels must go together.

Each index of each dimension that might shrink has a label. The rule of an operation ties labels
that must share a fate, and pins those that must stay. A *unit* is a class of tied labels: a
channel with its norms and its partners in sums, an attention head, or a group of a GroupNorm.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from densenas.graph.tape import Op, Value

Labels = np.ndarray | None
"""A label for each index of one dimension, or None if its size is fixed."""

PINNED = 0
"""The unit of every label that must stay."""
OUTPUT = "it has the width of the model's output"


@dataclass(frozen=True)
class SizeArgument:
    """An argument that must equal the number of `labels` that are kept."""

    op: Op
    argument: Any
    labels: np.ndarray


@dataclass
class _Product:
    """A dimension that is also seen as several, of which only one can shrink."""

    whole: np.ndarray
    factors: list[np.ndarray]
    op: Op


@dataclass
class Channels:
    """The labels of the values of one or more tapes, and what is known of them."""

    count: int = 0
    sizes: list[SizeArgument] = field(default_factory=list)
    normalised: dict[Op, int] = field(default_factory=dict)
    """Operations that take statistics over a labelled dimension, and that dimension."""
    heads: list[np.ndarray] = field(default_factory=list)
    inputs: dict[Op, np.ndarray] = field(default_factory=dict)
    """For each call of a weight, the labels of the channels that one group of it reads."""
    multi_adds: dict[Op, int] = field(default_factory=dict)
    """For products of two activations."""
    _dims: dict[Value | str, list[Labels]] = field(default_factory=dict)
    _ties: list[np.ndarray] = field(default_factory=list)
    _pins: list[tuple[np.ndarray, str]] = field(default_factory=list)
    _products: list[_Product] = field(default_factory=list)

    def new(self, size: int) -> np.ndarray:
        self.count += size
        return np.arange(self.count - size, self.count)

    def of(self, value: Value) -> list[Labels]:
        """A parameter or a buffer has labels of its own, the same on every tape."""
        key = value.name or value
        if key not in self._dims:
            is_held = value.name is not None and value.floating
            self._dims[key] = [self.new(n) if is_held and n > 1 else None for n in value.shape]
        return list(self._dims[key])

    def set(self, value: Value, dims: Sequence[Labels]) -> None:
        assert all(a is None or len(a) == n for a, n in zip(dims, value.shape, strict=True))
        self._dims[value] = list(dims)

    def labelled(self, value: Value, dim: int, reason: str) -> np.ndarray:
        """The labels of a dimension. If it has none, new ones that are pinned for `reason`."""
        labels = self.of(value)[dim]
        if labels is None:
            self.pin(labels := self.new(value.shape[dim]), reason)
        return labels

    def tie(self, op: Op, *each: Labels) -> Labels:
        """Ties dimensions of one size index by index, and gives the labels of the first."""
        present = [labels for labels in each if labels is not None]
        if present and len(present) < len(each):
            self.pin(present[0], f"{op} pairs it with something of a fixed width")
        self._ties += [np.stack([present[0], other]) for other in present[1:]]
        return present[0] if present else None

    def pin(self, labels: Labels, reason: str) -> None:
        if labels is not None:
            self._pins.append((labels, reason))

    def pin_all(self, value: Value, reason: str) -> None:
        for labels in self.of(value):
            self.pin(labels, reason)

    def factorise(self, op: Op, whole: np.ndarray, factors: Sequence[np.ndarray]) -> None:
        """`whole` runs through all combinations of `factors`, the last fastest."""
        assert len(whole) == math.prod(map(len, factors))
        self._products.append(_Product(whole, list(factors), op))

    def hold(self, op: Op, argument: Any, labels: Labels) -> None:
        if labels is not None:
            self.sizes.append(SizeArgument(op, argument, labels))

    def resolve(self) -> tuple[np.ndarray, dict[int, str]]:
        """The class of each label, and for each pinned class the output or the first reason."""
        chosen: list[np.ndarray] = []
        while self._products:
            classes, pinned = self._classes()
            shrinking = np.zeros(self.count, bool)
            shrinking[classes[np.concatenate([np.arange(0), *chosen])]] = True
            waiting = self._products
            options = []
            for product in waiting:
                free = [f for f in product.factors if not pinned[classes[f]].all()]
                options.append([f for f in free if shrinking[classes[f]].any()] or free)
            # Where there is a choice, wait: what is settled meanwhile may decide it.
            forced = any(len(free) < 2 for free in options)
            self._products = []
            for product, free in zip(waiting, options, strict=True):
                if forced and len(free) > 1:
                    self._products.append(product)
                else:
                    chosen.append(self._settle(product, max(free or product.factors, key=len)))
        classes, _ = self._classes()
        reasons: dict[int, str] = {}
        for labels, reason in sorted(self._pins, key=lambda pin: pin[1] != OUTPUT)[::-1]:
            reasons |= dict.fromkeys(np.unique(classes[labels]).tolist(), reason)
        return classes, reasons

    def _settle(self, product: _Product, shrinks: np.ndarray) -> np.ndarray:
        sizes = [len(factor) for factor in product.factors]
        at = next(i for i, factor in enumerate(product.factors) if factor is shrinks)
        spread = shrinks.reshape([-1 if i == at else 1 for i in range(len(sizes))])
        self.tie(product.op, product.whole, np.broadcast_to(spread, sizes).flatten())
        for factor in product.factors:
            if factor is not shrinks:
                self.pin(factor, f"{product.op} divides it into equal parts")
        return shrinks

    def _classes(self) -> tuple[np.ndarray, np.ndarray]:
        """The class of each label, and whether each class is pinned."""
        pairs = np.concatenate([np.zeros((2, 0), int), *self._ties], 1)
        graph = coo_array((np.ones(pairs.shape[1], bool), pairs), (self.count, self.count))
        classes = connected_components(graph, directed=False)[1]
        pinned = np.zeros(self.count, bool)
        for labels, _ in self._pins:
            pinned[classes[labels]] = True
        return classes, pinned
