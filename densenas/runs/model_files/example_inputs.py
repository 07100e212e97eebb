"""A model's example arguments as JSON that holds none of the user's samples."""

import math
from collections.abc import Mapping
from contextlib import suppress
from types import SimpleNamespace
from typing import Annotated, Any

import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor, nn

from densenas.errors import DenseNASError
from densenas.graph.nested import map_tensors, members, tensors
from densenas.graph.running import NamedInputs, call, mode, placed_like, quiet_trial, seeded
from densenas.settings import Settings

MAX_INPUT_VALUES = 2**28
_DTYPES = r"^(bool|bfloat16|float(16|32|64)|u?int(8|16|32|64)|complex(64|128))$"
_BLANKS: dict[type, Any] = {str: "a", int: 1, float: 1.0}


class _Tensor(Settings):
    shape: list[NonNegativeInt]
    dtype: Annotated[str, Field(pattern=_DTYPES)]


def described(value: Any) -> Any:
    """With each tensor's shape and type in its place."""
    if isinstance(value, Tensor):
        return {"shape": list(value.shape), "dtype": str(value.dtype).removeprefix("torch.")}
    if isinstance(value, str | int | float | None):
        return value
    parts = {key: described(item) for key, item in members(value).items()}
    if isinstance(value, tuple | list):
        return list(parts.values())
    return parts if isinstance(value, Mapping) else {"attributes": parts}


def sampled(value: Any, device: str = "cpu") -> Any:
    """The reverse of `described`, with random tensors."""
    if isinstance(value, list):
        return [sampled(item, device) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() != {"shape", "dtype"}:
        parts = {key: sampled(item, device) for key, item in value.items()}
        return SimpleNamespace(**parts["attributes"]) if parts.keys() == {"attributes"} else parts
    checked = _Tensor(**value)
    if math.prod(checked.shape) > MAX_INPUT_VALUES:
        raise DenseNASError(f"An input of shape {checked.shape} is too large.")
    return torch.rand(checked.shape, device=device).to(getattr(torch, checked.dtype))


def without_samples(inputs: list[Any], names: list[Any] | None, model: nn.Module) -> list[Any]:
    """Described `inputs`, with the text and numbers of a batch (file names, ids) blanked.

    A value stays only where the model's output depends on it, and text in a list or dict never.
    """

    def output(arguments: list[Any]) -> list[Tensor]:
        with seeded(0), mode(model, training=False), torch.no_grad(), quiet_trial():
            placed = placed_like(model, as_arguments(arguments, names))
            return list(tensors(map_tensors(Tensor.nan_to_num, call(model, placed))).values())

    inputs = [item if isinstance(item, str) else _blanked(item, (str,)) for item in inputs]
    for index, item in enumerate(inputs):
        other = [*inputs[:index], _blanked(item, tuple(_BLANKS)), *inputs[index + 1 :]]
        with suppress(Exception):  # The model may refuse a blank in any way.
            if other != inputs and all(map(Tensor.equal, output(other), output(inputs))):
                inputs = other
    return inputs


def as_arguments(
    inputs: list[Any], names: list[Any] | None, device: str = "cpu"
) -> tuple[Any, ...]:
    with seeded(0):
        values = sampled(inputs, device)
    return NamedInputs.of(values, names) if names else tuple(values)


def _blanked(value: Any, kinds: tuple[type, ...]) -> Any:
    if isinstance(value, list):
        return [_blanked(item, kinds) for item in value]
    if isinstance(value, dict) and value.keys() != {"shape", "dtype"}:
        return {key: _blanked(item, kinds) for key, item in value.items()}
    return _BLANKS[type(value)] if type(value) in kinds else value
