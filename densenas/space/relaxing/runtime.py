"""What a relaxed graph calls where the original's Python made a decision."""

from typing import Any

from torch import nn

from densenas.errors import DenseNASError


class Mode(nn.Module):
    """Tells the graph whether it is training."""

    def forward(self) -> bool:
        return self.training


def choose(case: int | None, *options: Any) -> Any:
    return None if case is None else options[case]


def when(condition: bool, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a function, a module or a method by name, if the condition holds."""
    if not condition:
        return None
    if isinstance(function, str):
        return getattr(args[0], function)(*args[1:], **kwargs)
    return function(*args, **kwargs)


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
