"""Follows a module's integer attributes, such as `num_heads`, into the calls that use them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import nn


class Attribute(NamedTuple):
    module: str
    name: str
    item: int | None
    """The position in a tuple or a list."""
    value: int


class Watched(int):
    """An integer that knows which attribute it is. Arithmetic on it gives plain integers."""

    attribute: Attribute
    compared: Callable[[Attribute], None]

    def __eq__(self, other: object) -> bool:
        equal = int.__eq__(self, other)
        if equal is True:
            self.compared(self.attribute)
        return equal

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = int.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        """A model may store one as it runs. Its copies hold plain integers."""
        return int, (int(self),)


def is_size(value: Any) -> bool:
    """Whether an attribute is an integer, or a tuple or a list of them."""
    items = value if type(value) in (tuple, list) else [value]
    return bool(items) and all(type(item) is int for item in items)


@contextmanager
def watched_attributes(model: nn.Module, compared: Callable[[Attribute], None]) -> Iterator[None]:
    """Meanwhile each size above 1 is a `Watched`, which tells `compared` when it tests equal."""

    def watched(value: int, *where: Any) -> int:
        if value < 2:
            return value
        number = Watched(value)
        number.attribute, number.compared = Attribute(*where, value), compared  # type: ignore[call-arg]
        return number

    replaced = []
    for path, module in model.named_modules():
        for name, old in vars(module).items():
            if not is_size(old):
                continue
            if isinstance(old, int):
                new: Any = watched(old, path, name, None)
            else:
                new = type(old)(watched(each, path, name, at) for at, each in enumerate(old))
            vars(module)[name] = new
            replaced.append((vars(module), name, old))
    try:
        yield
    finally:
        for attributes, name, old in replaced:
            attributes[name] = old
