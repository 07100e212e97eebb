"""Scores over a whole validation set, whatever its division into batches."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from densenas.errors import DenseNASError
from densenas.graph.nested import members, tensors, with_members
from densenas.tasks.base import is_by_sample, sample_axis

HELD_BYTES = 2**30
"""The most outputs and targets that are held for metrics that are plain functions."""

LOSS_SAMPLES, LOSS_BYTES = 4096, 2**26
"""A loss is a mean, so it is taken in parts of this size: one over pairs grows with the square."""

_MISFITS = (RuntimeError, ValueError, LookupError, AssertionError, TypeError)
"""What a join of unlike batches raises, or a function that is given one of a wrong shape."""


@runtime_checkable
class Accumulator(Protocol):
    """A metric object, as torchmetrics has them. Its `reset` is called too, if it has one."""

    def update(self, *args: Any, **kwargs: Any) -> Any: ...
    def compute(self) -> Any: ...


@dataclass(frozen=True)
class BatchResult:
    """What a model made of one batch."""

    arguments: tuple[Any, ...]
    """The output, and then the targets."""
    sizes: tuple[int, int]
    """How many samples it has if they lie along axis 0, and if along axis 1."""


class Pooled:
    """Holds results, to call functions on them as if they had been one batch.

    Args:
        axis: that of the samples, or None if it may be 0 or 1.
        means: whether the functions are known to be means, and so can be taken in parts.
    """

    def __init__(
        self, functions: Mapping[str, Callable[..., Any]], axis: int | None, *, means: bool
    ) -> None:
        self._functions, self._axis, self._means = functions, axis, means
        self._held: list[BatchResult] = []
        self._bytes = self._samples = 0
        self._parts: list[tuple[dict[str, float], int]] = []

    def add(self, result: BatchResult) -> None:
        if not self._functions:
            return
        full = self._samples >= LOSS_SAMPLES or self._bytes >= LOSS_BYTES
        if full if self._means else self._bytes >= HELD_BYTES:
            self._score_held(is_part=True)
        self._held.append(result)
        self._bytes += sum(tensor.nbytes for tensor in tensors(result.arguments).values())
        self._samples += result.sizes[self._axis or 0]

    def scores(self) -> dict[str, float]:
        self._score_held(is_part=False)
        return {
            name: _mean((scores[name], samples) for scores, samples in self._parts)
            for name in self._functions
        }

    def _score_held(self, *, is_part: bool) -> None:
        scores, held, axis = {}, self._held, self._axis
        for name, function in self._functions.items():
            scores[name] = _over_all(function, held, axis, is_loss=self._means)
            if self._means and len(held) > 1:
                # A mean lies among its parts. A contrastive loss or a sum grows with the batch.
                each = [_by_batch(function, [result], axis) for result in held]
                if scores[name] > max(each):
                    scores[name] = _by_batch(function, held, axis)
            elif is_part and not _close(scores[name], _by_batch(function, held, axis)):
                raise DenseNASError(
                    f"The metric '{name}' is not a mean over samples, and the validation outputs "
                    f"take over {HELD_BYTES >> 20} MB. Give an object with update and compute."
                )
        self._parts.append((scores, self._samples))
        self._held, self._bytes, self._samples = [], 0, 0


def as_number(value: Any) -> float:
    try:
        return float(value)
    except (RuntimeError, ValueError, TypeError):
        what = f"shape {tuple(value.shape)}" if hasattr(value, "shape") else type(value).__name__
        raise DenseNASError(f"A loss or a metric must give one number, not {what}.") from None


def _over_all(
    function: Callable[..., Any], results: Sequence[BatchResult], axis: int | None, *, is_loss: bool
) -> float:
    """`function` of the joined batches, or else its mean over them."""

    def score(
        part: Sequence[BatchResult], axis: int, ragged: Sequence[BatchResult] = ()
    ) -> float | None:
        try:
            counts = [result.sizes[axis] for result in part]
            joined = [
                _joined(list(values), counts, axis, [result.arguments[n] for result in ragged])
                for n, values in enumerate(zip(*(r.arguments for r in part), strict=True))
            ]
            return as_number(function(*joined))
        except _MISFITS:
            return None

    def score_of_all(along: int, ragged: Sequence[BatchResult] = ()) -> float | None:
        # Along the samples' axis, the order of the batches makes no difference. It does along time,
        # and where a loss's targets hold indices into their own batch. A metric may break ties by
        # order, so on a known axis it is not put to that test.
        whole = score(results, along, ragged)
        if whole is None or (axis is not None and not is_loss):
            return whole
        return whole if _close(whole, score(results[::-1], along, ragged), 1e-3) else None

    if len(results) == 1:
        return _by_batch(function, results, axis)
    whole = score_of_all(axis or 0)
    if whole is None and _is_ragged(results):
        # Sequences or pictures of unequal size join end to end, for a function that cannot tell.
        if all(
            _close(score([result], axis or 0, results), _by_batch(function, [result], axis))
            for result in results[:8]
        ):
            whole = score_of_all(axis or 0, results)
    elif whole is None and axis is None:
        whole = score_of_all(1)
    return _by_batch(function, results, axis) if whole is None else whole


def _joined(values: list[Any], counts: list[int], axis: int, ragged: list[Any]) -> Any:
    """One value of the same nesting with all the samples of `values`, which have `counts`.

    With `ragged`, the axes on which its tensors differ are flattened into one, with the samples'.
    """
    first = values[0]
    if isinstance(first, Tensor):  # `squeeze` takes the axis off a batch of one
        rank = max(x.ndim for x in values)
        values = [x.unsqueeze(min(axis, x.ndim)) if x.ndim < rank else x for x in values]
        first = values[0]
    if isinstance(first, Tensor) and not first.ndim:  # such as a loss that the model computed
        shares = [x * (count / sum(counts)) for x, count in zip(values, counts, strict=True)]
        return torch.stack(shares).sum() if first.is_floating_point() else first
    if isinstance(first, Tensor):
        along = sample_axis(first, counts[0], axis)
        along = min(axis, first.ndim - 1) if along is None else along
        unequal = [a for a in range(first.ndim) if len({x.shape[a] for x in ragged}) > 1]
        if not (others := [a for a in unequal if a != along]):
            return torch.cat(values, along)
        merged = [along, *others]
        flat = [x.movedim(merged, list(range(len(merged)))).flatten(0, len(others)) for x in values]
        whole = torch.cat(flat)[None].unflatten(1, [-1] + [1] * (len(others) - 1))
        return whole.movedim(list(range(len(merged))), merged).contiguous()
    if all(is_by_sample(value, count) for value, count in zip(values, counts, strict=True)):
        return type(first)(item for value in values for item in value)
    parts, like = [members(value) for value in values], [members(value) for value in ragged]
    if any(each.keys() != parts[0].keys() for each in parts):
        raise ValueError("The batches have different members.")
    joined = {
        key: _joined([each[key] for each in parts], counts, axis, [each[key] for each in like])
        for key in parts[0]
    }
    return with_members(first, joined) if joined else first


def _is_ragged(results: Sequence[BatchResult]) -> bool:
    return len({tuple(x.shape[1:] for x in tensors(r.arguments).values()) for r in results}) > 1


def _by_batch(
    function: Callable[..., Any], results: Sequence[BatchResult], axis: int | None
) -> float:
    return _mean((as_number(function(*r.arguments)), r.sizes[axis or 0]) for r in results)


def _mean(weighted: Iterable[tuple[float, int]]) -> float:
    values, weights = zip(*weighted, strict=True)
    if len(values) == 1:
        return values[0]
    return sum(v * w for v, w in zip(values, weights, strict=True)) / sum(weights)


def _close(first: float | None, second: float | None, tolerance: float = 1e-4) -> bool:
    if first is None or second is None:
        return False
    return math.isclose(first, second, rel_tol=tolerance, abs_tol=1e-9)
