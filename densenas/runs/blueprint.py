"""The part of a model file that says how to build its network again."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

import torch
from pydantic import Field, NonNegativeInt, model_validator
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.utils._pytree import tree_map, tree_map_only

from densenas.errors import DenseNASError
from densenas.graph.running import seeded
from densenas.runs.spaces import Space
from densenas.runs.tasks import plugin_class
from densenas.settings import Settings
from densenas.space.junction import Junction
from densenas.space.relaxing.relax import relax
from densenas.space.wiring import Wiring
from densenas.training.tensor_files import read_tensors

MAX_INPUT_VALUES = 2**28
_DTYPES = r"^(bool|bfloat16|float(16|32|64)|u?int(8|16|32|64)|complex(64|128))$"


class _Input(Settings):
    shape: list[NonNegativeInt]
    dtype: Annotated[str, Field(pattern=_DTYPES)]


class Blueprint(Settings):
    space: str
    options: dict[str, Any]
    task_options: dict[str, Any] = Field(default={})
    inputs: list[Any] = Field(default=[])
    """The model's arguments, with each tensor's shape and type in place of the user's data."""
    cost_inputs: list[Any] | None = None
    """Likewise, the arguments at which costs are counted, if those are others."""

    @model_validator(mode="before")
    @classmethod
    def _from_format_1(cls, values: Any) -> Any:
        """That had the default task's one option as a key of its own."""
        if isinstance(values, dict) and (scale := values.pop("scale", None)) is not None:
            plugin = plugin_class()().but(scale=scale)
            _, large = plugin.examples() or ((), ())
            values |= {"task_options": plugin.space_options(), "cost_inputs": _described(large)}
        return values

    def taking(self, example: tuple[Any, ...], cost_example: tuple[Any, ...] = ()) -> Self:
        return self.but(inputs=_described(example), cost_inputs=_described(cost_example) or None)

    def original(self, seed: int = 0, weights: Path | None = None) -> nn.Module:
        """The network as the space makes it."""
        with seeded(seed):
            model = Space(self.space, self.task_options).build(self.options)
        if weights is not None:
            _load_weights(model, weights)
        return model

    def supernet(self, seed: int = 0, weights: Path | None = None) -> nn.Module:
        """`original`, relaxed if it has no junction of its own."""
        model = self.original(seed, weights)
        has_junctions = any(isinstance(module, Junction) for module in model.modules())
        return model if has_junctions else relax(model, self.example())

    def searched_supernet(self, file: Path) -> tuple[nn.Module, list[str]]:
        """What a search saved, and the hashes of the samples that it trained on."""
        supernet, (content, state) = self.supernet(), read_tensors(file, "supernet")
        load_state(supernet, state, file)
        return supernet, content["trained_on"]

    def untrained_supernet(self, seed: int) -> nn.Module:
        """If two seeds give the same weights, the space's code loads them. They are then reset."""
        supernet, other = self.supernet(seed), self.supernet(seed + 1)
        pairs = zip(supernet.parameters(), other.parameters(), strict=True)
        same = sum(ours.numel() for ours, theirs in pairs if ours.any() and ours.equal(theirs))
        if 2 * same > sum(parameter.numel() for parameter in supernet.parameters()):
            with seeded(seed):
                for module in supernet.modules():
                    getattr(module, "reset_parameters", lambda: None)()
        return supernet

    def example(self) -> tuple[Any, ...]:
        return _random(self.inputs, "cpu")

    def wiring(self, supernet: nn.Module) -> Wiring:
        large = self.cost_inputs and _random(self.cost_inputs, "meta")
        return Wiring(supernet, large or self.example())


def load_state(model: nn.Module, state: Mapping[str, Tensor], path: Path) -> None:
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip()[:200]
        raise DenseNASError(f"The weights in {path} do not fit this network: {cause}") from None


def _described(example: tuple[Any, ...]) -> list[Any]:
    def describe(tensor: Tensor) -> dict[str, Any]:
        return {"shape": list(tensor.shape), "dtype": str(tensor.dtype).removeprefix("torch.")}

    return list(tree_map_only(Tensor, describe, example))


def _random(inputs: list[Any], device: str) -> tuple[Any, ...]:
    def is_tensor(value: Any) -> bool:
        return isinstance(value, dict) and value.keys() == {"shape", "dtype"}

    def sample(described: dict[str, Any]) -> Tensor:
        checked = _Input(**described)
        if math.prod(checked.shape) > MAX_INPUT_VALUES:
            raise DenseNASError(f"An input of shape {checked.shape} is too large.")
        return torch.rand(checked.shape, device=device).to(getattr(torch, checked.dtype))

    with seeded(0):
        return tuple(
            tree_map(lambda x: sample(x) if is_tensor(x) else x, inputs, is_leaf=is_tensor)
        )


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
