"""The part of a model file that says how to build its network again."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import Field, model_validator
from safetensors.torch import load_file
from torch import Tensor, nn

from densenas.errors import DenseNASError
from densenas.graph.cost import count
from densenas.graph.nested import tree_leaves
from densenas.graph.running import seeded
from densenas.runs.configuration.spaces import Space
from densenas.runs.configuration.tasks import plugin_class
from densenas.runs.model_files.example_inputs import as_arguments, described, without_samples
from densenas.runs.results import NetworkSize
from densenas.settings import Settings
from densenas.space.derived import extract
from densenas.space.genotype import Genotype
from densenas.space.junction import Junction
from densenas.space.relaxing.relax import relax
from densenas.space.wiring import Wiring
from densenas.tasks.value_range import InRange, ValueRange
from densenas.training.tensor_files import read_tensors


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
            values |= {"task_options": plugin.space_options(), "cost_inputs": described(large)}
        return values

    def taking(self, example: Any, cost_example: Any = (), *, relaxed: bool = False) -> Self:
        """A `relaxed` model refuses other values than its example's, which then must stay."""
        inputs, names = described(example), list(getattr(example, "names", ())) or None
        blueprint = self.but(
            inputs=inputs, input_names=names, cost_inputs=described(cost_example) or None
        )
        if all(isinstance(value, Tensor) for value in tree_leaves(example)):
            return blueprint
        model = blueprint.supernet() if relaxed else blueprint.original()
        return blueprint.but(inputs=without_samples(inputs, names, model))

    def original(self, seed: int = 0, weights: Path | None = None) -> nn.Module:
        """The network as the space makes it."""
        with seeded(seed):
            model = Space(self.space, self.task_options).build(self.options)
        if weights is not None:
            _load_weights(model, weights)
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
        return as_arguments(self.inputs, self.input_names)

    def cost_example(self, device: str = "meta") -> tuple[Any, ...]:
        return as_arguments(self.cost_inputs, None, device) if self.cost_inputs else self.example()


def load_state(model: nn.Module, state: Mapping[str, Tensor], path: Path) -> None:
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip()[:200]
        raise DenseNASError(f"The weights in {path} do not fit this network: {cause}") from None


def read_state(path: Path) -> Mapping[str, Tensor]:
    """From a file of weights as any framework writes it."""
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
    return state


def _load_weights(model: nn.Module, path: Path) -> None:
    state = read_state(path)
    if not state.keys() <= model.state_dict().keys():
        state = {str(key).removeprefix("module."): value for key, value in state.items()}
    # A file may hold tied weights under only one of their names.
    ours = model.state_dict(keep_vars=True)
    given = {id(ours[name]): x for name, x in state.items() if name in ours}
    tied = {name: given[id(x)] for name, x in ours.items() if id(x) in given}
    load_state(model, tied | dict(state), path)
