"""The user's own Python, named as `file.py:name` or `package.module:name`."""

import importlib
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any
from urllib.parse import quote, unquote

from densenas.errors import DenseNASError, suggestion
from densenas.graph.running import seeded

_PREFIX = "file_"
"""A submodule becomes an attribute of this module, and must not replace one."""


def is_code(name: str) -> bool:
    return ":" in name or name.endswith(".py")


def label(name: str) -> str:
    """What is stored: no folder, since the file may move, and its path is nobody's business."""
    where, _, attribute = name.rpartition(":")
    return f"{Path(where).name}:{attribute}" if where else name


def must_repeat(flag: str, name: str) -> DenseNASError:
    return DenseNASError(
        f"This needs the code in {name}, and densenas runs no code because a file names it. "
        f"If you trust it, add {flag} {name}"
    )


def load(name: str) -> Any:
    where, _, attribute = name.rpartition(":")
    if not where:
        raise DenseNASError(f"Say what to take from {name}, as in {name}:MyNetwork.")
    if where.endswith(".py") and not Path(where).is_file():
        raise DenseNASError(f"There is no file {where}.")
    try:
        is_file = where.endswith(".py")
        with seeded(0):
            module = (
                _import_file(Path(where).resolve()) if is_file else importlib.import_module(where)
            )
    except Exception as error:
        raise DenseNASError(f"Loading {where} failed: {type(error).__name__}: {error}") from error
    if not hasattr(module, attribute):
        public = [key for key in vars(module) if not key.startswith("_")]
        raise DenseNASError(f"{where} has no '{attribute}'. {suggestion(attribute, public)}")
    return getattr(module, attribute)


def _import_file(path: Path) -> ModuleType:
    if sys.path[-1] != str(path.parent):  # for `_Finder`, and for the files that it imports
        sys.path.append(str(path.parent))
    name = f"{__name__}.{_PREFIX}{quote(path.stem).replace('.', '%2E')}"
    if getattr(sys.modules.get(name), "__file__", None) != str(path):
        sys.modules.pop(name, None)
    return importlib.import_module(name)


class _Finder:
    """Finds users' files as submodules of this one, by `sys.path`, which a spawned worker inherits.

    So their classes unpickle in a loader's workers, and hide no module of the same name.
    """

    @staticmethod
    def find_spec(name: str, *_: Any) -> ModuleSpec | None:
        package, _dot, stem = name.rpartition(".")
        for folder in reversed(sys.path) if package == __name__ else ():
            if (file := Path(folder, f"{unquote(stem.removeprefix(_PREFIX))}.py")).is_file():
                return spec_from_file_location(name, file, loader=_SeededLoader(name, str(file)))
        return None


class _SeededLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        with seeded(0):  # What the file draws at random is the same in every process.
            super().exec_module(module)


__path__: list[str] = []
sys.meta_path.append(_Finder)
