"""The moves of post-training compression. Each file here is imported, and so adds its own."""

from importlib import import_module
from pkgutil import iter_modules

from densenas.shrinking.search.move import MOVES as MOVES

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
