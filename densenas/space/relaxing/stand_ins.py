"""Replacements for `torch.Size`, `int`, `float` and `len` that keep sizes live in a trace."""

import math
import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from densenas.space.relaxing.call_tracker import Live, LiveTexts


class LiveShape(tuple):
    """Passes for a `torch.Size`, which could hold nothing but plain integers."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return torch.Size

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        return LiveShape(item) if isinstance(index, slice) else item

    def __eq__(self, other: object) -> Any:
        return self._compare(operator.eq, other)

    def __ne__(self, other: object) -> Any:
        return self._compare(operator.ne, other)

    __hash__ = tuple.__hash__

    def numel(self) -> Any:
        return math.prod(self)

    def _compare(self, function: Callable, other: object) -> Any:
        # One decision for the whole shape, where a tuple would make one for each axis.
        if len(self) and isinstance(other, tuple):
            return self[0].tracker.compute(function, tuple(self), tuple(other))
        return function(tuple(self), other)


class _Cast(type):
    """The type of stand-ins for `int` and `float`, whose own results cannot be live."""

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, cls.__bases__)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and type(args[0]) is Live:
            cast = torch.sym_int if issubclass(cls, int) else torch.sym_float
            return args[0].tracker.compute(cast, args[0])
        return cls.__bases__[0](*args, **kwargs)


def _length(value: Any) -> Any:
    if type(value) is LiveTexts:
        return value.tracker.compute(len, value)
    return value.size(0) if isinstance(value, torch.Tensor) else len(value)


_STAND_INS = {
    "int": _Cast("int", (int,), {}),
    "float": _Cast("float", (float,), {}),
    "len": _length,
}


@contextmanager
def live_casts(namespaces: Iterable[dict[str, Any]]) -> Iterator[None]:
    """Within it, `int(size)`, `float(size)` and `len(tensor)` stay live in these modules."""
    added = [(space, name) for space in namespaces for name in _STAND_INS if name not in space]
    for space, name in added:
        space[name] = _STAND_INS[name]
    try:
        yield
    finally:
        for space, name in added:
            del space[name]
