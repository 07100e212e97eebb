"""The samples on which a network is measured, each read from the user's data once."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, IterableDataset

from densenas.errors import DenseNASError, first_line
from densenas.graph.nested import floating_tensors, leaves, map_tensors, tensors
from densenas.graph.running import MemoryFormat, NamedInputs, call, placed_like, quiet_trial
from densenas.graph.tape import results_of
from densenas.tasks import loaders
from densenas.tasks.base import BaseTask, batch_size, items, not_finite, take_samples
from densenas.tasks.distillation import inputs_of

Data = BaseTask | Iterable[Any]

MOST_BYTES = 2**30
"""Reading stops early once the samples take this much."""

HELD_OUT, MOST_HELD_OUT = 1 / 8, 128


def model_inputs(model: nn.Module, data: Data, seed: int) -> Iterator[Any]:
    """The model's arguments from each batch of one pass over `data`."""
    if isinstance(data, BaseTask):
        return (map_tensors(Tensor.clone, data.inputs(batch)) for batch in data.one_pass(seed))
    if isinstance(data, Tensor | Mapping):
        data = [data]
    if isinstance(data, Dataset) and not isinstance(data, IterableDataset):
        raise DenseNASError("A Dataset gives samples, not batches. Put it in a DataLoader.")
    if not isinstance(data, Iterable):
        raise DenseNASError(f"The data is a Task or an iterable of batches, not {data!r:.60}.")
    # The data may be sorted. Costs are counted at the first batch, so that stays first.
    if isinstance(data, Sequence):
        data = [*data[:1], *loaders.each_once(list(data[1:]), seed)]
    else:
        data = loaders.each_once(data, seed)

    def arguments(batch: Any) -> Any:
        # A stream may fill the same tensors again.
        batch = batch if isinstance(data, Sequence) else map_tensors(Tensor.clone, batch)
        own, keys = items(batch), inputs_of(model, batch)
        return NamedInputs.of((own[key] for key in keys), keys)

    return map(arguments, loaders.epoch(data, seed, 0))


class CalibrationSet:
    """Up to `samples` samples, on the CPU. `model` is in eval mode."""

    def __init__(self, model: nn.Module, inputs: Iterator[Any], samples: int) -> None:
        self.model = model
        first = next(inputs, None)
        if first is None or not tensors(first):
            raise DenseNASError("The data has no batch of torch tensors. Give a list of them.")
        self.layout: Callable[[Any], Any] = lambda inputs: inputs
        self._require_runs(first)
        self.divisible = self._is_divisible(first)
        """Whether a batch's first dimension holds samples that do not affect each other."""
        self._unread = itertools.chain([first], inputs)
        self.batches = self.read(samples)
        self.count = sum(map(batch_size, self.batches))
        self.layout = MemoryFormat(model, self.few(2))

    def read(self, samples: int) -> list[Any]:
        """The next batches of the data."""
        batches, count, held = [], 0, 0
        for batch in self._unread:
            if self.divisible:
                batch = take_samples(batch, slice(samples - count))
            batches.append(map_tensors(lambda x: x.detach().cpu(), batch))
            if (where := not_finite(batch)) and where.startswith("nan"):
                raise DenseNASError(f"The data holds a NaN: a batch has {where}.")
            count += batch_size(batch)
            held += sum(x.nbytes for x in tensors(batch).values())
            if count >= samples or held >= MOST_BYTES:
                break
        return batches

    def divided(self, batches: Iterable[Any], most: int) -> list[Any]:
        """Into batches of at most `most` samples, and of as many as fit, if they can be."""
        if not self.divisible:
            return list(batches)
        parts = []
        for batch in _joined(batches, most):
            ends = (
                np.linspace(0, size := batch_size(batch), math.ceil(size / most) + 1)
                .astype(int)
                .tolist()
            )
            parts += [take_samples(batch, slice(*pair)) for pair in itertools.pairwise(ends)]
        return parts

    def placed(self, inputs: Any, model: nn.Module | None = None) -> Any:
        """A copy that the model can take, and change."""
        return self.layout(
            map_tensors(Tensor.clone, placed_like(self.model if model is None else model, inputs))
        )

    def few(self, count: int) -> Any:
        """The first samples, or the whole first batch if it cannot be divided."""
        first = self.batches[0]
        if self.divisible and batch_size(first) == 1 < count:
            twice = map_tensors(
                lambda x: x.expand(count, *x.shape[1:]) if x.shape[:1] == (1,) else x, first
            )
            return self.placed(twice if self.runs(twice) else first)
        return self.placed(take_samples(first, slice(count)) if self.divisible else first)

    def chunks(self, most: int) -> tuple[list[Any], list[Any]]:
        """Batches of at most `most` samples: those to fit to, and those held out to judge by."""
        wanted = min(MOST_HELD_OUT, math.ceil(HELD_OUT * self.count))
        chunks = self.divided(self.batches, max(1, min(most, wanted)))
        # In a fixed random order, since the data may be sorted.
        order = torch.randperm(len(chunks), generator=torch.Generator().manual_seed(0)).tolist()
        held = min(len(chunks) - 1, max(1, round(len(chunks) * wanted / self.count)))
        return [chunks[at] for at in order[held:]], [chunks[at] for at in order[:held]]

    @torch.no_grad()
    def _require_runs(self, batch: Any) -> None:
        if self.runs(take_samples(batch, slice(2))):
            return
        try:
            with quiet_trial():
                call(self.model, self.placed(batch))
        except Exception as error:
            problem = f"The model does not run on the data's first batch. {first_line(error)}"
            raise DenseNASError(problem) from error

    def runs(self, inputs: Any) -> bool:
        with suppress(Exception), quiet_trial(), torch.no_grad():
            call(self.model, self.placed(inputs))
            return True
        return False

    @torch.no_grad()
    def _is_divisible(self, batch: Any) -> bool:
        with suppress(Exception), quiet_trial():
            one, two = (
                floating_tensors(
                    results_of(call(self.model, self.placed(take_samples(batch, slice(n)))))
                )
                for n in (1, 2)
            )
            pairs = [(x, two[path][:1]) for path, x in one.items() if x.ndim]
            return all(a.shape == b.shape and _are_close(a, b) for a, b in pairs)
        return False


def _joined(batches: Iterable[Any], most: int) -> Iterator[Any]:
    """Small batches of one shape run quicker together."""
    groups: dict[object, list[Any]] = defaultdict(list)
    for number, batch in enumerate(batches):
        size, own = batch_size(batch), leaves(batch)
        by_sample = all(isinstance(x, Tensor) and x.shape[:1] == (size,) for x in own.values())
        groups[tuple((path, x.shape) for path, x in own.items()) if by_sample else number].append(
            batch
        )
    for group in groups.values():
        count = max(1, most // batch_size(group[0]))
        for first, *others in (group[at : at + count] for at in range(0, len(group), count)):
            columns = zip(*(tensors(own).values() for own in (first, *others)), strict=True)
            joined = {
                id(column[0]): torch.cat(column) if others else column[0] for column in columns
            }
            yield map_tensors(lambda x, joined=joined: joined[id(x)], first)  # type: ignore[misc]


def _are_close(a: Tensor, b: Tensor) -> bool:
    return not (a - b).norm() > 1e-2 * b.norm()
