"""The exceptions that densenas raises on purpose."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path


class DenseNASError(Exception):
    """A mistake that the user can mend. The message gives the cause and the fix.

    >>> import densenas
    >>> try:
    ...     densenas.Genotype.load("missing.json")
    ... except densenas.DenseNASError as error:
    ...     print(error)
    There is no genotype file at missing.json.
    """


class ForeignFile(DenseNASError):
    """Another program wrote the file."""


class Diverged(DenseNASError):
    """The loss or the weights stopped being finite."""


class OutOfMemory(DenseNASError):
    """The machine's fault, and not the model's."""


class Stopped(BaseException):
    """Work was stopped on request, and is saved. Like KeyboardInterrupt, it is not an error."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest of `known`, or the first few if none is near."""
    choices = list(known)
    if nearest := get_close_matches(word, choices, n=1):
        return f"Did you mean '{nearest[0]}'?"
    more = ", ..." if len(choices) > 16 else "."
    return f"Choose from: {', '.join(choices[:16])}{more}" if choices else "There are none."


def refuse_existing(out: Path, overwrite: bool = False, flag: str = "--out") -> None:
    if out.exists() and not overwrite:
        raise DenseNASError(f"{out} exists already. Give another {flag}, or add --overwrite.")


def is_out_of_memory(error: BaseException | None) -> bool:
    """On any device or in ONNX Runtime, also behind an error that was raised because of it."""
    if error is None:
        return False
    said = re.search(r"out of memory|allocate memory|ALLOC_FAILED|bad_alloc", first_line(error))
    is_named = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return is_named or bool(said) or is_out_of_memory(error.__cause__)


def first_line(error: BaseException) -> str:
    """An error of someone else's code, short enough for a message."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]:.200}" if lines else type(error).__name__
