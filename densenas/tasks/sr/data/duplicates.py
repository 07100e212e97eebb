"""Knowing copies of one picture by how they look, whatever their names, sizes and encodings."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from densenas.tasks.sr.data.pairs import Pair
from densenas.tasks.sr.data.thumbnails import patterns

_ALIKE = 0.995
"""Thumbnails that correlate this well show one picture."""

_ROWS_AT_ONCE = 512


def by_picture(pairs: Sequence[Pair]) -> list[list[Pair]]:
    """Groups the copies of each picture, in an order that depends on content alone."""
    if not pairs:
        return []
    pairs = sorted(pairs, key=lambda pair: pair.content)
    labels = _alike(patterns([pair.thumbnail for pair in pairs]))
    # Flat pictures correlate with nothing, not even a copy.
    same = np.flatnonzero([a.digest == b.digest for a, b in pairwise(pairs)])
    pictures: dict[int, list[Pair]] = {}
    for label, pair in zip(_joined(labels, same, same + 1), pairs, strict=True):
        pictures.setdefault(label, []).append(pair)
    return list(pictures.values())


def reduced_copies(pairs: Sequence[Pair]) -> set[Pair]:
    """Those that show the same picture as another, at little more than half its size or less."""
    reduced = set()
    for copies in by_picture(pairs):
        largest = max(copies, key=lambda pair: pair.large.size)
        reduced |= {pair for pair in copies if pair.large.size < 0.3 * largest.large.size}
    return reduced


def _alike(looks: np.ndarray) -> np.ndarray:
    """A label for each row, shared by all that a chain of likeness connects.

    The frames of a video are each like thousands of others, so such pairs are never listed:
    rows that are known to belong together are merged into one first.
    """
    labels = np.arange(len(looks))
    for first in range(0, len(looks), _ROWS_AT_ONCE):
        alike = looks[first : first + _ROWS_AT_ONCE] @ looks[first:].T > _ALIKE
        groups = _joined(np.arange(len(alike)), *np.nonzero(alike[:, : len(alike)]))
        members = [np.flatnonzero(groups == group) for group in range(groups.max() + 1)]
        group, column = np.nonzero([alike[rows].any(axis=0) for rows in members])
        leaders = np.array([rows[0] for rows in members])
        labels = _joined(labels, first + leaders[group], first + column)
    return labels


def _joined(labels: np.ndarray, these: np.ndarray, those: np.ndarray) -> np.ndarray:
    """New labels from 0, shared by each of `these` with its counterpart in `those`."""
    from scipy import sparse
    from scipy.sparse.csgraph import connected_components

    links = np.ones(len(these)), (labels[these], labels[those])
    return connected_components(sparse.coo_array(links, (len(labels),) * 2), False)[1][labels]
