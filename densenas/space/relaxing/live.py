"""Numbers that remember how they follow from the input, so that sizes stay live in a trace."""

import math
import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch

from densenas.space.relaxing.runtime import differ
from densenas.space.relaxing.trace import Call, Decision, map_nested

if TYPE_CHECKING:
    from densenas.space.relaxing.tape import Tape


class Live(torch.SymInt):
    """Passes for a Python number, and records the arithmetic that is done with it.

    It is no subclass of `int`, for then `range(n)` or `0.5 * n` would read it unnoticed.
    Being a `SymInt` only serves to get it past PyTorch's argument parser.
    """

    def __init__(self, value: Any, call: Call, tape: "Tape") -> None:
        self.value, self.call, self.tape = value, call, tape

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    def __bool__(self) -> bool:
        sides = self.call.args if self.call.target is operator.ne else ()
        if sides and all(isinstance(side, Call) and side.target == "size" for side in sides):
            truth = self.tape.live(int(self.value), self.tape.add("call_function", differ, sides))
        else:
            truth = self.tape.compute(bool, self)
        self.tape.decide(truth)
        return bool(self.value)

    def __index__(self) -> int:
        return operator.index(self._pinned())

    def __int__(self) -> int:
        self.tape.note_cast()
        return int(self._pinned())

    def __float__(self) -> float:
        self.tape.note_cast()
        return float(self._pinned())

    def __hash__(self) -> int:
        return hash(self._pinned())

    def __format__(self, spec: str) -> str:
        return format(self.value, spec)

    def __repr__(self) -> str:
        return repr(self.value)

    def __deepcopy__(self, memo: dict) -> "Live":
        return self

    def _pinned(self) -> Any:
        self.tape.decide(self, Decision.PIN)
        return self.value


def _recorded(function: Callable, *, reflected: bool = False) -> Callable:
    def method(self: Live, *others: Any) -> Any:
        if not all(isinstance(other, int | float) or _is_numpy(other) for other in others):
            return NotImplemented
        numbers = [other.item() if _is_numpy(other) else other for other in others]
        return self.tape.compute(function, *([*numbers, self] if reflected else [self, *numbers]))

    return method


def _is_numpy(value: Any) -> bool:
    return type(value).__module__ == "numpy" and value.ndim == 0


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift"):
    setattr(Live, f"__{_name}__", _recorded(getattr(operator, _name)))
    setattr(Live, f"__r{_name}__", _recorded(getattr(operator, _name), reflected=True))
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "and", "or", "invert"):
    setattr(Live, f"__{_name}__", _recorded(getattr(operator, f"__{_name}__")))
for _function in (math.ceil, math.floor, math.trunc, round):
    setattr(Live, f"__{_function.__name__}__", _recorded(_function))
setattr(Live, "__divmod__", lambda self, other: (self // other, self % other))  # noqa: B010


class Shape(tuple):
    """Passes for a `torch.Size`, which could hold nothing but plain integers."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return torch.Size

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        return Shape(item) if isinstance(index, slice) else item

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
            return self[0].tape.compute(function, tuple(self), tuple(other))
        return function(tuple(self), other)


def plain(value: Any) -> Any:
    """`value` with ordinary numbers in place of live ones, or itself if it has none."""
    found = []

    def unwrap(leaf: Any) -> Any:
        if type(leaf) is not Live:
            return leaf
        found.append(leaf)
        return leaf.value

    unwrapped = map_nested(unwrap, value)
    return unwrapped if found else value


class _Cast(type):
    """The type of stand-ins for `int` and `float`, whose own results cannot be live."""

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, cls.__bases__)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and type(args[0]) is Live:
            cast = torch.sym_int if issubclass(cls, int) else torch.sym_float
            return args[0].tape.compute(cast, args[0])
        return cls.__bases__[0](*args, **kwargs)


_STAND_INS = {
    "int": _Cast("int", (int,), {}),
    "float": _Cast("float", (float,), {}),
    "len": lambda value: value.size(0) if isinstance(value, torch.Tensor) else len(value),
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
