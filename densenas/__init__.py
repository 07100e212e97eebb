"""Find which connections of a densely connected network are worth their cost."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from densenas.errors import DenseNASError as DenseNASError
    from densenas.space.derived import extract as extract
    from densenas.space.genotype import Genotype as Genotype
    from densenas.space.junction import Junction as Junction
    from densenas.space.relaxing.relax import relax as relax

__version__ = "0.1.0"

# Names are imported on first use, so that `densenas --help` does not wait for torch.
_EXPORTS = {
    "DenseNASError": "errors",
    "Genotype": "space.genotype",
    "Junction": "space.junction",
    "extract": "space.derived",
    "relax": "space.relaxing.relax",
}
__all__ = list(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module 'densenas' has no attribute '{name}'")
    return getattr(import_module(f"densenas.{_EXPORTS[name]}"), name)


def __dir__() -> list[str]:
    return [*_EXPORTS, "__version__"]
