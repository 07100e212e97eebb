"""Where in the user's code an operation comes from."""

import ast
import inspect
import linecache
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from types import FrameType


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame:
        yield frame
        frame = frame.f_back


def _module(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


def is_library(frame: FrameType) -> bool:
    return _module(frame).startswith(("torch.", "densenas.space.relaxing."))


def caller() -> FrameType:
    """The innermost frame that is neither PyTorch's nor the tracer's."""
    return next(frame for frame in _frames() if not is_library(frame))


def location(frame: FrameType, line: int | None = None) -> str:
    return f"{Path(frame.f_code.co_filename).name}:{line or frame.f_lineno}"


def only_checks(frame: FrameType) -> bool:
    """Whether the frame is in an assertion, or in the test of an `if` that ends in `raise`."""
    source = "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))
    return frame.f_lineno in _checking_lines(source)


@lru_cache(maxsize=64)
def _checking_lines(source: str) -> frozenset[int]:
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except SyntaxError:  # the file has changed since it was imported
        return frozenset()
    lines: set[int] = set()
    for node in nodes:
        if isinstance(node, ast.If) and isinstance(node.body[-1], ast.Raise):
            lines.update(range(node.lineno, (node.test.end_lineno or 0) + 1))
        elif isinstance(node, ast.Assert) or (
            isinstance(node, ast.Call) and ast.unparse(node.func) in ("_assert", "torch._assert")
        ):
            lines.update(range(node.lineno, (node.end_lineno or 0) + 1))
    return frozenset(lines)


def within(module: str) -> bool:
    """Whether code of the Python module of that name is running."""
    return any(_module(frame) == module for frame in _frames())
