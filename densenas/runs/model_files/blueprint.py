"""The part of a model file that says how to build its network again."""

import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any, Self

import torch
from pydantic import Field, NonNegativeInt, model_validator
from torch import Tensor, nn

from densenas.errors import DenseNASError
from densenas.graph.cost import count
from densenas.graph.nested import map_tensors, members, tensors, tree_leaves
from densenas.graph.running import NamedInputs, call, mode, placed_like, quiet_trial, seeded
from densenas.runs.configuration.spaces import Space
from densenas.runs.configuration.tasks import plugin_class
from densenas.runs.model_files.weights import load_state, load_weights
from densenas.runs.results import NetworkSize
from densenas.settings import Settings
from densenas.space.derived import extract
from densenas.space.genotype import Genotype
from densenas.space.junction import Junction
from densenas.space.relaxing.relax import relax
from densenas.space.wiring import Wiring
from densenas.tasks.value_range import InRange, ValueRange
from densenas.training.tensor_files import read_tensors

MAX_INPUT_VALUES = 2**28
_DTYPES = r"^(bool|bfloat16|float(16|32|64)|u?int(8|16|32|64)|complex(64|128))$"
_BLANKS: dict[type, Any] = {str: "a", int: 1, float: 1.0}


class _Tensor(Settings):
    shape: list[NonNegativeInt]
    dtype: Annotated[str, Field(pattern=_DTYPES)]


class Blueprint(Settings):
    space: str
    options: dict[str, Any]
    task_options: dict[str, Any] = Field(default={})
    inputs: list[Any] = Field(default=[])
    """The model's arguments, with each tensor's shape and type in place of the user's data."""
    input_names: list[str | int] | None = None
    cost_inputs: list[Any] | None = None
    """Likewise, the arguments at which costs are counted, if those are others."""
    value_range: ValueRange | None = None
    """What the space's network takes and gives in place of 0..1."""
    data_settings: dict[str, Any] | None = None
    """The task's `inherited_keys` as it was trained. None in files from before those."""

    @model_validator(mode="before")
    @classmethod
    def _from_format_1(cls, values: Any) -> Any:
        """That had the default task's one option as a key of its own."""
        if isinstance(values, dict) and (scale := values.pop("scale", None)) is not None:
            plugin = plugin_class()().but(scale=scale)
            _, large = plugin.examples() or ((), ())
            values |= {"task_options": plugin.space_options(), "cost_inputs": _described(large)}
        return values

    def taking(self, example: Any, cost_example: Any = (), *, relaxed: bool = False) -> Self:
        """A `relaxed` model refuses other values than its example's, which then must stay."""
        inputs, names = _described(example), list(getattr(example, "names", ())) or None
        blueprint = self.but(
            inputs=inputs, input_names=names, cost_inputs=_described(cost_example) or None
        )
        if all(isinstance(value, Tensor) for value in tree_leaves(example)):
            return blueprint
        model = blueprint.supernet() if relaxed else blueprint.original()
        return blueprint.but(inputs=_without_samples(inputs, names, model))

    def original(self, seed: int = 0, weights: Path | None = None) -> nn.Module:
        """The network as the space makes it."""
        with seeded(seed):
            model = Space(self.space, self.task_options).build(self.options)
        if weights is not None:
            load_weights(model, weights)
        return InRange(model, *self.value_range) if self.value_range else model

    def supernet(self, seed: int = 0, weights: Path | None = None) -> nn.Module:
        """`original`, relaxed if it has no junction of its own."""
        return self.relaxed(self.original(seed, weights))

    def relaxed(self, model: nn.Module) -> nn.Module:
        has_junctions = any(isinstance(module, Junction) for module in model.modules())
        return model if has_junctions else relax(model, self.example())

    def start_of(self, genotype: Genotype, seed: int = 0) -> nn.Module:
        """What `extract` takes with this genotype."""
        return self.supernet(seed) if genotype.needs_supernet else self.original(seed)

    def searched_supernet(self, file: Path) -> tuple[nn.Module, list[str]]:
        """What a search saved, and the hashes of the samples that it trained on."""
        supernet, (content, state) = self.supernet(), read_tensors(file, "supernet")
        load_state(supernet, state, file)
        return supernet, content["trained_on"]

    def fresh_start_of(self, genotype: Genotype, seed: int) -> nn.Module:
        """If two seeds give the same weights, the space's code loads them. They are then reset."""
        model, other = self.start_of(genotype, seed), self.start_of(genotype, seed + 1)
        pairs = zip(model.parameters(), other.parameters(), strict=True)
        same = sum(ours.numel() for ours, theirs in pairs if ours.any() and ours.equal(theirs))
        if 2 * same > sum(parameter.numel() for parameter in model.parameters()):
            with seeded(seed):
                for module in model.modules():
                    getattr(module, "reset_parameters", lambda: None)()
        return model

    def outlined(self, genotype: Genotype) -> Genotype:
        """Checked, and with the layers around its junctions, for pictures."""
        is_first = genotype.junctions and not genotype.base
        return Wiring(self.supernet()).checked(genotype) if is_first else genotype

    def size(self, genotype: Genotype) -> NetworkSize:
        start, example = self.start_of(genotype), self.cost_example()
        cost = count(extract(start, genotype, fill=False), example)
        dense = extract(start, Wiring(start).dense()) if genotype.needs_supernet else start
        return NetworkSize.counted(genotype, cost, count(dense, example))

    def example(self) -> tuple[Any, ...]:
        return _arguments(self.inputs, self.input_names)

    def cost_example(self, device: str = "meta") -> tuple[Any, ...]:
        return _arguments(self.cost_inputs, None, device) if self.cost_inputs else self.example()


def _described(value: Any) -> Any:
    """With each tensor's shape and type in its place."""
    if isinstance(value, Tensor):
        return {"shape": list(value.shape), "dtype": str(value.dtype).removeprefix("torch.")}
    if isinstance(value, str | int | float | None):
        return value
    parts = {key: _described(item) for key, item in members(value).items()}
    if isinstance(value, tuple | list):
        return list(parts.values())
    return parts if isinstance(value, Mapping) else {"attributes": parts}


def _sampled(value: Any, device: str = "cpu") -> Any:
    """The reverse of `_described`, with random tensors."""
    if isinstance(value, list):
        return [_sampled(item, device) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() != {"shape", "dtype"}:
        parts = {key: _sampled(item, device) for key, item in value.items()}
        return SimpleNamespace(**parts["attributes"]) if parts.keys() == {"attributes"} else parts
    checked = _Tensor(**value)
    if math.prod(checked.shape) > MAX_INPUT_VALUES:
        raise DenseNASError(f"An input of shape {checked.shape} is too large.")
    return torch.rand(checked.shape, device=device).to(getattr(torch, checked.dtype))


def _without_samples(inputs: list[Any], names: list[Any] | None, model: nn.Module) -> list[Any]:
    """Described `inputs`, with the text and numbers of a batch (file names, ids) blanked.

    A value stays only where the model's output depends on it, and text in a list or dict never.
    """

    def output(arguments: list[Any]) -> list[Tensor]:
        with seeded(0), mode(model, training=False), torch.no_grad(), quiet_trial():
            placed = placed_like(model, _arguments(arguments, names))
            return list(tensors(map_tensors(Tensor.nan_to_num, call(model, placed))).values())

    inputs = [item if isinstance(item, str) else _blanked(item, (str,)) for item in inputs]
    for index, item in enumerate(inputs):
        other = [*inputs[:index], _blanked(item, tuple(_BLANKS)), *inputs[index + 1 :]]
        with suppress(Exception):  # The model may refuse a blank in any way.
            if other != inputs and all(map(Tensor.equal, output(other), output(inputs))):
                inputs = other
    return inputs


def _arguments(inputs: list[Any], names: list[Any] | None, device: str = "cpu") -> tuple[Any, ...]:
    with seeded(0):
        values = _sampled(inputs, device)
    return NamedInputs.of(values, names) if names else tuple(values)


def _blanked(value: Any, kinds: tuple[type, ...]) -> Any:
    if isinstance(value, list):
        return [_blanked(item, kinds) for item in value]
    if isinstance(value, dict) and value.keys() != {"shape", "dtype"}:
        return {key: _blanked(item, kinds) for key, item in value.items()}
    return _BLANKS[type(value)] if type(value) in kinds else value
