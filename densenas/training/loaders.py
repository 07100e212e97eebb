"""Endless, repeatable streams of batches from the user's data loaders."""

import itertools
import random
from collections.abc import Iterable, Iterator, Sequence, Sized
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from densenas.errors import DenseNASError
from densenas.training.devices import seeded
from densenas.training.task import Batch, batch_size

ALPHA_SHARE = 0.25


def stream(loader: Iterable[Batch], seed: int, start: int = 0) -> Iterator[Batch]:
    """Epoch after epoch, from batch `start`. Shuffling and augmentation follow from `seed`."""
    length = known_length(loader)
    first_epoch, skip = divmod(start, length) if length else (0, start)
    batches = itertools.chain.from_iterable(
        epoch(loader, seed, number) for number in itertools.count(first_epoch)
    )
    return itertools.islice(batches, skip, None)


def epoch(loader: Iterable[Batch], seed: int, number: int) -> Iterator[Batch]:
    seeds = random.Random(f"{seed}/{number}")
    sampler = getattr(loader, "sampler", None)
    for holder in (loader, sampler, getattr(sampler, "whole", None)):
        if generator := getattr(holder, "generator", None):
            generator.manual_seed(seeds.getrandbits(32))
    with _every_generator_seeded(seeds.getrandbits(32)):
        batches = iter(loader)
    for index in itertools.count():
        with _every_generator_seeded(seeds.getrandbits(32)):
            batch = next(batches, None)
        if batch is None and index == 0:
            raise DenseNASError("A data loader gave no batch. Check its size and drop_last.")
        if batch is None:
            return
        yield batch


def split(loader: Iterable[Batch]) -> tuple[Iterable[Batch], Iterable[Batch]]:
    """Loaders for the weights and for α, with no sample in common."""
    if isinstance(loader, Sequence) and len(loader) > 1:
        weights, alpha = _partition(len(loader))
        return [loader[i] for i in sorted(weights)], [loader[i] for i in sorted(alpha)]
    if isinstance(loader, DataLoader) and known_length(loader) and loader.batch_size:
        weights, alpha = _partition(len(loader.dataset))  # type: ignore[arg-type]
        return _restricted(loader, weights), _restricted(loader, alpha)
    raise DenseNASError(
        "A search trains α on samples of its own, and this training loader cannot be split. "
        "Pass them as Task(..., alpha=loader)."
    )


def known_length(loader: Iterable[Batch]) -> int | None:
    streams = isinstance(getattr(loader, "dataset", None), IterableDataset)
    return len(loader) if isinstance(loader, Sized) and not streams else None


def _partition(size: int) -> tuple[set[int], set[int]]:
    alpha = set(random.Random(0).sample(range(size), max(1, round(ALPHA_SHARE * size))))
    return set(range(size)) - alpha, alpha


class _Only:
    """The indices of another sampler that are among `allowed`."""

    def __init__(self, whole: Iterable[int], allowed: set[int]) -> None:
        self.whole, self.allowed = whole, allowed

    def __iter__(self) -> Iterator[int]:
        return (int(index) for index in self.whole if int(index) in self.allowed)


class _Unsized:
    """Hides a loader's length, which a filtered sampler does not know."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.loader, self.sampler = loader, loader.sampler

    def __iter__(self) -> Iterator[Batch]:
        # A last batch of one sample would break batch normalisation.
        for index, batch in enumerate(self.loader):
            if index == 0 or self.loader.batch_size == 1 or batch_size(batch) > 1:
                yield batch


def _restricted(loader: DataLoader[Any], allowed: set[int]) -> Iterable[Batch]:
    return _Unsized(
        DataLoader(
            loader.dataset,
            loader.batch_size,
            sampler=_Only(loader.sampler, allowed),
            num_workers=loader.num_workers,
            collate_fn=loader.collate_fn,
            pin_memory=loader.pin_memory,
            worker_init_fn=loader.worker_init_fn,
        )
    )


@contextmanager
def _every_generator_seeded(seed: int) -> Iterator[None]:
    """Datasets augment with any of these three."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        with seeded(seed):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
