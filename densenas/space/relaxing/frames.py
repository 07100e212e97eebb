"""Where in the user's code an operation comes from."""

import inspect
import linecache
from collections.abc import Iterator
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
    """Whether the frame is at an `assert`, or at an `if` whose body starts with `raise`."""
    line, following = (
        linecache.getline(frame.f_code.co_filename, frame.f_lineno + ahead).strip()
        for ahead in (0, 1)
    )
    asserts = line.startswith(("assert ", "assert(", "_assert(", "torch._assert("))
    return asserts or (line.startswith("if ") and following.startswith("raise "))


def within(module: str) -> bool:
    """Whether code of the Python module of that name is running."""
    return any(_module(frame) == module for frame in _frames())
