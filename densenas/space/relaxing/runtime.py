"""What a relaxed graph calls where the original's Python made a decision."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from densenas.errors import DenseNASError


class Mode(nn.Module):
    """Tells the graph whether it is training."""

    def forward(self) -> bool:
        return self.training


def differ(first: Any, second: Any) -> Any:
    """1 or 0 by arithmetic, which `torch.export` keeps dynamic where it freezes a comparison."""
    return torch.sym_min(1, torch.sym_max(first - second, second - first))


def choose(case: Any, *options: Any) -> Any:
    if isinstance(case, torch.SymInt) and [type(option) for option in options] == [int, int]:
        return options[0] + case * (options[1] - options[0])
    return None if case is None else options[int(case)]


def when(condition: bool, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return module(*args, **kwargs) if condition else None


def conditional(target: Callable | str) -> Callable:
    """A function, or a method by name, with a new first argument: whether to call it."""

    def call(condition: bool, /, *args: Any, **kwargs: Any) -> Any:
        if not condition:
            return None
        if isinstance(target, str):
            return getattr(args[0], target)(*args[1:], **kwargs)
        return target(*args, **kwargs)

    call.__name__ = call.__qualname__ = f"maybe_{getattr(target, '__name__', target)}"
    return call


def look_up(outcomes: tuple, cases: tuple, where: str) -> Any:
    """The case that these outcomes of earlier decisions were seen to lead to."""
    for known, case in cases:
        if known == outcomes:
            return case
    raise _untraced(where)


def require(value: Any, expected: Any, where: str, reached: bool = True) -> None:
    if reached and value != expected:
        raise _untraced(where)


def after(output: Any, *requirements: Any) -> Any:
    """Makes the output depend on the requirements, so that they never look unused."""
    return output


def _untraced(where: str) -> DenseNASError:
    return DenseNASError(
        f"This input takes another path through the model than the example did, at {where}. "
        "If the original model accepts it, relax again with an example like it."
    )
