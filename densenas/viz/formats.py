"""The format that a file's name asks for."""

from collections.abc import Sequence
from pathlib import Path

from densenas.errors import DenseNASError, suggestion


def picture_format(out: Path, formats: Sequence[str]) -> str:
    suffixes = [f".{format}" for format in formats]
    if out.is_dir():
        raise DenseNASError(f"'{out}' is a folder. Name a file, such as '{out / 'picture.svg'}'.")
    if out.suffix.lower() not in suffixes:
        hint = suggestion(out.suffix.lower(), suffixes)
        raise DenseNASError(f"'{out.name}' does not end in a picture format. {hint}")
    return out.suffix.lower()[1:]
