"""Endless, repeatable streams of batches from the user's data loaders."""

import copy
import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import suppress
from typing import Any, TypeGuard

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
    default_collate,
)

from densenas.errors import DenseNASError
from densenas.graph.nested import tensors
from densenas.graph.running import seeded
from densenas.tasks.base import Batch, Order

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
    with seeded(seeds.getrandbits(32), *_gpus_in_use()):
        batches = iter(altered(loader))
    for index in itertools.count():
        with seeded(seeds.getrandbits(32), *_gpus_in_use()):
            batch = next(batches, None)
        if batch is None and index == 0:
            raise DenseNASError("A data loader gave no batch. Check its size and drop_last.")
        if batch is None:
            return
        yield batch


def _gpus_in_use() -> list[torch.device]:
    """A loader may augment on one. To seed one that is not in use would start it."""
    if torch.cuda.is_initialized():
        return [torch.device("cuda", torch.cuda.current_device())]
    return [torch.device("mps")] * torch.mps.device_count()


def split(loader: Iterable[Batch]) -> tuple[Iterable[Batch], Iterable[Batch]]:
    """Loaders for the weights and for α, with no sample in common."""
    if isinstance(loader, Sequence) and len(loader) > 1:
        weights, alpha = _partition(len(loader))
        return [loader[i] for i in sorted(weights)], [loader[i] for i in sorted(alpha)]
    if _can_resample(loader):
        drawn = _drawable(loader)
        first, other = ({drawn[i] for i in part} for part in _partition(len(drawn)))
        sampler = loader.sampler
        return _resampled(loader, _Only(sampler, first)), _resampled(loader, _Only(sampler, other))
    raise DenseNASError(
        "A search trains α on samples of its own, and this training loader cannot be split. "
        "Pass them as Task(..., alpha=loader)."
    )


def each_once(loader: Iterable[Batch], seed: int) -> Iterable[Batch]:
    """Every sample that `loader` can draw, once and in random order, as far as it lets us."""
    shuffled = random.Random(seed).sample
    if isinstance(loader, Sequence):
        return shuffled(loader, len(loader))
    if _can_resample(loader):
        indices = _drawable(loader)
        return _resampled(loader, shuffled(indices, len(indices)), drop_last=False)
    return loader


def mixed(loader: Iterable[Batch], seed: int) -> Iterable[Batch]:
    """As `each_once`, for a loader with a `batch_sampler` or with no batch size too."""
    if _can_resample(loader) or not (isinstance(loader, DataLoader) and known_length(loader)):
        return each_once(loader, seed)
    shuffled = random.Random(seed).sample
    if loader.batch_sampler is None:
        with seeded(0):
            return altered(loader, sampler=shuffled(keys := list(loader.sampler), len(keys)))
    # In pairs out of its own batches, since `collate_fn` may need samples of one size.
    seen, pairs = set[Any](), []
    with seeded(0):
        for batch in itertools.islice(loader.batch_sampler, len(loader)):
            new = [key for key in dict.fromkeys(map(_plain, batch)) if key not in seen]
            seen.update(new)
            pairs += [new[at : at + 2] for at in range(0, len(new), 2)]
    return altered(loader, batch_sampler=shuffled(pairs, len(pairs)))


def order_of(loader: Iterable[Batch]) -> Order:
    """That of `mixed(loader)`."""
    if isinstance(loader, DataLoader) and known_length(loader) and loader.batch_sampler is not None:
        return "shuffled"
    return "stored" if isinstance(loader, list | tuple) else "stream"


def _drawable(loader: DataLoader[Any]) -> list[Any]:
    """A sampler may draw from only a part of its dataset. An unknown one shows it in an epoch."""
    sampler: Any = loader.sampler
    if type(sampler) is RandomSampler:
        return list(range(len(sampler.data_source)))
    if type(sampler) is WeightedRandomSampler:
        return sampler.weights.nonzero()[:, 0].tolist()
    with seeded(0):
        return sorted(set(map(_plain, itertools.islice(sampler, len(sampler)))))


def _plain(key: Any) -> Any:
    return key.item() if hasattr(key, "item") else key


def shuffles(loader: Iterable[Batch]) -> bool:
    kinds = RandomSampler, SubsetRandomSampler, WeightedRandomSampler
    return isinstance(getattr(loader, "sampler", None), kinds)


def _can_resample(loader: Iterable[Batch]) -> TypeGuard[DataLoader[Any]]:
    return isinstance(loader, DataLoader) and bool(known_length(loader) and loader.batch_size)


def known_length(loader: Iterable[Batch]) -> int | None:
    streams = isinstance(getattr(loader, "dataset", None), IterableDataset)
    with suppress(TypeError):  # a sampler need not have a length
        return len(loader) if isinstance(loader, Sized) and not streams else None
    return None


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
        indices = [int(index) for index in self.whole if int(index) in self.allowed]
        return itertools.islice(itertools.cycle(indices), len(self))


def _resampled(loader: DataLoader[Any], sampler: Any, drop_last: bool = True) -> Iterable[Batch]:
    size = loader.batch_size or 1
    batches = BatchSampler(sampler, size, drop_last and len(sampler) > size)
    return altered(loader, sampler=sampler, batch_sampler=batches, generator=None)


def altered(loader: Iterable[Batch], **attributes: Any) -> Iterable[Batch]:
    """A copy of a `DataLoader`, with an iterator and workers of its own.

    Persistent workers would be shared by all who read the loader, and keep their first seeds.
    """
    if not isinstance(loader, DataLoader):
        return loader
    twin = copy.copy(loader)
    vars(twin).update(attributes, persistent_workers=False, _iterator=None)
    if not twin.num_workers:
        vars(twin).update(timeout=0, prefetch_factor=None)
    return twin


def batch_axis(loader: Iterable[Batch], inputs: Callable[[Batch], Any]) -> int | None:
    """0, or 1 if the `inputs` are sequence-first. None where their shapes do not tell."""

    def shape(batch: Batch) -> tuple[int, ...]:
        return next((x.shape for x in tensors(inputs(batch)).values() if x.ndim), ())

    if _can_resample(loader) and loader.collate_fn is default_collate:
        return 0
    if _can_resample(loader):
        repeats = [_drawable(loader)[:1] * count for count in (2, 3)]
        shapes = list(map(shape, epoch(altered(loader, batch_sampler=repeats), 0, 0)))
        return int([s[1:2] for s in shapes] == [(2,), (3,)] != [s[:1] for s in shapes])
    shapes = list(map(shape, loader)) if isinstance(loader, Sequence) else []
    if len({s[:1] for s in shapes}) > 1:
        return 0
    for batch, sides in zip(loader if shapes else (), shapes, strict=True):
        labels = {len(x) for x in tensors(batch).values() if x.ndim == 1}
        if len(set(sides[:2])) == 2 and len(matching := labels & set(sides[:2])) == 1:
            return sides.index(matching.pop())
    # Batches are equal but for a short last one, whereas lengths vary at random.
    is_short = len(set(shapes[:-1])) == 1 and shapes[-1][1:2] < shapes[0][1:2]
    return 1 if is_short else None
