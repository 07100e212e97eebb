"""The user's own Python, named as `file.py:name` or `package.module:name`."""

import importlib
import importlib.util
import sys
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from densenas.errors import DenseNASError, suggestion
from densenas.graph.running import seeded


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
        with seeded(0):  # so that what the file draws at random is the same for every command
            module = _run(Path(where).resolve()) if is_file else importlib.import_module(where)
    except Exception as error:
        raise DenseNASError(f"Loading {where} failed: {type(error).__name__}: {error}") from error
    if not hasattr(module, attribute):
        public = [key for key in vars(module) if not key.startswith("_")]
        raise DenseNASError(f"{where} has no '{attribute}'. {suggestion(attribute, public)}")
    return getattr(module, attribute)


@cache
def _run(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"_densenas_user_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # so that it can import the files beside it
    spec.loader.exec_module(module)
    return module
