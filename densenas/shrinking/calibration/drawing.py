"""Single samples out of batches: drawing distinct ones evenly, and joining them into batches."""

import heapq
import itertools
import random
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from densenas.graph.nested import leaves, map_tensors, tensors
from densenas.quality.outputs import named_inputs, real_tokens
from densenas.tasks.base import batch_size, take_samples
from densenas.tasks.fingerprints import digest_of

MOST_BYTES = 2**30
"""Fewer samples are drawn if they would take more than this."""
MOST_REPEATS = 8
"""For each sample that is wanted. Data that repeats itself more has nothing new to give."""
MIXED_SAMPLES, MIXED_BYTES = 1024, 2**28
"""The buffer in which a stream is shuffled for training."""


@dataclass(frozen=True, eq=False)
class DataRow:
    """One sample as a batch of its own, or a whole batch that cannot be divided."""

    inputs: Any
    place: tuple[int, int]
    """The number of its batch in a pass over the data, and its own in the batch."""
    shared: frozenset[int]
    """The ids of the tensors that are the same for all of that batch."""
    size: int = 1

    @classmethod
    def of(cls, batch: Any, number: int, index: int | None, copy: bool = True) -> "DataRow":
        """`index` is None for the whole batch."""
        size, whole = batch_size(batch), frozenset(map(id, tensors(batch).values()))
        if index is None:
            return cls(batch, (number, 0), whole, size)
        inputs = take_samples(batch, slice(index, index + 1))
        if copy:  # a view holds on to the whole batch
            inputs = map_tensors(lambda x: x if id(x) in whole else x.clone(), inputs)
        return cls(inputs, (number, index), whole & set(map(id, tensors(inputs).values())))

    @cached_property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in tensors(self.inputs).values())

    @cached_property
    def digest(self) -> bytes:
        """Of its content. A text is the same however far its batch padded it."""
        named = named_inputs(self.inputs, ())

        def unpadded(x: Tensor) -> Any:
            if (real := real_tokens(named, x)) is not None:
                return x[real]
            is_text = x.dtype in (torch.int32, torch.int64) and x.shape[:-1] == (1,)
            return np.trim_zeros(x[0].numpy(), "b") if is_text else x

        return digest_of([*map(unpadded, tensors(self.inputs).values())])

    @cached_property
    def form(self) -> Hashable:
        """Equal for rows that can be joined."""
        return tuple(
            (path, x.shape, x.dtype) if self._is_per_sample(x) else (path, id(x))
            for path, x in leaves(self.inputs).items()
        ) + (self.place,) * (self.size > 1)

    def _is_per_sample(self, leaf: Any) -> bool:
        return isinstance(leaf, Tensor) and id(leaf) not in self.shared and leaf.shape[:1] == (1,)

    def joined_with(self, others: Sequence["DataRow"]) -> Any:
        columns = zip(*(tensors(row.inputs).values() for row in (self, *others)), strict=True)
        joined = {id(xs[0]): torch.cat(xs) for xs in columns if self._is_per_sample(xs[0])}
        return map_tensors(lambda x: joined.get(id(x), x), self.inputs)


class Reservoir:
    """An even draw of up to `capacity` distinct samples from all the batches that it is offered.

    Each sample gets a random key, and the smallest keys stay (Vitter, 1985). Only a sample whose
    key is small enough is copied and hashed.
    """

    def __init__(self, capacity: int, divisible: bool, seed: int, copy: bool = True) -> None:
        self.capacity, self.divisible, self._copy = capacity, divisible, copy
        self.is_full, self.repeats = False, 0
        self._random = np.random.default_rng(seed % 2**63)
        self._heap: list[tuple[float, bytes, DataRow]] = []
        self._digests, self._count, self._bytes = set[bytes](), 0, 0

    def offer(self, batch: Any, number: int) -> None:
        keys = self._random.random(batch_size(batch) if self.divisible else 1)
        for index in keys.argsort()[: (1 + MOST_REPEATS) * self.capacity].tolist():
            if self.is_full and keys[index] > -self._heap[0][0]:
                return
            row = DataRow.of(batch, number, index if self.divisible else None, self._copy)
            if row.digest in self._digests:
                self.repeats += row.size
                continue
            heapq.heappush(self._heap, (-keys[index], row.digest, row))
            self._digests.add(row.digest)
            self._count, self._bytes = self._count + row.size, self._bytes + row.nbytes
            self._evict()

    def _evict(self) -> None:
        self.is_full |= self._count >= self.capacity or self._bytes >= MOST_BYTES
        while self._heap[1:]:
            row = self._heap[0][2]
            if self._count - row.size < self.capacity and self._bytes - row.nbytes < MOST_BYTES:
                return
            heapq.heappop(self._heap)
            self._digests.remove(row.digest)
            self._count, self._bytes = self._count - row.size, self._bytes - row.nbytes

    def rows(self) -> list[DataRow]:
        """In random order."""
        return [row for *_, row in sorted(self._heap, reverse=True)]


@dataclass(frozen=True)
class JoinedOnDemand(Sequence[Any]):
    """Each is joined when it is asked for, so that the samples are in memory only once."""

    groups: list[list[DataRow]]

    def __len__(self) -> int:
        return len(self.groups)

    def __getitem__(self, at: Any) -> Any:
        if isinstance(at, slice):
            return JoinedOnDemand(self.groups[at])
        return self.groups[at][0].joined_with(self.groups[at][1:])


def grouped(rows: Iterable[DataRow], most: int) -> list[list[DataRow]]:
    """Batches of at most `most` samples, and of nearly equal size where the shapes allow."""
    groups: dict[Hashable, list[DataRow]] = defaultdict(list)
    for row in rows:
        groups[row.form].append(row)
    batches = []
    for group in groups.values():
        ends = np.linspace(0, len(group), -(-len(group) // most) + 1).astype(int).tolist()
        batches += [group[a:b] for a, b in itertools.pairwise(ends)]
    return batches


def mixed_batches(rows: Iterable[DataRow], size: int, chance: random.Random) -> Iterator[Any]:
    """Batches of up to `size` from a stream of rows, which is shuffled in a buffer."""
    buffer, held = list[DataRow](), 0
    for row in itertools.chain(rows, [None]):
        if row is not None:
            buffer.append(row)
            held += row.nbytes
        while buffer and (row is None or len(buffer) >= MIXED_SAMPLES or held >= MIXED_BYTES):
            form = chance.choice(buffer).form
            alike = [other for other in buffer if other.form == form]
            first, *others = taken = chance.sample(alike, min(size, len(alike)))
            buffer = [other for other in buffer if other not in taken]
            held -= sum(other.nbytes for other in taken)
            yield first.joined_with(others)
