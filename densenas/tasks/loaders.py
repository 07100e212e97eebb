"""Endless, repeatable streams of batches from the user's data loaders."""

import itertools
import random
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any, TypeGuard

from torch.utils.data import DataLoader, IterableDataset, RandomSampler, SequentialSampler

from densenas.errors import DenseNASError
from densenas.graph.running import seeded
from densenas.tasks.base import Batch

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
    with seeded(seeds.getrandbits(32)):
        batches = iter(loader)
    for index in itertools.count():
        with seeded(seeds.getrandbits(32)):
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
    if _can_resample(loader):
        drawn = _drawable(loader)
        own, other = ({drawn[i] for i in part} for part in _partition(len(drawn)))
        sampler = loader.sampler
        return _resampled(loader, _Only(sampler, own)), _resampled(loader, _Only(sampler, other))
    raise DenseNASError(
        "A search trains α on samples of its own, and this training loader cannot be split. "
        "Pass them as Task(..., alpha=loader)."
    )


def mixed(loader: Iterable[Batch]) -> Iterable[Batch]:
    """In random order, if `loader` has a fixed one, which may go class by class."""
    if isinstance(loader, Sequence):
        return random.Random(0).sample(loader, len(loader))
    if _can_resample(loader) and isinstance(loader.sampler, SequentialSampler):
        return _resampled(loader, RandomSampler(loader.sampler))
    return loader


def each_once(loader: Iterable[Batch], seed: int) -> Iterable[Batch]:
    """Every sample that `loader` can draw, once and in random order, as far as it lets us."""
    shuffled = random.Random(seed).sample
    if isinstance(loader, Sequence):
        return shuffled(loader, len(loader))
    if _can_resample(loader):
        indices = _drawable(loader)
        return _resampled(loader, shuffled(indices, len(indices)), drop_last=False)
    return loader


def _drawable(loader: DataLoader[Any]) -> list[int]:
    """A sampler may draw from only a part of its dataset."""
    sampler: Any = loader.sampler
    every = range(len(loader.dataset))  # type: ignore[arg-type]
    listed = sampler if isinstance(sampler, Sequence) else getattr(sampler, "indices", every)
    return sorted({int(index) for index in listed})


def _can_resample(loader: Iterable[Batch]) -> TypeGuard[DataLoader[Any]]:
    return isinstance(loader, DataLoader) and bool(known_length(loader) and loader.batch_size)


def known_length(loader: Iterable[Batch]) -> int | None:
    streams = isinstance(getattr(loader, "dataset", None), IterableDataset)
    return len(loader) if isinstance(loader, Sized) and not streams else None


def _partition(size: int) -> tuple[set[int], set[int]]:
    alpha = set(random.Random(0).sample(range(size), max(1, round(ALPHA_SHARE * size))))
    return set(range(size)) - alpha, alpha


class _Only:
    """The indices of another sampler that are among `allowed`, as many in each epoch."""

    def __init__(self, whole: Iterable[int], allowed: set[int]) -> None:
        self.whole, self.allowed = whole, allowed

    def __len__(self) -> int:
        return len(self.allowed)

    def __iter__(self) -> Iterator[int]:
        own = [int(index) for index in self.whole if int(index) in self.allowed]
        return itertools.islice(itertools.cycle(own), len(self))


def _resampled(loader: DataLoader[Any], sampler: Any, drop_last: bool = True) -> Iterable[Batch]:
    return DataLoader(
        loader.dataset,
        loader.batch_size,
        sampler=sampler,
        # A last batch of one sample would break batch normalisation.
        drop_last=drop_last and len(sampler) > (loader.batch_size or 0),
        num_workers=loader.num_workers,
        collate_fn=loader.collate_fn,
        pin_memory=loader.pin_memory,
        worker_init_fn=loader.worker_init_fn,
    )
