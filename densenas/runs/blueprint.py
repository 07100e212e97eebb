"""What it takes to build a supernet again."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import Field, NonNegativeInt
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.utils._pytree import tree_map, tree_map_only

from densenas.errors import DenseNASError
from densenas.graph.running import seeded
from densenas.runs.spaces import Space
from densenas.settings import Settings
from densenas.space.junction import Junction
from densenas.space.relaxing.relax import relax
from densenas.space.wiring import Wiring
from densenas.tasks.sr.task import example_720p

MAX_INPUT_VALUES = 2**28


class _Input(Settings):
    shape: list[NonNegativeInt]
    dtype: Annotated[
        str, Field(pattern=r"^(bool|bfloat16|float(16|32|64)|u?int(8|16|32|64)|complex(64|128))$")
    ]


class Blueprint(Settings):
    space: str
    options: dict[str, Any]
    scale: Annotated[int, Field(ge=2, le=8)] | None
    """None for a task other than super-resolution."""
    inputs: list[Any] = Field(default=[{"shape": [1, 3, 48, 48], "dtype": "float32"}])
    """The model's arguments, with each tensor's shape and type in place of the user's data."""

    def original(self, seed: int = 0, weights: Path | None = None) -> nn.Module:
        """The network as the space makes it."""
        with seeded(seed):
            model = Space(self.space).build(self.options, self.scale)
        if weights is not None:
            _load_weights(model, weights)
        return model

    def supernet(self, seed: int = 0, weights: Path | None = None) -> nn.Module:
        """A network with no junction of its own is relaxed."""
        model = self.original(seed, weights)
        has_junctions = any(isinstance(module, Junction) for module in model.modules())
        return model if has_junctions else relax(model, self.example())

    def untrained_supernet(self, seed: int) -> nn.Module:
        """A network that is the same whatever the seed came trained, so its layers are reset."""
        supernet, other = self.supernet(seed), self.supernet(seed + 1)
        pairs = zip(supernet.parameters(), other.parameters(), strict=True)
        same = sum(ours.numel() for ours, theirs in pairs if ours.any() and ours.equal(theirs))
        if 2 * same > sum(parameter.numel() for parameter in supernet.parameters()):
            with seeded(seed):
                for module in supernet.modules():
                    getattr(module, "reset_parameters", lambda: None)()
        return supernet

    def example(self) -> tuple[Any, ...]:
        def sample(described: Any) -> Any:
            if not _is_tensor(described):
                return described
            checked = _Input(**described)
            if math.prod(checked.shape) > MAX_INPUT_VALUES:
                raise DenseNASError(f"An input of shape {checked.shape} is too large.")
            return torch.rand(checked.shape).to(getattr(torch, checked.dtype))

        with seeded(0):
            return tuple(tree_map(sample, self.inputs, is_leaf=_is_tensor))

    def wiring(self, supernet: nn.Module) -> Wiring:
        """With multiply-adds counted for a 720p picture, or else for one sample."""
        if self.scale is None:
            return Wiring(supernet, self.example())
        return Wiring(supernet, example_720p(self.scale))


def described(example: tuple[Any, ...]) -> list[Any]:
    def describe(tensor: Tensor) -> dict[str, Any]:
        return {"shape": list(tensor.shape), "dtype": str(tensor.dtype).removeprefix("torch.")}

    return list(tree_map_only(Tensor, describe, example))


def _is_tensor(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {"shape", "dtype"}


def _load_weights(model: nn.Module, path: Path) -> None:
    if not path.is_file():
        raise DenseNASError(f"There is no weights file at {path}.")
    try:
        is_safetensors = path.suffix == ".safetensors"
        state = load_file(path) if is_safetensors else torch.load(path, "cpu", weights_only=True)
    except Exception:
        raise DenseNASError(
            f"{path} is truncated, or holds more than tensors. Save model.state_dict() again."
        ) from None
    # Training frameworks wrap the state; the average of the weights is the one to ship.
    for key in ("params_ema", "params", "state_dict", "model_state_dict", "model"):
        if isinstance(state, Mapping) and isinstance(state.get(key), Mapping):
            state = state[key]
    if not isinstance(state, Mapping):
        raise DenseNASError(f"{path} holds no state_dict. Save model.state_dict() instead.")
    if state.keys() != model.state_dict().keys():
        state = {str(key).removeprefix("module."): value for key, value in state.items()}
    load_state(model, state, path)


def load_state(model: nn.Module, state: Mapping[str, Tensor], path: Path) -> None:
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        first = str(error).splitlines()[1].strip()
        raise DenseNASError(
            f"The weights in {path} do not fit this network: {first:.200}"
        ) from None
