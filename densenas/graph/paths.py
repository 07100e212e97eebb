"""The dotted paths of modules and their tensors."""

from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase

from torch import nn

from densenas.errors import DenseNASError, suggestion

Paths = Iterable[str]


def ancestors(path: str) -> list[str]:
    """The paths of a module and of those around it, from the root's empty one."""
    parts = path.split(".") if path else []
    return [".".join(parts[:count]) for count in range(len(parts) + 1)]


def path_matcher(model: nn.Module, names: Paths, *, empty: bool) -> Callable[[str], bool]:
    """Tells whether a path lies in one of `names`. With no names, the answer is `empty`."""
    patterns = [names] if isinstance(names, str) else list(names)
    paths = [path for path, _ in model.named_modules() if path]
    matched = set()
    for pattern in patterns:
        if not (found := [path for path in paths if fnmatchcase(path, pattern)]):
            advice = suggestion(pattern, paths)
            raise DenseNASError(f"The model has no module '{pattern}'. {advice}")
        matched.update(found)
    return lambda path: not matched.isdisjoint(ancestors(path)) if patterns else empty
