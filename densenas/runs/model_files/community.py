"""Other people's upscalers, in the architectures that spandrel knows."""

import json
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from densenas.errors import DenseNASError

SPACE = "spandrel"
INSTALL = "pip install 'densenas[spandrel]'"
_PACKAGE = "spandrel.architectures."
_CALLS: dict[str, Any] = {}
"""How spandrel calls each network. A module that held such a lambda would not pickle."""


def is_installed() -> bool:
    return find_spec("spandrel") is not None


def build(architecture: str, arguments: dict[str, Any], adapted: bool = False) -> nn.Module:
    """An architecture of spandrel's. A model file can name no other code."""
    if not is_installed():
        raise DenseNASError(f"This model needs spandrel: {INSTALL}")
    kind = resolve_name(architecture) if architecture.startswith(_PACKAGE) else None
    if not (isinstance(kind, type) and issubclass(kind, nn.Module) and options_of(kind, {})):
        raise DenseNASError(f"{architecture} is not an architecture of spandrel.")
    network = kind(**arguments)
    return Adapted(network, architecture, arguments) if adapted else network


def options_of(kind: type, hyperparameters: Mapping[str, Any]) -> dict[str, Any] | None:
    """For `build`. Arguments that JSON cannot hold, such as a norm's class, keep their defaults."""
    arguments = {}
    for name, value in hyperparameters.items():
        with suppress(TypeError):
            arguments[name] = json.loads(json.dumps(value))
    name = f"{kind.__module__}:{kind.__qualname__}"
    return {"architecture": name, "arguments": arguments} if name.startswith(_PACKAGE) else None


def recognised(state: Mapping[str, Tensor]) -> tuple[nn.Module, dict[str, Any]] | None:
    """The trained network that takes and gives RGB in 0..1 at any size, and its options."""
    import spandrel

    try:
        found = _descriptor(state)
    except spandrel.UnsupportedModelError:
        return None
    if found.scale < 2 or (found.input_channels, found.output_channels) not in ((1, 1), (3, 3)):
        raise DenseNASError(
            f"This {found.architecture.name} is ×{found.scale} on {found.input_channels} channels."
            " densenas needs an upscaler of grey or RGB pictures."
        )
    network = found.model.eval()
    options = options_of(type(network), network.hyperparameters) or {}
    adapted = Adapted(network, **options)
    is_plain = found.size_requirements.none and found.input_channels == 3
    if is_plain:
        with torch.no_grad():
            x = torch.linspace(0, 1, 3 * 64).view(1, 3, 8, 8)
            output = network(x)
            is_plain = isinstance(output, Tensor) and output.equal(adapted(x))
    return network if is_plain else adapted.eval(), options | {"adapted": not is_plain}


class Adapted(nn.Module):
    """As spandrel calls `network`, but with gradients and batches. Grey ones take each channel."""

    def __init__(self, network: nn.Module, architecture: str, arguments: dict[str, Any]) -> None:
        super().__init__()
        self._options = json.dumps([architecture, arguments])
        descriptor = _descriptor(network.state_dict())
        _CALLS[self._options] = descriptor._call_fn
        self.network, self.scale = network, descriptor.scale
        self.sizes, self.is_grey = descriptor.size_requirements, descriptor.input_channels == 1

    def forward(self, image: Tensor) -> Tensor:
        height, width = image.shape[-2:]
        step, least = self.sizes.multiple_of, self.sizes.minimum
        sides = [(torch.sym_max(side, least) + step - 1) // step * step for side in (height, width)]
        sides = [torch.sym_max(*sides)] * 2 if self.sizes.square else sides
        # A reflection is at most one short of the side, and the rest repeats the edge.
        below, right = sides[0] - height, sides[1] - width
        rows, columns = torch.sym_min(below, height - 1), torch.sym_min(right, width - 1)
        x = functional.pad(image, (0, columns, 0, rows), "reflect")
        x = functional.pad(x, (0, right - columns, 0, below - rows), "replicate")
        x = _call_of(self._options)(self.network, x.flatten(0, 1)[:, None] if self.is_grey else x)
        x = x.unflatten(0, (-1, 3)).squeeze(2) if self.is_grey else x
        return x[..., : height * self.scale, : width * self.scale]


def _call_of(options: str) -> Any:
    if options not in _CALLS:
        architecture, arguments = json.loads(options)
        build(architecture, arguments, adapted=True)
    return _CALLS[options]


def _descriptor(state: Mapping[str, Tensor]) -> Any:
    import spandrel

    return spandrel.ModelLoader().load_from_state_dict(dict(state))
