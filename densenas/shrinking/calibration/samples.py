"""The samples on which a network is measured: distinct, and drawn from all of the user's data."""

import itertools
import math
import random
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, IterableDataset

from densenas.errors import DenseNASError, first_line
from densenas.graph.nested import floating_tensors, map_tensors, tensors
from densenas.graph.other_paths import unreached_weights
from densenas.graph.running import MemoryFormat, NamedInputs, call, placed_like
from densenas.graph.tape import record, results_of
from densenas.graph.trials import attempt, guarded
from densenas.shrinking.calibration.drawing import (
    MOST_REPEATS,
    DataRow,
    JoinedOnDemand,
    Reservoir,
    grouped,
    mixed_batches,
)
from densenas.shrinking.calibration.lengths import padded_alike
from densenas.shrinking.calibration.positions import chunk_size
from densenas.tasks import loaders
from densenas.tasks.base import BaseTask, batch_size, items, not_finite, take_samples
from densenas.tasks.distillation import inputs_of

Data = BaseTask | Iterable[Any]

STRETCH, STRETCH_BYTES, STRETCH_SECONDS = 200, 2**32, 60
"""A stream may be sorted, and may never end. It is read for so many times the samples that are
wanted, or to either of the other limits."""

MOST_RECORDED, RECORDED_TRIES = 128, 4
"""A larger batch reaches rarer layers, and makes each check of a plan slower."""


CHOOSING_SHARE, CONFIRMING_SHARE, MOST_HELD_OUT = 1 / 12, 1 / 8, 512
"""Of the samples. Ranking by the loss needs fewer than estimating the drop does."""


class CalibrationSet:
    """Up to `samples` distinct samples of `data`, on the CPU. `model` is in eval mode.

    Args:
        spare: how many more to keep for training, if the data can be read only once.

    >>> data = torch.arange(1000.0)[:, None] // 10  # sorted, and each row ten times
    >>> drawn = CalibrationSet(nn.Linear(1, 1), data, 40)
    >>> fit, choose, confirm = drawn.split([0.5, 0.25, 0.25], most=10)
    >>> len(fit), len(torch.cat([x for (x,) in (*fit, *choose, *confirm)]).unique())
    (2, 40)
    """

    def __init__(
        self, model: nn.Module, data: Data, samples: int, seed: int = 0, spare: int = 0
    ) -> None:
        self.model, self._data, self._seed = model, _checked(data), seed
        self._order = data.order if isinstance(data, BaseTask) else loaders.order_of(self._data)
        self.has_class_labels = isinstance(data, BaseTask) and data.has_class_labels
        self._keys: dict[tuple[Any, ...], list[Any]] = {}
        self._unread = enumerate(self._pass(0))
        number, first = next(self._unread, (0, None))
        if first is None or not tensors(first):
            raise DenseNASError("The data has no batch of torch tensors. Give a list of them.")
        self.layout: Callable[[Any], Any] = lambda inputs: inputs
        self._require_runs(first)
        self.divisible = self._is_divisible(first)
        """Whether a batch's first dimension holds samples that do not affect each other."""
        self._first = take_samples(first, slice(2)) if self.divisible else first
        wanted = samples + spare * isinstance(data, Iterator)
        rows = self._draw(itertools.chain([(number, first)], self._unread), wanted)
        totals = list(itertools.accumulate(row.size for row in rows))
        kept = 1 + sum(total < samples for total in totals[:-1])
        self.rows, self._spare, self.count = rows[:kept], rows[kept:], totals[kept - 1]
        for row in self.rows:
            if (where := not_finite(row.inputs)) and where.startswith("nan"):
                raise DenseNASError(f"The data holds a NaN: a sample has {where}.")
        self.layout = MemoryFormat(model, self.few(2))
        shares = CHOOSING_SHARE, CONFIRMING_SHARE
        self.held_out: Sequence[float] = [min(x, MOST_HELD_OUT / self.count) for x in shares]
        """The shares to choose by and to confirm on."""

    def three_parts(self) -> list[list[DataRow]]:
        """The samples to fit to, to choose by and to confirm on."""
        return self.parts([1 - sum(self.held_out), *self.held_out])

    def split(self, shares: Sequence[float], most: int) -> list[list[Any]]:
        """For each share, batches of at most `most` samples. No sample is in two of them."""
        return [self.batched(rows, most) for rows in self.parts(shares)]

    def parts(self, shares: Sequence[float]) -> list[list[DataRow]]:
        """The samples by shares. If there are too few, the first part has one, then the last."""
        counts = [0] * len(shares)
        for at in range(len(shares) - 1, 0, -1):
            wanted = math.ceil(len(self.rows) * shares[at] / sum(shares) - 1e-9)
            counts[at] = min(wanted, len(self.rows) - sum(counts) - 1)
        counts[0] = len(self.rows) - sum(counts)
        return [self.rows[a:b] for a, b in itertools.pairwise(np.cumsum([0, *counts]))]

    def batched(self, rows: Sequence[DataRow], most: int) -> list[Any]:
        return list(self.on_demand(rows, most))

    def on_demand(self, rows: Sequence[DataRow], most: int) -> Sequence[Any]:
        """Batches in random order, so that the first few stand for all."""
        batches = grouped(padded_alike(rows, most), most) if self.divisible else grouped(rows, 1)
        return JoinedOnDemand(random.Random(0).sample(batches, len(batches)))

    def training(self, held_out: Sequence[DataRow], size: int, seed: int) -> Iterator[Any]:
        """Endless batches of all the data but `held_out`, read anew and so augmented anew."""
        chance = random.Random(seed)
        digests, places = {row.digest for row in held_out}, {row.place for row in held_out}
        for epoch in itertools.count():
            # A pass keeps its order, so a place tells a sample that augmentation has changed.
            rows = (row for row in self._rows(epoch, chance) if row.place not in places)
            rows = (row for row in rows if row.digest not in digests)
            batches = mixed_batches(rows, size if self.divisible else 1, chance)
            yield next(batches, self.rows[0].inputs)
            yield from batches

    def placed(self, inputs: Any, model: nn.Module | None = None) -> Any:
        """A copy that the model can take, and change."""
        return self.layout(
            map_tensors(Tensor.clone, placed_like(self.model if model is None else model, inputs))
        )

    def few(self, count: int) -> Any:
        """The data's first one or two samples, or its first batch if that cannot be divided."""
        first = self._first
        if self.divisible and batch_size(first) == 1 < count:
            twice = map_tensors(
                lambda x: x.expand(count, *x.shape[1:]) if x.shape[:1] == (1,) else x, first
            )
            return self.placed(twice if self.runs(twice) else first)
        return self.placed(take_samples(first, slice(count)) if self.divisible else first)

    def to_record(self) -> Any:
        """Two samples, or a batch if that reaches more layers, such as experts."""
        few = self.few(2)
        tape = record(self.model, few, training=False)
        if not unreached_weights([tape]):
            return few
        most = min(chunk_size(tape, batch_size(few)), MOST_RECORDED)
        batches = map(self.placed, self.on_demand(self.rows, most)[:RECORDED_TRIES])

        def missed(inputs: Any) -> int:
            return len(unreached_weights([record(self.model, inputs, training=False)]))

        return min(few, *batches, key=missed)

    def runs(self, inputs: Any) -> bool:
        with attempt(), torch.no_grad():
            call(self.model, self.placed(inputs))
            return True
        return False

    def _pass(self, epoch: int) -> Iterator[Any]:
        """The model's arguments from each batch, in the same order each time."""
        data, seed = self._data, self._seed
        if isinstance(data, BaseTask):
            inputs = map(
                data.inputs, data.further_pass(seed, epoch) if epoch else data.one_pass(seed)
            )
        else:
            # Costs are counted at a list's first batch, so that stays first.
            batches = data if isinstance(data, Sequence) else loaders.mixed(data, seed)
            inputs = map(self._arguments, loaders.epoch(batches, seed, epoch))
        copy = self._order != "stored"  # a stream may fill the same tensors again
        return (map_tensors(lambda x: x.detach().to("cpu", copy=copy), batch) for batch in inputs)

    def _arguments(self, batch: Any) -> NamedInputs:
        given = items(batch)
        if tuple(given) not in self._keys:
            self._keys[tuple(given)] = inputs_of(self.model, batch)
        keys = self._keys[tuple(given)]
        return NamedInputs.of((given[key] for key in keys), keys)

    def _draw(self, batches: Iterable[tuple[int, Any]], wanted: int) -> list[DataRow]:
        is_held = self._order == "stored" and next(self.model.parameters()).is_cpu
        reservoir = Reservoir(wanted, self.divisible, self._seed, copy=not is_held)
        count, size, deadline = 0, 0, time.monotonic() + STRETCH_SECONDS
        for number, batch in batches:
            reservoir.offer(batch, number)
            count += batch_size(batch)
            size += sum(x.nbytes for x in tensors(batch).values())
            is_long = (
                count >= STRETCH * wanted or size >= STRETCH_BYTES or time.monotonic() > deadline
            )
            if self._order == "shuffled":
                if reservoir.is_full or reservoir.repeats > MOST_REPEATS * wanted:
                    break
            elif self._order == "stream" and is_long and (reservoir.is_full or reservoir.repeats):
                if reservoir.repeats < wanted:  # or else it has come round again
                    warnings.warn(
                        f"The samples are from the first {count:,} of a longer stream. If that is "
                        "sorted, they do not stand for it: shuffle it, or give a list of batches.",
                        stacklevel=2,
                    )
                break
        return reservoir.rows()

    def _rows(self, epoch: int, chance: random.Random) -> Iterator[DataRow]:
        def indices(batch: Any) -> Sequence[int | None]:
            return range(batch_size(batch)) if self.divisible else [None]

        if self._order == "stored":
            batches = list(self._pass(0))
            ends = np.cumsum([len(indices(batch)) for batch in batches])
            for at in np.random.default_rng(chance.getrandbits(32)).permutation(ends[-1]):
                number = int(ends.searchsorted(at, "right"))
                yield DataRow.of(
                    batches[number], number, indices(batches[number])[at - ends[number]]
                )
            return
        is_spent = isinstance(self._data, Iterator)
        if is_spent:
            yield from chance.sample(kept := self.rows + self._spare, len(kept))
        for number, batch in self._unread if is_spent else enumerate(self._pass(epoch)):
            yield from (DataRow.of(batch, number, index) for index in indices(batch))

    @torch.no_grad()
    def _require_runs(self, batch: Any) -> None:
        if self.runs(take_samples(batch, slice(2))):
            return
        try:
            with guarded():
                call(self.model, self.placed(batch))
        except Exception as error:
            problem = f"The model does not run on the data's first batch. {first_line(error)}"
            raise DenseNASError(problem) from error

    @torch.no_grad()
    def _is_divisible(self, batch: Any) -> bool:
        """The second sample is tried alone too: the first step of a sequence needs no other."""

        def outputs(rows: slice) -> dict[Any, Tensor]:
            inputs = self.placed(take_samples(batch, rows))
            return floating_tensors(results_of(call(self.model, inputs)))

        with attempt():
            both = outputs(slice(2))
            alone = [slice(at, at + 1) for at in range(min(2, batch_size(batch)))]
            pairs = [
                (x, both[p][rows]) for rows in alone for p, x in outputs(rows).items() if x.ndim
            ]
            return all(
                a.shape == b.shape and not (a - b).norm() > 1e-2 * b.norm() for a, b in pairs
            )
        return False


def _checked(data: Data) -> Any:
    if isinstance(data, Tensor | Mapping):
        return [data]
    if isinstance(data, Dataset) and not isinstance(data, IterableDataset):
        raise DenseNASError("A Dataset gives samples, not batches. Put it in a DataLoader.")
    if not isinstance(data, Iterable | BaseTask):
        raise DenseNASError(f"The data is a Task or an iterable of batches, not {data!r:.60}.")
    return data
