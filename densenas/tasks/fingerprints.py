"""Identifies the data of the user's loaders by its content."""

import hashlib
from collections.abc import Collection, Iterable, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from densenas.graph.nested import leaves, tensors, tree_leaves
from densenas.tasks import loaders
from densenas.tasks.base import Batch, batch_size, items

FIRST_BATCHES = 16
STREAM_BATCHES = 1000
"""A loader with no length may be endless, so only this much of it is read."""
TRIAL_SAMPLES = 200
"""Reading this many again finds an augmentation that changes one sample in twenty."""


def fingerprint(sources: Iterable[Iterable[Batch]], keys: Collection[Any]) -> str:
    """A digest of the first batches, which is all that format 1 stored, and one of every sample.

    The second covers the items `keys` of each batch. Neither covers an item that differs from one
    reading to the next, as when a transform has a random generator of its own.
    """
    first, whole = hashlib.sha256(), hashlib.sha256()
    for loader in sources:
        length, unsteady = loaders.known_length(loader), _unsteady_items(loader)
        first.update(str(length).encode())
        for batch in () if unsteady else islice(loaders.epoch(loader, 0, 0), FIRST_BATCHES):
            for leaf in tree_leaves(batch):
                if isinstance(leaf, Tensor):
                    first.update(leaf.detach().cpu().double().numpy().tobytes())
        steady = [key for key in keys if key not in unsteady]
        every = loaders.epoch(loaders.each_once(loader, 0), 0, 0) if steady else ()
        for batch in islice(every, None if length else STREAM_BATCHES):
            whole.update(digest_of([items(batch)[key] for key in steady]))
    return f"{first.hexdigest()[:16]}-{whole.hexdigest()[:16]}"


def moments(inputs: Iterable[tuple[Any, ...]], axis: int) -> list[list[float]]:
    """The mean and deviation of each floating tensor, over the first samples of `inputs`."""
    sums: dict[Any, Tensor] = {}
    samples = 0
    for batch in inputs:
        for path, tensor in tensors(tuple(batch)).items():
            if tensor.is_floating_point() and tensor.numel():
                x = tensor.detach().cpu().to_dense().as_subclass(Tensor).double()
                powers = torch.stack([x.nan_to_num(0, 0, 0).pow(n).sum() for n in range(3)])
                sums[path] = sums.get(path, 0) + powers
        samples += max(1, batch_size(batch, axis))
        if samples >= TRIAL_SAMPLES:
            break
    means = [(total[1:] / total[0]).tolist() for total in sums.values()]
    return [[mean, max(0, square - mean**2) ** 0.5] for mean, square in means]


def _unsteady_items(loader: Iterable[Batch]) -> set[Any]:
    if isinstance(loader, Sequence):
        return set()
    # A forked worker starts from the same copy of a generator each time, which would hide it.
    needs_workers = getattr(loader, "num_workers", 0) and getattr(loader, "worker_init_fn", None)
    loader = loader if needs_workers else loaders.altered(loader, num_workers=0)
    seen: dict[tuple[int, Any], bytes] = {}
    unsteady, samples = set(), 0
    while samples < TRIAL_SAMPLES:
        again = bool(seen)
        for number, batch in enumerate(islice(loaders.epoch(loader, 0, 0), FIRST_BATCHES)):
            for key, item in items(batch).items():
                digest = digest_of(item)
                if seen.setdefault((number, key), digest) != digest:
                    unsteady.add(key)
            samples += batch_size(batch) * again
        if again and needs_workers:  # they take long to start
            break
    return unsteady


def digest_of(value: Any) -> bytes:
    digest = hashlib.sha256()
    for leaf in leaves(value).values():
        if isinstance(leaf, Tensor):
            plain = leaf.detach().cpu().to_dense().as_subclass(Tensor)
            digest.update(plain.flatten().contiguous().view(torch.uint8).numpy().tobytes())
        elif isinstance(leaf, np.ndarray | np.generic):
            digest.update(leaf.tobytes())
        elif isinstance(leaf, str | bytes | int | float):
            digest.update(repr(leaf).encode())
    return digest.digest()
