"""Calls whose arguments hold a size, such as `x.split([16, 48], 1)`, and giving them another.

Where no attribute can be set to mend such a call, the one method that makes it is wrapped. The
method's own Python still runs, and only the arguments of that call are replaced.
"""

import inspect
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from pydantic import NonNegativeInt
from torch import Tensor, nn

from densenas.graph.tape import FunctionMode, function_name
from densenas.settings import Settings

Kind = Literal["reshape", "expand", "split", "slice", "cat"]
KINDS: dict[str, Kind] = {
    **{"view": "reshape", "reshape": "reshape", "expand": "expand"},
    **{"split": "split", "split_with_sizes": "split", "chunk": "split"},
    **{"getitem": "slice", "narrow": "slice", "cat": "cat", "concat": "cat", "concatenate": "cat"},
}


class Resize(Settings):
    """New arguments for one call.

    It is the `nth` call, from 0, of this `kind` within `method` whose tensor has `ndim`
    dimensions and `width` entries along `dim`. For `cat` that is the joined tensor.
    """

    method: str
    kind: Kind
    ndim: NonNegativeInt
    dim: NonNegativeInt
    width: NonNegativeInt
    nth: NonNegativeInt = 0
    sizes: list[int | None]
    """By kind: the shape, with None where it stays as given; the widths of the parts; the start
    and the end; or the positions of the tensors that are joined."""

    def fits(self, shapes: Sequence[Sequence[int]]) -> bool:
        if not shapes or any(len(shape) != self.ndim for shape in shapes):
            return False
        width = sum(shape[self.dim] for shape in shapes)
        if isinstance(width, Tensor):  # A tracer would warn, but this is so for any input.
            with warnings.catch_warnings(action="ignore"):
                width = int(width)
        # An exporter's free sizes are symbols, and are never channels.
        return not isinstance(width, torch.SymInt) and width == self.width

    def apply(self, func: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        x, sizes = _subject(args, kwargs), list[Any](self.sizes)
        if self.kind == "cat":
            return torch.cat([x[at] for at in sizes], self.dim)
        if self.kind == "split":
            return x.split(sizes, self.dim)
        if function_name(func) == "narrow":
            return x.narrow(self.dim, sizes[0], sizes[1] - sizes[0])
        if self.kind == "slice":
            index = basic_index(args[1], x.ndim) or []
            positions = [at for at, item in enumerate(index) if item is not None]
            index[positions[self.dim]] = slice(*sizes)
            return x[tuple(index)]
        given = given_shape(args, kwargs)
        return func(x, [old if new is None else new for old, new in zip(given, sizes, strict=True)])


class WrappedMethod:
    """Stands in for a method of one module. Unlike a closure, it is copied and pickled with it."""

    def __init__(self, module: nn.Module, name: str) -> None:
        self.module, self.__name__ = module, name
        self.inner = vars(module).get(name)
        """What already stood in for the method."""

    def run(self, *args: Any, **kwargs: Any) -> Any:
        return (self.inner or self.__wrapped__)(*args, **kwargs)

    @property
    def __wrapped__(self) -> Any:
        return getattr(type(self.module), self.__name__).__get__(self.module)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)

    @property
    def __code__(self) -> Any:
        """`torch.export` asks a forward for its code."""
        return self.__wrapped__.__code__


class ResizedMethod(WrappedMethod):
    """Runs the method with some of its calls resized."""

    def __init__(self, module: nn.Module, name: str, resizes: Sequence[Resize]) -> None:
        super().__init__(module, name)
        self.resizes = list(resizes)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with _Resizing(self.resizes):
            return self.__wrapped__(*args, **kwargs)


class _Resizing(FunctionMode):
    leaves_inference_mode = False

    def __init__(self, resizes: Sequence[Resize]) -> None:
        super().__init__()
        self.resizes, self.seen = resizes, Counter[int]()

    def intercept(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        due = None
        if kind := KINDS.get(name):
            for at, resize in enumerate(self.resizes):
                if resize.kind == kind and resize.fits(shapes_of(args, kwargs)):
                    due = resize if self.seen[at] == resize.nth else due
                    self.seen[at] += 1
        return func(*args, **kwargs) if due is None else due.apply(func, args, kwargs)


def shapes_of(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[torch.Size]:
    """The shape of the tensor that a call divides or reshapes, or of each that it joins."""
    subject = _subject(args, kwargs)
    parts = subject if isinstance(subject, list | tuple) else [subject]
    return [part.shape for part in parts if isinstance(part, Tensor)]


def given_shape(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Sequence[Any]:
    """The shape in a call of `view`, `reshape` or `expand`, however it is spelt."""
    sizes = args[1:] or tuple(kwargs.values())[-1:]
    return sizes[0] if len(sizes) == 1 and isinstance(sizes[0], Sequence) else sizes


def basic_index(index: Any, ndim: int) -> list[Any] | None:
    """An index of integers, slices and None, with an item for each dimension. Else None."""
    items = list(index) if isinstance(index, tuple) else [index]
    if not any(item is ... for item in items):
        items.append(...)
    at = next(at for at, item in enumerate(items) if item is ...)
    items[at : at + 1] = [slice(None)] * (ndim - sum(item is not None for item in items) + 1)
    basic = (type(None), slice, int, torch.SymInt)
    is_basic = all(isinstance(item, basic) and not isinstance(item, bool) for item in items)
    return items if is_basic else None


def _subject(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    return args[0] if args else kwargs.get("tensors", kwargs.get("input"))
