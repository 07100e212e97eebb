"""Knowing copies of one picture by how they look, whatever their names, sizes and encodings."""

from collections.abc import Sequence

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from densenas.tasks.sr.pairs import Pair
from densenas.tasks.sr.thumbnails import patterns

_ALIKE = 0.995
"""Thumbnails that correlate this well show one picture."""

_ROWS_AT_ONCE = 512


def by_picture(pairs: Sequence[Pair]) -> list[list[Pair]]:
    """Groups the copies of each picture, in an order that depends on content alone."""
    if not pairs:
        return []
    pairs = sorted(pairs, key=lambda pair: pair.content)
    looks = patterns([pair.thumbnail for pair in pairs])
    pictures = DisjointSet(range(len(pairs)))
    for first in range(0, len(pairs), _ROWS_AT_ONCE):
        for row, column in np.argwhere(looks[first : first + _ROWS_AT_ONCE] @ looks.T > _ALIKE):
            pictures.merge(first + row, column)
    for number in range(1, len(pairs)):  # Flat pictures correlate with nothing, not even a copy.
        if pairs[number].digest == pairs[number - 1].digest:
            pictures.merge(number, number - 1)
    return [[pairs[n] for n in group] for group in sorted(map(sorted, pictures.subsets()))]


def reduced_copies(pairs: Sequence[Pair]) -> set[Pair]:
    """Those that show the same picture as another, at little more than half its size or less."""
    reduced = set()
    for copies in by_picture(pairs):
        largest = max(copies, key=lambda pair: pair.large.size)
        reduced |= {pair for pair in copies if pair.large.size < 0.3 * largest.large.size}
    return reduced
