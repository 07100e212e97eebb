"""The table of rules, and what they share."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from densenas.graph.channels import Channels, Labels
from densenas.graph.tape import Op, Value

OpRule = Callable[[Channels, Op], None]
Operands = Sequence[tuple[Sequence[int], Sequence[Labels]]]
RULES: dict[str, OpRule] = {}


class Unsupported(Exception):
    """Pins all inputs. The message completes a sentence that begins with the operation."""


def rule(names: str) -> Callable[[OpRule], OpRule]:
    """Registers a rule under each of the `function_name`s in `names`, separated by spaces."""

    def register(function: OpRule) -> OpRule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def dims_of(argument: Any, ndim: int) -> list[int]:
    """A `dim` argument as dimensions from 0. None is all of them."""
    given = argument if isinstance(argument, Sequence) else [argument]
    return list(range(ndim)) if argument is None or not given else [d % ndim for d in given]


def pinned_along(channels: Channels, op: Op, value: Value, dims: Iterable[int]) -> list[Labels]:
    """The labels of `value`, without those of the dimensions along which `op` mixes values."""
    labels = channels.of(value)
    for dim in dims:
        channels.pin(labels[dim], f"{op} works across it")
        labels[dim] = None
    return labels


def broadcast(channels: Channels, op: Op, shape: Sequence[int], operands: Operands) -> list[Labels]:
    """Ties operands, each a shape and its labels, that are broadcast to `shape`."""
    tied = []
    for dim, size in enumerate(shape, start=-len(shape)):
        axes = [axes[dim] for sizes, axes in operands if -dim <= len(sizes) and sizes[dim] == size]
        tied.append(channels.tie(op, *axes) if size > 1 else None)
    return tied
