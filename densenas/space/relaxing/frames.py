"""Where in the user's code an operation comes from."""

import ast
import inspect
import linecache
from functools import lru_cache
from pathlib import Path
from traceback import walk_stack, walk_tb
from types import FrameType

from densenas.errors import first_line


def _is_library(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").startswith(("torch.", "densenas.space.relaxing."))


def caller() -> FrameType:
    """The innermost frame that is neither PyTorch's nor the tracer's."""
    return next(frame for frame, _ in walk_stack(inspect.currentframe()) if not _is_library(frame))


def location(frame: FrameType, line: int | None = None) -> str:
    return f"{Path(frame.f_code.co_filename).name}:{line or frame.f_lineno}"


def describe(error: Exception) -> str:
    """The error in a line, with the place in the user's code that it came from."""
    places = [location(f, line) for f, line in walk_tb(error.__traceback__) if not _is_library(f)]
    return first_line(error).rstrip(".") + (f" ({places[-1]})" if places else "")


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
    stack = walk_stack(inspect.currentframe())
    return any(frame.f_globals.get("__name__") == module for frame, _ in stack)
