"""Find which connections of a densely connected network are worth their cost."""

import lazy_loader

__version__ = "0.4.0"

# The names of __init__.pyi, imported on first use, so that `densenas --help` needs no torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
